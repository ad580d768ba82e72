//! A control socket, as a queue of messages in each direction.

use std::io::{self, Read, Write};

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use tfwire_api::MAX_OFFER;

use super::message::{Message, PREAMBLE, VERSION, version_of};
use crate::codec::{COUNT, Reader};
use crate::{Code, Error, Result};

const MAX_MESSAGE: usize = MAX_OFFER + 1024;

pub(super) struct Socket {
    stream: TcpStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    has_preamble: bool,
}

impl Socket {
    pub(super) fn new(mut stream: TcpStream, registry: &Registry, token: Token) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { stream, incoming: Vec::new(), outgoing: Vec::new(), has_preamble: false })
    }

    pub(super) fn peer_address(&self) -> io::Result<std::net::SocketAddr> {
        self.stream.peer_addr()
    }

    pub(super) fn send_preamble(&mut self) {
        self.outgoing.extend(PREAMBLE);
    }

    pub(super) fn send(&mut self, message: &Message) {
        message.encode(&mut self.outgoing);
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Writes what the kernel takes. If the peer has gone, reading will say so, after its last words.
    pub(super) fn flush(&mut self) {
        while !self.outgoing.is_empty()
            && let Ok(written @ 1..) = self.stream.write(&self.outgoing)
        {
            self.outgoing.drain(..written);
        }
    }

    /// The next message, if all of it has arrived. Nothing beyond it is read: what follows an
    /// `Attach` belongs to a link.
    pub(super) fn receive(&mut self) -> Result<Option<Message>> {
        loop {
            if let Some(message) = self.parse()? {
                return Ok(Some(message));
            }
            let mut bytes = [0; 4096];
            let wanted = self.missing().min(bytes.len());
            match self.stream.read(&mut bytes[..wanted]) {
                Ok(0) => return Err(Code::Unavailable.because("the peer closed the connection")),
                Ok(len) => self.incoming.extend(&bytes[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Code::Unavailable.because(error.to_string())),
            }
        }
    }

    /// Takes the socket out of the poll, for a link.
    pub(super) fn into_stream(mut self, registry: &Registry) -> io::Result<std::net::TcpStream> {
        registry.deregister(&mut self.stream)?;
        Ok(self.stream.into())
    }

    /// Ends the connection, even if a forked child has a copy of the socket.
    pub(super) fn close(mut self, registry: &Registry) {
        self.flush();
        let _ = self.stream.shutdown(std::net::Shutdown::Write);
        let _ = registry.deregister(&mut self.stream);
    }

    /// How many bytes it takes to complete the preamble, the count or the message.
    fn missing(&self) -> usize {
        let whole = if self.has_preamble { COUNT + self.count().unwrap_or(0) } else { PREAMBLE.len() };
        whole - self.incoming.len()
    }

    fn count(&self) -> Option<usize> {
        self.incoming.first_chunk().map(|&count| u32::from_le_bytes(count) as usize)
    }

    fn parse(&mut self) -> Result<Option<Message>> {
        if !self.has_preamble {
            let Some(preamble) = self.incoming.get(..PREAMBLE.len()) else { return Ok(None) };
            check_version(version_of(preamble))?;
            self.incoming.drain(..PREAMBLE.len());
            self.has_preamble = true;
        }
        let Some(len) = self.count() else { return Ok(None) };
        if len > MAX_MESSAGE {
            return Err(Error::violation(format!("a control message of {len} bytes")));
        }
        let Ok(body) = Reader(&self.incoming).counted() else { return Ok(None) };
        let message = Message::decode(body)?;
        self.incoming.drain(..COUNT + len);
        Ok(Some(message))
    }
}

fn check_version(theirs: Option<u16>) -> Result<()> {
    let problem = match theirs {
        Some(VERSION) => return Ok(()),
        Some(other) => {
            format!("it speaks version {other} of tfwire's wire protocol, and this side version {VERSION}")
        }
        None => "it does not speak tfwire's wire protocol".to_owned(),
    };
    Err(Code::FailedPrecondition.because(problem))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_follows_an_attach_is_left_for_the_link() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (attach, mut bytes) = (Message::Attach { token: [1; 16], socket: 2 }, PREAMBLE.to_vec());
        attach.encode(&mut bytes);
        caller.write_all(&[&bytes[..], b"the link's"].concat()).unwrap();
        drop(caller);

        let (poll, accepted) = (mio::Poll::new().unwrap(), TcpStream::from_std(listener.accept().unwrap().0));
        let mut socket = Socket::new(accepted, poll.registry(), Token(0)).unwrap();
        assert_eq!(socket.receive(), Ok(Some(attach)));
        assert_eq!(io::read_to_string(socket.into_stream(poll.registry()).unwrap()).unwrap(), "the link's");
    }
}
