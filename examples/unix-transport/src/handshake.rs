//! How the two ends of a link connect.
//!
//! Any local process can see an abstract socket's name and dial it. So the offer, which only the
//! authenticated peer gets, also holds a password.

use std::io::{self, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const NAME: usize = 16;
const PASSWORD: usize = 16;
/// The most connections that may wait to send their password. A further one displaces the oldest.
const MAX_PENDING: usize = 64;

/// A socket with a random name that waits for one connection with the password.
pub(crate) struct Acceptor {
    listener: UnixListener,
    offer: [u8; NAME + PASSWORD],
    pending: Vec<UnixStream>,
}

impl Acceptor {
    pub(crate) fn open() -> io::Result<Self> {
        let mut offer = [0; NAME + PASSWORD];
        getrandom::fill(&mut offer)?;
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&offer[..NAME])?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, offer, pending: Vec::new() })
    }

    pub(crate) fn offer(&self) -> Vec<u8> {
        self.offer.to_vec()
    }

    /// The connection that has sent the password, if one has. Others are dropped as soon as they send
    /// anything.
    pub(crate) fn accept(&mut self) -> io::Result<Option<UnixStream>> {
        match self.listener.accept() {
            Ok((stream, _)) => {
                stream.set_nonblocking(true)?;
                self.pending.truncate(MAX_PENDING - 1);
                self.pending.insert(0, stream);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        for mut stream in std::mem::take(&mut self.pending) {
            let mut password = [0; PASSWORD];
            match stream.read(&mut password) {
                Ok(PASSWORD) if password == self.offer[NAME..] => return Ok(Some(stream)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.pending.push(stream),
                _ => {}
            }
        }
        Ok(None)
    }
}

/// Connects to the acceptor that made `offer`. This fails if that is on another host.
pub(crate) fn dial(offer: &[u8]) -> io::Result<UnixStream> {
    if offer.len() != NAME + PASSWORD {
        return Err(io::Error::other("the offer is damaged"));
    }
    let (name, password) = offer.split_at(NAME);
    // The standard library's `connect` would block on a full backlog.
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    let mut stream = UnixStream::from(socket);
    stream.write_all(password)?;
    Ok(stream)
}
