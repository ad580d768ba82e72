use std::net::TcpStream;
use std::os::fd::AsRawFd;

use tfwire_api::stream::Framed;
use tfwire_api::{Capabilities, Completion, Context, ErrorKind, Link, Op, OpId, Result, Side, Wait};

use crate::identity::Identity;
use crate::socket::Socket;
use crate::tls::{Encrypted, Tls};

pub(crate) struct TcpLink {
    side: Side,
    identity: Option<Identity>,
    socket: Option<Socket>,
    tls: Option<Box<Tls>>,
    messages: Framed,
}

impl TcpLink {
    pub(crate) fn new(side: Side, identity: Option<Identity>) -> Self {
        Self { side, identity, socket: None, tls: None, messages: Framed::default() }
    }
}

fn connected(socket: &mut Option<Socket>) -> Result<&mut Socket> {
    socket.as_mut().ok_or_else(|| ErrorKind::Broken.because("the link has no socket"))
}

impl Link for TcpLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Ok(self.identity.as_ref().map_or(&[][..], Identity::public_key).to_vec())
    }

    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> Result<()> {
        if self.identity.is_some() == offer.is_empty() {
            return Err(ErrorKind::Unreachable.because("only one side has TFWIRE_TCP_TLS"));
        }
        let connection =
            self.identity.as_ref().map(|identity| identity.connect(self.side, offer)).transpose();
        self.tls = connection.context(ErrorKind::Unreachable, "TLS")?.map(|it| Box::new(Tls::new(it)));
        self.socket = socket.map(Socket::new);
        connected(&mut self.socket).map(drop)
    }

    fn is_connected(&mut self) -> Result<bool> {
        let socket = connected(&mut self.socket)?;
        self.tls.as_mut().map_or(Ok(true), |tls| Encrypted(tls, socket).shake_hands())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::MESSAGES
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same, and `close` drops the operations.
        unsafe { self.messages.post(id, op) }
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let socket = connected(&mut self.socket)?;
        match &mut self.tls {
            None => self.messages.progress(socket, completions),
            Some(tls) => self.messages.progress(&mut Encrypted(tls, socket), completions),
        }
    }

    fn arm(&mut self) -> Result<Wait> {
        if self.tls.as_ref().is_some_and(|tls| tls.has_decrypted()) && self.messages.is_receiving() {
            return Ok(Wait::Ready);
        }
        Ok(self.messages.wait_on(connected(&mut self.socket)?.as_raw_fd()))
    }

    fn close(&mut self) -> bool {
        // The kernel touches the memory only during a call.
        self.messages = Framed::default();
        true
    }
}
