//! An outside transport for tfwire, `grpc+unix`: Unix sockets between processes of one host.

mod handshake;
mod socket;

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::Waker;

use tfwire_api::stream::Framed;
use tfwire_api::{
    Capabilities, Completion, Context, ErrorKind, Host, Link, Op, OpId, Provider, Result, Setting, Side,
    Transport, Wait, export_plugin,
};

use crate::handshake::Acceptor;
use crate::socket::Socket;

export_plugin!(tfwire_plugin_unix, Unix);

const BUFFER: Setting =
    Setting::new("TFWIRE_UNIX_BUFFER", "1048576", "The bytes of send buffer to ask the kernel for.");

/// The plug-in's entry point: it names the transport, declares its settings and opens it.
#[derive(Default)]
pub struct Unix;

impl Provider for Unix {
    fn name(&self) -> &str {
        "unix"
    }

    fn settings(&self) -> Vec<Setting> {
        vec![BUFFER]
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        // Try it for real, so that `tfwire info` can say if a sandbox forbids it.
        Acceptor::open().context(ErrorKind::Unusable, "cannot listen on a Unix socket")?;
        Ok(Box::new(UnixTransport { buffer: BUFFER.get(&*host)?.unwrap_or_default() }))
    }
}

struct UnixTransport {
    buffer: usize,
}

impl Transport for UnixTransport {
    fn link(&self, side: Side, _waker: Waker) -> Result<Box<dyn Link>> {
        let acceptor = (side == Side::Listener).then(Acceptor::open).transpose();
        let acceptor = acceptor.context(ErrorKind::Unreachable, "cannot listen on a Unix socket")?;
        Ok(Box::new(UnixLink { buffer: self.buffer, acceptor, socket: None, posted: Framed::default() }))
    }
}

struct UnixLink {
    buffer: usize,
    /// Only at the listener, until the dialer has connected.
    acceptor: Option<Acceptor>,
    socket: Option<Socket>,
    posted: Framed,
}

impl Link for UnixLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Ok(self.acceptor.as_ref().map(Acceptor::offer).unwrap_or_default())
    }

    fn connect(&mut self, offer: &[u8], _socket: Option<TcpStream>) -> Result<()> {
        if self.acceptor.is_none() {
            let stream =
                handshake::dial(offer).context(ErrorKind::Unreachable, "cannot reach its Unix socket")?;
            self.socket = Some(Socket::new(stream, self.buffer)?);
        }
        Ok(())
    }

    fn is_connected(&mut self) -> Result<bool> {
        if let Some(acceptor) = &mut self.acceptor
            && let Some(stream) =
                acceptor.accept().context(ErrorKind::Unreachable, "cannot accept the peer")?
        {
            self.socket = Some(Socket::new(stream, self.buffer)?);
            self.acceptor = None;
        }
        Ok(self.socket.is_some())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::MESSAGES
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same, and `close` forgets the memory.
        unsafe { self.posted.post(id, op) }
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        self.socket.as_mut().map_or(Ok(false), |socket| self.posted.progress(socket, completions))
    }

    fn arm(&mut self) -> Result<Wait> {
        Ok(self.socket.as_ref().map_or(Wait::Waker, |socket| self.posted.wait_on(socket.0.as_raw_fd())))
    }

    /// Done at once, since the kernel touches posted memory only inside `progress`.
    fn close(&mut self) -> bool {
        self.acceptor = None;
        self.posted = Framed::default();
        true
    }
}
