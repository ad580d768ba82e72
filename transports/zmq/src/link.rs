//! A link to one peer: its handshake, its progress and its closing.

use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::task::Waker;

use rustix::event::epoll;
use tfwire_api::{Capabilities, Completion, Context as _, ErrorKind, Link, Op, OpId, Result, Wait};
use zmq::{PollEvents, Socket};

use crate::auth::OneTimePassword;
use crate::context::Context;
use crate::monitor::{ConnectionState, Monitor};
use crate::ports::{self, Ports};
use crate::queue::{DEPTH, MAX_LEN, Receives, Sends, lost};

/// How long a closed socket may go on transmitting ZeroMQ's copies of completed sends.
const LINGER_MS: i32 = 1000;
const SETTING_UP: &str = "setting up a ZeroMQ socket";

pub(crate) struct ZmqLink {
    /// Gone once the link is closed.
    socket: Option<Socket>,
    /// An epoll set, with the descriptors of the socket and of its monitor.
    events: OwnedFd,
    listening: Option<(u16, OneTimePassword)>,
    /// Only at the dialer.
    monitor: Option<Monitor>,
    sends: Sends,
    receives: Receives,
}

impl ZmqLink {
    pub(crate) fn new(context: &Context, waker: Waker) -> Result<Self> {
        let socket = context.socket(zmq_sys::ZMQ_PAIR)?;
        configure(&socket).context(ErrorKind::Unusable, SETTING_UP)?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC).context(ErrorKind::Unusable, SETTING_UP)?;
        watch(&events, &socket)?;
        let (sends, receives) = (Sends::new(waker), Receives::default());
        Ok(Self { socket: Some(socket), events, listening: None, monitor: None, sends, receives })
    }

    pub(crate) fn monitor(&mut self, context: &Context) -> Result<()> {
        let monitor = Monitor::start(context, self.socket.as_ref().ok_or_else(lost)?)?;
        let monitor = self.monitor.insert(monitor);
        watch(&self.events, &monitor.events)
    }

    pub(crate) fn listen(&mut self, address: IpAddr, ports: Option<Ports>) -> Result<()> {
        let socket = self.socket.as_ref().ok_or_else(lost)?;
        let password = OneTimePassword::require(socket)?;
        self.listening = Some((ports::bind(socket, address, ports)?, password));
        Ok(())
    }

    /// Querying also rearms the socket's descriptor, which is edge-triggered.
    fn state(&self) -> Result<PollEvents> {
        loop {
            match self.socket.as_ref().ok_or_else(lost)?.get_events() {
                Err(zmq::Error::EINTR) => {}
                state => return state.context(ErrorKind::Broken, "polling the ZeroMQ socket"),
            }
        }
    }
}

fn watch(events: &OwnedFd, socket: &Socket) -> Result<()> {
    let fd = socket.get_fd().context(ErrorKind::Unusable, SETTING_UP)?;
    // SAFETY: the socket keeps it open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    epoll::add(events, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .context(ErrorKind::Unusable, SETTING_UP)
}

fn configure(socket: &Socket) -> zmq::Result<()> {
    // This is weeks, so it never reconnects. With ZeroMQ's value for "never", a dialer would lose unread
    // messages.
    socket.set_reconnect_ivl(i32::MAX)?;
    // `Sends` bounds this queue.
    socket.set_sndhwm(0)?;
    socket.set_rcvhwm(DEPTH as _)?;
    socket.set_maxmsgsize(MAX_LEN as _)?;
    socket.set_linger(0)
}

impl Link for ZmqLink {
    /// The listener's port and password. The dialer's offer is empty.
    fn offer(&mut self) -> Result<Vec<u8>> {
        let offer = |(port, password): &(u16, OneTimePassword)| {
            [&port.to_le_bytes(), password.as_str().as_bytes()].concat()
        };
        Ok(self.listening.as_ref().map(offer).unwrap_or_default())
    }

    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> Result<()> {
        if self.listening.is_some() {
            return Ok(());
        }
        let damaged = || ErrorKind::Unreachable.because("the peer's offer is damaged");
        let (port, password) = offer.split_first_chunk().ok_or_else(damaged)?;
        let password = str::from_utf8(password)
            .ok()
            .filter(|it| it.len() == OneTimePassword::LEN)
            .ok_or_else(damaged)?;
        let mut peer =
            socket.ok_or_else(lost)?.peer_addr().context(ErrorKind::Unreachable, "finding the peer")?;
        peer.set_ip(peer.ip().to_canonical());
        peer.set_port(u16::from_le_bytes(*port));

        let socket = self.socket.as_ref().ok_or_else(lost)?;
        let dial = || {
            socket.set_plain_username(Some("tfwire"))?;
            socket.set_plain_password(Some(password))?;
            socket.set_ipv6(peer.is_ipv6())?;
            socket.connect(&format!("tcp://{peer}"))
        };
        dial().context(ErrorKind::Unreachable, &format!("dialing {peer} with ZeroMQ"))
    }

    fn is_connected(&mut self) -> Result<bool> {
        match self.monitor.as_mut().map(Monitor::connection).transpose()? {
            None => Ok(self.state()?.contains(zmq::POLLOUT)),
            Some(ConnectionState::Ended) => Err(ErrorKind::Unreachable
                .because("its ZeroMQ port refused the connection; TFWIRE_ZMQ_PORTS pins that port")),
            Some(connection) => Ok(connection == ConnectionState::Connected),
        }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { max_len: MAX_LEN, ..Capabilities::MESSAGES }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same, and `close` waits for what was lent.
        unsafe {
            match op {
                Op::Send(from) => self.sends.post(id, from),
                Op::Recv(into) => self.receives.post(id, into),
                Op::Read { .. } | Op::Write { .. } => {
                    return Err(ErrorKind::Broken.because("this link carries no one-sided operation"));
                }
            }
        }
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let socket = self.socket.as_mut().ok_or_else(lost)?;
        let has_sent = self.sends.advance(socket, completions)?;
        let has_received = self.receives.advance(socket, completions)?;
        Ok(has_sent || has_received)
    }

    fn arm(&mut self) -> Result<Wait> {
        // In this order, so that the state includes every message that arrived before the connection ended.
        let connection = self.monitor.as_mut().map(Monitor::connection).transpose()?;
        let state = self.state()?;
        let has_ended = connection.map_or(!state.contains(zmq::POLLOUT), |it| it == ConnectionState::Ended);
        if (state.contains(zmq::POLLIN) && !self.receives.is_empty()) || self.sends.arm() {
            Ok(Wait::Ready)
        } else if has_ended && !state.contains(zmq::POLLIN) {
            Err(lost())
        } else {
            Ok(Wait::readable(self.events.as_raw_fd()))
        }
    }

    fn close(&mut self) -> bool {
        if let Some((monitor, socket)) = self.monitor.take().zip(self.socket.as_mut()) {
            monitor.stop(socket);
        }
        if let Some(socket) = self.socket.take()
            && self.sends.is_quiet()
        {
            let _ = socket.set_linger(LINGER_MS);
        }
        self.listening = None;
        self.sends.is_quiet()
    }
}

impl Drop for ZmqLink {
    fn drop(&mut self) {
        // The monitor must be stopped even if nobody closed the link.
        self.close();
    }
}
