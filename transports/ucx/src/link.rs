//! A link to one peer: its handshake, its progress and its closing.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{process, thread};

use tfwire_api::{
    Capabilities, Completion, Context as _, Error, ErrorKind, Host, Level, Link, MemoryKinds, Op, OpId,
    Result, Side, Wait,
};
use tfwire_cuda::Lending;

use crate::config;
use crate::connection::{Endpoint, Flush, Listener};
use crate::context::Context;
use crate::peer_process::PeerProcess;
use crate::queue::{Receives, Sends};
use crate::sideband::Sideband;
use crate::worker::{Request, Worker};

/// How long to spin on a worker that makes no progress and cannot be armed, as when the peer's ring is full.
const SPIN: Duration = Duration::from_millis(10);
/// How long a close waits for UCX's requests and for the peer's kernel. Both take milliseconds at most,
/// unless the peer's machine is down, and then the peer cannot read this process's memory anyway.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct UcxLink {
    host: Arc<dyn Host>,
    /// Random. It is the client id of this side's connection request, and the tag of the messages to this
    /// side.
    secret: u64,
    peer_secret: u64,
    /// It depends on the lanes, once those are known.
    flush: Flush,
    events: OwnedFd,
    sideband: Option<Sideband>,
    /// Gone once the link is quiet.
    ucp: Option<Ucp>,
    stage: Stage,
    memory_kinds: MemoryKinds,
    gpu: Lending,
    busy_since: Option<Instant>,
    /// Why sending has failed. It is reported only after all that the peer sent before has been received.
    send_failure: Option<Error>,
}

/// The UCP objects of a link, in the order in which they must be dropped.
struct Ucp {
    sends: Sends,
    receives: Receives,
    /// The request of the first flush, and later that of the close.
    transition: Option<Request>,
    has_flushed: bool,
    endpoint: Option<Endpoint>,
    listener: Option<Listener>,
    worker: Worker,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Connecting,
    AwaitingPeer,
    Open,
    Closing { deadline: Instant },
}

/// The tag of the [markers](Flush::Marker) for the side that has this secret.
fn marker_tag(secret: u64) -> u64 {
    !secret
}

fn not_open() -> Error {
    ErrorKind::Broken.because("the link is not open")
}

impl UcxLink {
    pub(crate) fn new(
        host: Arc<dyn Host>,
        context: Arc<Context>,
        side: Side,
        memory_kinds: MemoryKinds,
    ) -> Result<Self> {
        let secret = getrandom::u64().context(ErrorKind::Unusable, "drawing a secret")?;
        let worker = Worker::new(context, secret)?;
        let events = worker.events()?;
        let listener =
            (side == Side::Listener).then(|| Listener::bind(&worker, config::address(&*host))).transpose()?;
        let (sends, receives) = Default::default();
        let ucp = Some(Ucp {
            sends,
            receives,
            transition: None,
            has_flushed: false,
            endpoint: None,
            listener,
            worker,
        });
        Ok(Self {
            host,
            secret,
            peer_secret: 0,
            flush: Flush::Native,
            events,
            sideband: None,
            ucp,
            stage: Stage::Connecting,
            memory_kinds,
            gpu: Lending::default(),
            busy_since: None,
            send_failure: None,
        })
    }
}

impl Ucp {
    /// Advances the connection, and returns whether this side's lanes are connected.
    ///
    /// Only a native flush can show that: UCX 1.13 crashes on a message that is sent earlier. The listener
    /// flushes after the dialer, so that the two flushes never cross.
    fn establish(&mut self, peer_secret: u64, is_peer_ready: bool) -> Result<bool> {
        self.progress_repeatedly();
        if let (None, Some(listener)) = (&self.endpoint, &self.listener) {
            self.endpoint = listener.accept(&self.worker, peer_secret)?;
        }
        let Some(endpoint) = &self.endpoint else { return Ok(false) };
        endpoint.check(ErrorKind::Unreachable)?;
        if !self.has_flushed {
            if self.listener.is_some() && !is_peer_ready {
                return Ok(false);
            }
            self.has_flushed = true;
            self.transition = endpoint.flush(Flush::Native, ErrorKind::Unreachable)?;
        }
        self.transition
            .as_ref()
            .map_or(Ok(true), |flush| flush.poll(ErrorKind::Unreachable, "connecting with UCX"))
    }

    /// Progresses the worker several times, for callers that are polled only rarely.
    fn progress_repeatedly(&self) {
        for _ in 0..16 {
            self.worker.progress();
        }
    }

    fn abandon(&mut self) {
        self.transition = self.endpoint.take().and_then(Endpoint::close);
        self.listener = None;
        for receive in self.receives.requests() {
            receive.cancel(&self.worker);
        }
    }

    fn is_idle(&self) -> bool {
        !self
            .sends
            .requests()
            .chain(self.receives.requests())
            .chain(&self.transition)
            .any(Request::is_pending)
    }
}

impl Link for UcxLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        let listener = self.ucp.as_ref().and_then(|ucp| ucp.listener.as_ref());
        let port = listener.map_or(Ok(0), Listener::port)?;
        let is_ipv6 = u8::from(config::address(&*self.host).is_ipv6());
        Ok([&[is_ipv6][..], &port.to_le_bytes(), &process::id().to_le_bytes(), &self.secret.to_le_bytes()]
            .concat())
    }

    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> Result<()> {
        let Ok([peer_is_ipv6, low, high, a, b, c, d, secret @ ..]) = <[u8; 15]>::try_from(offer) else {
            return Err(ErrorKind::Unreachable.because("the peer's offer is damaged"));
        };
        self.peer_secret = u64::from_le_bytes(secret);
        let (ucp, socket) = self.ucp.as_mut().zip(socket).ok_or_else(not_open)?;
        let sideband =
            self.sideband.insert(Sideband::new(socket, PeerProcess::find(i32::from_le_bytes([a, b, c, d]))));
        let is_ipv6 = config::address(&*self.host).is_ipv6();
        let peer = sideband.peer(is_ipv6, u16::from_le_bytes([low, high]))?;
        if peer.is_ipv6() != is_ipv6 || peer_is_ipv6 != u8::from(is_ipv6) {
            return Err(ErrorKind::Unreachable
                .because("UCX speaks IPv6 only between endpoints that each listen on one IPv6 address"));
        }
        if ucp.listener.is_none() {
            ucp.endpoint = Some(Endpoint::dial(&ucp.worker, peer)?);
        }
        Ok(())
    }

    fn is_connected(&mut self) -> Result<bool> {
        let (ucp, sideband) = self.ucp.as_mut().zip(self.sideband.as_mut()).ok_or_else(not_open)?;
        if self.stage != Stage::Open {
            let is_established = ucp.establish(self.peer_secret, sideband.has_peer_said_ready())?;
            if is_established && self.stage == Stage::Connecting {
                sideband.send_ready()?;
                self.stage = Stage::AwaitingPeer;
            }
        }
        let is_peer_ready = sideband.peer_is_ready()?;
        if is_peer_ready && self.stage == Stage::AwaitingPeer {
            ucp.transition = None;
            ucp.listener = None;
            self.stage = Stage::Open;
            let lanes = ucp.endpoint.iter().flat_map(Endpoint::lanes).collect::<Vec<_>>();
            if lanes.iter().any(|lane| lane.starts_with("tcp")) {
                self.flush = Flush::Marker(marker_tag(self.peer_secret));
            }
            self.host.log(Level::Info, &format!("UCX lanes: {}", lanes.join(" ")));
        }
        Ok(self.stage == Stage::Open)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { messages: self.memory_kinds, ..Capabilities::MESSAGES }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        let Some(Ucp { sends, receives, endpoint: Some(endpoint), worker, .. }) = &mut self.ucp else {
            return Err(not_open());
        };
        let _entered = self.gpu.enter_for(op)?;
        // SAFETY: the caller's promise is the same, and the link is quiet only without its worker.
        unsafe {
            match op {
                Op::Send(from) => {
                    if self.send_failure.is_none() {
                        self.send_failure = sends.post(endpoint, self.peer_secret, id, from).err();
                    }
                    Ok(())
                }
                Op::Recv(into) => receives.post(worker, self.secret, id, into),
                Op::Read { .. } | Op::Write { .. } => {
                    Err(ErrorKind::Broken.because("this link carries no one-sided operation"))
                }
            }
        }
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let (Some(Ucp { sends, receives, endpoint: Some(endpoint), worker, .. }), Some(sideband)) =
            (&mut self.ucp, &mut self.sideband)
        else {
            return Err(not_open());
        };
        let _entered = self.gpu.enter()?;
        let before = completions.len();
        let stepped = worker.progress();
        worker.discard_unexpected(Some(marker_tag(self.secret)));
        receives.reap(completions, |message| sideband.confirm(message))?;
        if self.send_failure.is_none() {
            self.send_failure = sends.reap(endpoint, self.flush, completions).err();
        }
        let moved = stepped || completions.len() > before;
        if moved {
            self.busy_since = None;
        } else {
            // Reported only now, so that what the peer sent before it went is still delivered.
            endpoint.check(ErrorKind::Broken)?;
            if let Some(failure) = &self.send_failure {
                return Err(failure.clone());
            }
        }
        Ok(moved)
    }

    fn arm(&mut self) -> Result<Wait> {
        let _entered = self.gpu.enter()?;
        if self.ucp.as_ref().ok_or_else(not_open)?.worker.arm()? {
            self.busy_since = None;
            Ok(Wait::readable(self.events.as_raw_fd()))
        } else if self.busy_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
            // The peer may need this core to empty its ring.
            thread::yield_now();
            Ok(Wait::Ready)
        } else {
            Ok(Wait::Interval(Duration::from_millis(1)))
        }
    }

    fn close(&mut self) -> bool {
        let _entered = self.gpu.enter();
        let Some(ucp) = &mut self.ucp else { return true };
        if !matches!(self.stage, Stage::Closing { .. }) {
            if let (Some(sideband), Some(first)) = (&mut self.sideband, ucp.sends.first_unread()) {
                sideband.retract(first);
            }
            ucp.abandon();
            self.stage = Stage::Closing { deadline: Instant::now() + CLOSE_TIMEOUT };
        }
        ucp.progress_repeatedly();
        // UCX would warn of them.
        ucp.worker.discard_unexpected(None);
        let is_late = matches!(self.stage, Stage::Closing { deadline } if deadline < Instant::now());
        if is_late || (ucp.is_idle() && self.sideband.as_mut().is_none_or(Sideband::is_delivered)) {
            self.ucp = None;
        }
        self.ucp.is_none()
    }
}

impl Drop for UcxLink {
    fn drop(&mut self) {
        // The endpoint's error handler must not outlive it, even if nobody closed the link.
        self.close();
    }
}
