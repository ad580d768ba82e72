//! A control socket, as a queue of messages in each direction.

use std::io::{self, Read, Write};

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use super::channel::{Channel, Record};
use crate::fork::CloseOnFork;
use crate::{Code, Error, Result};

/// Each side waits for an answer before it says more, so only a peer that does not read gets here.
const MAX_UNSENT: usize = 1 << 20;

pub(super) struct Socket {
    _close_on_fork: CloseOnFork,
    stream: TcpStream,
    pub(super) channel: Channel,
}

impl Socket {
    pub(super) fn new(
        mut stream: TcpStream,
        channel: Channel,
        registry: &Registry,
        token: Token,
    ) -> Result<Self> {
        stream.set_nodelay(true).map_err(lost)?;
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE).map_err(lost)?;
        Ok(Self { _close_on_fork: CloseOnFork::new(&stream), stream, channel })
    }

    pub(super) fn peer_address(&self) -> io::Result<std::net::SocketAddr> {
        self.stream.peer_addr()
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.channel.outgoing.is_empty()
    }

    /// Writes what the kernel takes. If the peer has gone, reading will say so, after its last message.
    pub(super) fn flush(&mut self) {
        while !self.is_flushed()
            && let Ok(written @ 1..) = self.stream.write(&self.channel.outgoing)
        {
            self.channel.outgoing.drain(..written);
        }
    }

    /// The next message, if all of it has arrived. Nothing beyond it is read: what follows an
    /// `Attach` belongs to a link.
    pub(super) fn receive(&mut self) -> Result<Option<Record>> {
        if self.channel.outgoing.len() > MAX_UNSENT {
            return Err(Error::violation("it does not read its answers"));
        }
        loop {
            let mut bytes = [0; 4096];
            let wanted = self.channel.missing().min(bytes.len());
            match self.stream.read(&mut bytes[..wanted]) {
                Ok(0) => return Err(Code::Unavailable.because("the peer closed the connection")),
                Ok(len) => match self.channel.feed(&bytes[..len])? {
                    None => {}
                    record => return Ok(record),
                },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(lost(error)),
            }
        }
    }

    /// Takes the socket out of the poll, for a link.
    pub(super) fn into_stream(mut self, registry: &Registry) -> io::Result<std::net::TcpStream> {
        registry.deregister(&mut self.stream)?;
        Ok(self.stream.into())
    }

    /// Ends the connection, even if a child that is about to exec has a copy of the socket.
    pub(super) fn close(mut self, registry: &Registry) {
        self.flush();
        let _ = self.stream.shutdown(std::net::Shutdown::Write);
        let _ = registry.deregister(&mut self.stream);
    }
}

pub(super) fn lost(cause: io::Error) -> Error {
    Code::Unavailable.because(cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::super::channel::attach;
    use super::*;
    use crate::Secret;

    #[test]
    fn what_follows_an_attach_is_left_for_the_link() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        caller.write_all(&[&attach(2)[..], b"the link's"].concat()).unwrap();
        drop(caller);

        let (poll, accepted) = (mio::Poll::new().unwrap(), TcpStream::from_std(listener.accept().unwrap().0));
        let channel = Channel::listener(&Secret::new("")).unwrap();
        let mut socket = Socket::new(accepted, channel, poll.registry(), Token(0)).unwrap();
        assert!(matches!(socket.receive(), Ok(Some(Record::Attach(2)))));
        assert!(socket.is_flushed());
        assert_eq!(io::read_to_string(socket.into_stream(poll.registry()).unwrap()).unwrap(), "the link's");
    }
}
