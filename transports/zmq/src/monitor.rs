//! Tells a dialing socket when its connection is established, and when it has ended.
//!
//! A bound socket shows both by being writable or not. A dialing one does so only under options with which
//! ZeroMQ also discards, at the end, the messages that have already arrived.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use tfwire_api::{Context as _, ErrorKind, Result};
use zmq::Socket;
use zmq_sys::{ZMQ_EVENT_CONNECT_RETRIED, ZMQ_EVENT_DISCONNECTED, ZMQ_EVENT_HANDSHAKE_SUCCEEDED};

use crate::context::Context;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectionState {
    Connecting,
    Connected,
    Ended,
}

pub(crate) struct Monitor {
    pub(crate) events: Socket,
    connection: ConnectionState,
}

impl Monitor {
    /// Watches `socket`, which has not dialed yet. End it with [`stop`](Self::stop).
    pub(crate) fn start(context: &Context, socket: &Socket) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let name = format!("inproc://monitor-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let wanted = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_DISCONNECTED;
        let events = context.socket(zmq_sys::ZMQ_PAIR)?;
        let started = socket.monitor(&name, wanted as _).and_then(|()| events.connect(&name));
        started.context(ErrorKind::Unusable, "monitoring a ZeroMQ socket")?;
        Ok(Self { events, connection: ConnectionState::Connecting })
    }

    /// Reads the pending events, which also rearms the descriptor of `events`.
    pub(crate) fn connection(&mut self) -> Result<ConnectionState> {
        loop {
            let event = match self.events.recv_multipart(zmq::DONTWAIT) {
                Err(zmq::Error::EINTR) => continue,
                Err(zmq::Error::EAGAIN) => return Ok(self.connection),
                event => event.context(ErrorKind::Broken, "reading the ZeroMQ monitor")?,
            };
            let has_succeeded = event[0].starts_with(&(ZMQ_EVENT_HANDSHAKE_SUCCEEDED as u16).to_ne_bytes());
            self.connection = match self.connection {
                ConnectionState::Connecting if has_succeeded => ConnectionState::Connected,
                _ => ConnectionState::Ended,
            };
        }
    }

    /// Must be called, since an event that nobody receives would block ZeroMQ's I/O thread for ever.
    pub(crate) fn stop(self, socket: &mut Socket) {
        // SAFETY: the socket is live, and a null name asks for no monitor.
        unsafe { zmq_sys::zmq_socket_monitor(socket.as_mut_ptr(), ptr::null(), 0) };
    }
}
