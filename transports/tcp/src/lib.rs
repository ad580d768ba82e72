//! The TCP transport: vectored I/O between the kernel and the tensor's own memory.
//!
//! The core dials the socket, to the port that the endpoint already listens on, so names, IPv6,
//! NAT and authentication are settled before a link exists.

mod socket;

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::Waker;

use tfwire_api::stream::Framed;
use tfwire_api::{
    Capabilities, Completion, ErrorKind, Host, Link, Op, OpId, Provider, Result, Side, Transport, Wait,
};

use crate::socket::Socket;

/// The TCP transport.
#[derive(Default)]
pub struct Tcp;

impl Provider for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn open(&self, _host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Tcp))
    }
}

impl Transport for Tcp {
    fn link(&self, _side: Side, _waker: Waker) -> Result<Box<dyn Link>> {
        Ok(Box::<TcpLink>::default())
    }

    fn needs_socket(&self) -> bool {
        true
    }
}

#[derive(Default)]
struct TcpLink {
    socket: Option<Socket>,
    messages: Framed,
}

fn connected(socket: &mut Option<Socket>) -> Result<&mut Socket> {
    socket.as_mut().ok_or_else(|| ErrorKind::Broken.because("the link has no socket"))
}

impl Link for TcpLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn connect(&mut self, _offer: &[u8], socket: Option<TcpStream>) -> Result<()> {
        self.socket = socket.map(Socket::new);
        connected(&mut self.socket).map(drop)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::MESSAGES
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same, and `close` drops the operations.
        unsafe { self.messages.post(id, op) }
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        self.messages.progress(connected(&mut self.socket)?, completions)
    }

    fn arm(&mut self) -> Result<Wait> {
        Ok(self.messages.wait_on(connected(&mut self.socket)?.as_raw_fd()))
    }

    fn close(&mut self) -> bool {
        // The kernel touches the memory only during a call.
        self.messages = Framed::default();
        true
    }
}
