//! How the two ends of a link come to share memory.
//!
//! The dialer listens on an abstract Unix socket. The listener connects, and sends the memory with
//! the password from the dialer's offer, since anyone on the host can see the socket's name.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use bytes::{Buf, BufMut};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tfwire_api::Side;

use crate::channel::RingStream;
use crate::descriptors;
use crate::region::{self, SharedRings};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// How many connections that have not shown the password are kept at once.
const MAX_PENDING: usize = 16;

pub(crate) type Password = [u8; 16];

pub(crate) struct Offer {
    name: u64,
    pub(crate) password: Password,
    /// The password's address in its owner's memory, from which the peer tests whether it can read that
    /// memory.
    pub(crate) password_address: u64,
}

impl Offer {
    fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (name, password_address) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
        Some(Self { name, password_address, password: bytes.try_into().ok()? })
    }
}

pub(crate) struct Handshake {
    name: u64,
    password: Box<Password>,
    /// The dialer's listening socket, until the peer has connected.
    acceptor: Option<OwnedFd>,
    pending: Vec<OwnedFd>,
}

impl Handshake {
    pub(crate) fn new(side: Side) -> io::Result<Self> {
        let mut handshake =
            Self { name: getrandom::u64()?, password: Box::default(), acceptor: None, pending: Vec::new() };
        getrandom::fill(&mut *handshake.password)?;
        if side == Side::Dialer {
            let acceptor = handshake.acceptor.insert(socket()?);
            net::bind(&*acceptor, &address(handshake.name)?)?;
            net::listen(&*acceptor, MAX_PENDING as i32)?;
        }
        Ok(handshake)
    }

    pub(crate) fn offer(&self) -> Vec<u8> {
        let mut offer = Vec::new();
        offer.put_u64_le(self.name);
        offer.put_u64_le(self.password.as_ptr().expose_provenance() as u64);
        offer.put_slice(&*self.password);
        offer
    }

    /// Takes the peer's offer. The listener has its channel at once; the dialer must `poll`.
    pub(crate) fn start(&self, offer: &[u8]) -> io::Result<(Offer, Option<RingStream>)> {
        let offer = Offer::decode(offer).ok_or_else(|| io::Error::other("the peer's offer is malformed"))?;
        let channel = if self.acceptor.is_none() { Some(connect_and_send_memory(&offer)?) } else { None };
        Ok((offer, channel))
    }

    /// The dialer's channel, once the listener has connected.
    pub(crate) fn poll(&mut self) -> io::Result<Option<RingStream>> {
        for _ in 0..MAX_PENDING {
            match self.acceptor.as_ref().map(|acceptor| net::accept_with(acceptor, FLAGS)) {
                Some(Ok(socket)) => self.pending.push(socket),
                None | Some(Err(Errno::AGAIN)) => break,
                Some(Err(errno)) => return Err(errno.into()),
            }
        }
        for doorbell in std::mem::take(&mut self.pending) {
            match receive_memory(&doorbell) {
                Ok((password, Some(memory))) if password == *self.password => {
                    self.acceptor = None;
                    self.pending.clear();
                    return Ok(Some(RingStream {
                        region: SharedRings::map(&memory, Side::Dialer)?,
                        doorbell,
                    }));
                }
                Err(Errno::AGAIN) if self.pending.len() < MAX_PENDING => self.pending.push(doorbell),
                _ => {}
            }
        }
        Ok(None)
    }
}

fn socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

fn address(name: u64) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("tfwire-{name:016x}").as_bytes())
}

fn connect_and_send_memory(dialer: &Offer) -> io::Result<RingStream> {
    let doorbell = socket()?;
    net::connect(&doorbell, &address(dialer.name)?).map_err(|errno| match errno {
        Errno::CONNREFUSED => {
            io::Error::other("the peer is on another host, or in another network namespace")
        }
        errno => errno.into(),
    })?;
    let memory = region::create()?;
    let region = SharedRings::map(&memory, Side::Listener)?;
    descriptors::send(&doorbell, &dialer.password, memory.as_fd())?;
    Ok(RingStream { region, doorbell })
}

fn receive_memory(socket: &OwnedFd) -> rustix::io::Result<(Password, Option<OwnedFd>)> {
    let mut password = Password::default();
    let (_, memory) = descriptors::receive(socket, &mut password)?;
    Ok((password, memory))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_holder_of_the_offer_is_accepted() {
        let mut dialer = Handshake::new(Side::Dialer).unwrap();
        let silent = socket().unwrap();
        net::connect(&silent, &address(dialer.name).unwrap()).unwrap();
        let _guesser =
            connect_and_send_memory(&Offer { name: dialer.name, password: [0; 16], password_address: 0 })
                .unwrap();
        assert!(dialer.poll().unwrap().is_none());

        let _peer = Handshake::new(Side::Listener).unwrap().start(&dialer.offer()).unwrap();
        assert!(dialer.poll().unwrap().is_some());
    }

    #[test]
    fn a_socket_that_is_not_here_means_another_host() {
        let offer = Handshake::new(Side::Dialer).unwrap().offer();
        let error = Handshake::new(Side::Listener).unwrap().start(&offer).err().unwrap();
        assert!(error.to_string().contains("another host"), "{error}");
    }
}
