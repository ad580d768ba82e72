//! How the two halves of a link find each other.
//!
//! Any local process can see an abstract socket's name and dial it. So the offer, which only the
//! authenticated peer gets, also holds a password.

use std::io::{self, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const NAME: usize = 16;
const PASSWORD: usize = 16;
/// Callers beyond this many push out the one that has been silent for longest.
const MAX_CALLERS: usize = 64;

/// A socket with a random name that waits for one caller with the password.
pub(crate) struct Door {
    listener: UnixListener,
    invitation: [u8; NAME + PASSWORD],
    callers: Vec<UnixStream>,
}

impl Door {
    pub(crate) fn open() -> io::Result<Self> {
        let mut invitation = [0; NAME + PASSWORD];
        getrandom::fill(&mut invitation)?;
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&invitation[..NAME])?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, invitation, callers: Vec::new() })
    }

    pub(crate) fn invitation(&self) -> Vec<u8> {
        self.invitation.to_vec()
    }

    /// The invited caller, if it has come. Others are dropped as soon as they speak.
    pub(crate) fn admit(&mut self) -> io::Result<Option<UnixStream>> {
        match self.listener.accept() {
            Ok((caller, _)) => {
                caller.set_nonblocking(true)?;
                self.callers.truncate(MAX_CALLERS - 1);
                self.callers.insert(0, caller);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        for mut caller in std::mem::take(&mut self.callers) {
            let mut said = [0; PASSWORD];
            match caller.read(&mut said) {
                Ok(PASSWORD) if said == self.invitation[NAME..] => return Ok(Some(caller)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.callers.push(caller),
                _ => {}
            }
        }
        Ok(None)
    }
}

/// Calls at the door that made `invitation`. On another host there is none, and this fails.
pub(crate) fn dial(invitation: &[u8]) -> io::Result<UnixStream> {
    if invitation.len() != NAME + PASSWORD {
        return Err(io::Error::other("the offer is damaged"));
    }
    let (name, password) = invitation.split_at(NAME);
    // The standard library's `connect` would block on a full backlog.
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    let mut stream = UnixStream::from(socket);
    stream.write_all(password)?;
    Ok(stream)
}
