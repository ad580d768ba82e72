//! A link to one rank: its handshake, its progress and its closing.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::{
    Capabilities, Completion, Context, Error, ErrorKind, Link, MemoryKinds, Op, OpId, Result, Wait,
};
use tfwire_cuda::Lending;

use crate::doorbell::Doorbell;
use crate::drain::{self, PendingRequests};
use crate::handshake::{Address, pair_with};
use crate::queue::{Receives, Sends};
use crate::request::{MAX_LEN, Request, TaggedChannel};
use crate::runtime::{Runtime, enter};

/// MPI moves a message only while it is polled, and reports nothing until the message is complete. So a link
/// with one in flight spins for this long, and then polls at an interval.
const SPIN: Duration = Duration::from_millis(10);
const POLL: Duration = Duration::from_millis(1);
/// A link that never sleeps reads its doorbell after this many messages, so that the socket does not fill up.
const MAX_UNREAD_RINGS: u64 = 1024;

pub(crate) struct MpiLink {
    runtime: &'static Runtime,
    address: Address,
    peer: Option<Address>,
    doorbell: Option<Doorbell>,
    /// A duplicate of the doorbell's socket, which must stay open for the core after the drain has taken
    /// that.
    descriptor: Option<TcpStream>,
    channels: Option<Channels>,
    /// The handshake messages, outgoing and incoming, while they are in flight.
    handshake: [Option<Request>; 2],
    sends: Sends,
    receives: Receives,
    stalled_since: Option<Instant>,
    pending: PendingRequests,
    memory_kinds: MemoryKinds,
    gpu: Lending,
}

#[derive(Clone, Copy)]
struct Channels {
    outgoing: TaggedChannel,
    incoming: TaggedChannel,
}

fn not_open() -> Error {
    ErrorKind::Broken.because("the link is not open")
}

fn handshake_channel(channel: TaggedChannel) -> TaggedChannel {
    TaggedChannel { tag: channel.tag + 1, ..channel }
}

impl MpiLink {
    pub(crate) fn new(runtime: &'static Runtime, memory_kinds: MemoryKinds) -> Result<Self> {
        Ok(Self {
            runtime,
            address: Address::new(runtime)?,
            peer: None,
            doorbell: None,
            descriptor: None,
            channels: None,
            handshake: [None, None],
            sends: Sends::default(),
            receives: Receives::default(),
            stalled_since: None,
            pending: PendingRequests::default(),
            memory_kinds,
            gpu: Lending::default(),
        })
    }

    /// Exchanges the secrets through MPI, which also makes MPI set up its path before the first tensor.
    fn exchange_secrets(&mut self, peer: Address, channels: Channels) -> Result<bool> {
        let (guard, [sent, received]) = (enter()?, &mut self.handshake);
        if sent.is_none() {
            let secret = peer.secret.to_le_bytes().to_vec();
            *sent = Some(Request::send_staged(&guard, handshake_channel(channels.outgoing), secret)?);
        }
        // Probes even after our message has come, since that drives MPI's progress, which the peer may need.
        if let Some(len) = handshake_channel(channels.incoming).probe(&guard)?
            && received.is_none()
        {
            *received = Some(Request::receive_staged(&guard, handshake_channel(channels.incoming), len)?);
        }
        let (Some(sent), Some(received)) = (sent, received) else { return Ok(false) };
        let is_sent = sent.test(&guard)?;
        let is_received = received.test(&guard)?;
        if !(is_sent && is_received) {
            return Ok(false);
        }
        if received.staged() != Some(&self.address.secret.to_le_bytes()) {
            return Err(ErrorKind::Unreachable.because(format!("rank {} is not the peer", peer.rank)));
        }
        Ok(true)
    }
}

impl Link for MpiLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Ok(self.address.to_offer(self.runtime))
    }

    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> Result<()> {
        self.peer = Some(Address::from_offer(offer, self.runtime)?);
        let socket = socket.ok_or_else(not_open)?;
        self.descriptor = Some(socket.try_clone().context(ErrorKind::Unusable, "duplicating the socket")?);
        let doorbell = self.doorbell.insert(Doorbell::new(socket));
        doorbell.wake_peer();
        Ok(())
    }

    fn is_connected(&mut self) -> Result<bool> {
        let (peer, doorbell) = self.peer.zip(self.doorbell.as_mut()).ok_or_else(not_open)?;
        doorbell.read_rings();
        let has_ended = doorbell.has_ended();
        // Creating a communicator cannot be cancelled, so it starts only once the peer has shown that it will
        // too.
        if doorbell.has_rung()
            && let Some(pair) = pair_with(self.runtime, peer.rank)?
        {
            let [outgoing, incoming] = [peer.tag, self.address.tag].map(|tag| TaggedChannel { pair, tag });
            let channels = *self.channels.insert(Channels { outgoing, incoming });
            if self.exchange_secrets(peer, channels)? {
                return Ok(true);
            }
        }
        if has_ended { Err(ErrorKind::Unreachable.because("the peer gave up connecting")) } else { Ok(false) }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { max_len: MAX_LEN, messages: self.memory_kinds, ..Capabilities::MESSAGES }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        let (channels, doorbell) = self.channels.zip(self.doorbell.as_mut()).ok_or_else(not_open)?;
        let _on_gpu = self.gpu.enter_for(op)?;
        match op {
            Op::Send(from) => {
                // SAFETY: the caller's promise is the same, and `close` waits for what is borrowed.
                unsafe { self.sends.post(&enter()?, channels.outgoing, id, from) }?;
                doorbell.count_message();
            }
            // SAFETY: as for a send.
            Op::Recv(into) => unsafe { self.receives.post(id, into) },
            Op::Read { .. } | Op::Write { .. } => {
                return Err(ErrorKind::Broken.because("this link carries no one-sided operation"));
            }
        }
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let (channels, doorbell) = self.channels.zip(self.doorbell.as_mut()).ok_or_else(not_open)?;
        let (guard, _on_gpu, before) = (enter()?, self.gpu.enter()?, completions.len());
        let unannounced = doorbell.ring();
        self.sends.reap(&guard, unannounced, completions)?;
        let began = self.receives.reap(&guard, channels.incoming, completions)?;
        let moved = began || completions.len() > before;
        if moved {
            self.stalled_since = None;
            if self.receives.completed() > doorbell.announced() + MAX_UNREAD_RINGS {
                doorbell.read_rings();
            }
        }
        Ok(moved)
    }

    fn arm(&mut self) -> Result<Wait> {
        let (doorbell, descriptor) =
            self.doorbell.as_mut().zip(self.descriptor.as_ref()).ok_or_else(not_open)?;
        if doorbell.read_rings() {
            return Ok(Wait::Ready);
        }
        let is_idle = self.sends.is_empty() && !self.receives.is_due(doorbell.announced());
        if !is_idle && self.stalled_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
            // The peer may need this core to make progress.
            thread::yield_now();
            Ok(Wait::Ready)
        } else if doorbell.has_ended() {
            Err(ErrorKind::Broken.because("the peer closed the link"))
        } else if is_idle {
            self.stalled_since = None;
            Ok(Wait::readable(descriptor.as_raw_fd()))
        } else {
            // The peer may have gone to sleep with a reply still queued inside MPI.
            doorbell.wake_peer();
            Ok(Wait::Interval(POLL))
        }
    }

    fn close(&mut self) -> bool {
        let _on_gpu = self.gpu.enter();
        if let Some(doorbell) = self.doorbell.take() {
            self.pending.extend(self.sends.abandon().chain(self.receives.abandon()));
            if let Some(channels) = self.channels {
                drain::start(doorbell, channels.incoming, self.pending.clone(), self.gpu);
            }
        }
        self.pending.is_quiet()
    }
}

impl Drop for MpiLink {
    fn drop(&mut self) {
        self.close();
    }
}
