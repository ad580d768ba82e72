//! The life of a link.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::{
    Capabilities, Completion, Context, Error, ErrorKind, Link, MemoryKinds, Op, OpId, Result, Wait,
};
use tfwire_cuda::Lending;

use crate::doorbell::Doorbell;
use crate::drain::{self, Leftovers};
use crate::meeting::{Address, pair_with};
use crate::queue::{Receives, Sends};
use crate::request::{Channel, MAX_LEN, Request};
use crate::runtime::{Runtime, enter};

/// MPI moves a message only while it is polled, and shows nothing until the end. So a link with one
/// in flight spins this long, and then polls by the clock.
const SPIN: Duration = Duration::from_millis(10);
const POLL: Duration = Duration::from_millis(1);
/// A link that never sleeps empties its doorbell after this many messages.
const UNHEARD: u64 = 1024;

pub(crate) struct MpiLink {
    runtime: &'static Runtime,
    address: Address,
    peer: Option<Address>,
    doorbell: Option<Doorbell>,
    /// The doorbell's socket again, which must stay open after the drain has taken that.
    descriptor: Option<TcpStream>,
    channels: Option<Channels>,
    /// The greeting out and the greeting in, while they travel.
    greetings: [Option<Request>; 2],
    sends: Sends,
    receives: Receives,
    stalled_since: Option<Instant>,
    leftovers: Leftovers,
    takes: MemoryKinds,
    gpu: Lending,
}

#[derive(Clone, Copy)]
struct Channels {
    outgoing: Channel,
    incoming: Channel,
}

fn not_open() -> Error {
    ErrorKind::Broken.because("the link is not open")
}

fn for_greeting(channel: Channel) -> Channel {
    Channel { tag: channel.tag + 1, ..channel }
}

impl MpiLink {
    pub(crate) fn new(runtime: &'static Runtime, takes: MemoryKinds) -> Result<Self> {
        Ok(Self {
            runtime,
            address: Address::new(runtime)?,
            peer: None,
            doorbell: None,
            descriptor: None,
            channels: None,
            greetings: [None, None],
            sends: Sends::default(),
            receives: Receives::default(),
            stalled_since: None,
            leftovers: Leftovers::default(),
            takes,
            gpu: Lending::default(),
        })
    }

    /// Trades secrets through MPI, which also has it set up its path before the first tensor.
    fn greet(&mut self, peer: Address, channels: Channels) -> Result<bool> {
        let (entered, [sent, received]) = (enter()?, &mut self.greetings);
        if sent.is_none() {
            let secret = peer.secret.to_le_bytes().to_vec();
            *sent = Some(Request::send_staged(&entered, for_greeting(channels.outgoing), secret)?);
        }
        // Probing even when it has come keeps MPI going for the peer's sake.
        if let Some(len) = for_greeting(channels.incoming).probe(&entered)?
            && received.is_none()
        {
            *received = Some(Request::receive_staged(&entered, for_greeting(channels.incoming), len)?);
        }
        let (Some(sent), Some(received)) = (sent, received) else { return Ok(false) };
        if !(sent.test(&entered)? & received.test(&entered)?) {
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
        self.doorbell.insert(Doorbell::new(socket)).nudge();
        Ok(())
    }

    fn is_connected(&mut self) -> Result<bool> {
        let (peer, doorbell) = self.peer.zip(self.doorbell.as_mut()).ok_or_else(not_open)?;
        doorbell.listen();
        let has_ended = doorbell.has_ended();
        // Making a communicator cannot be given up, so it starts only once the peer has agreed to.
        if doorbell.has_rung()
            && let Some(pair) = pair_with(self.runtime, peer.rank)?
        {
            let [outgoing, incoming] = [peer.tag, self.address.tag].map(|tag| Channel { pair, tag });
            let channels = *self.channels.insert(Channels { outgoing, incoming });
            if self.greet(peer, channels)? {
                return Ok(true);
            }
        }
        if has_ended { Err(ErrorKind::Unreachable.because("the peer gave up connecting")) } else { Ok(false) }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { max_len: MAX_LEN, messages: self.takes, ..Capabilities::MESSAGES }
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
        let (entered, _on_gpu, before) = (enter()?, self.gpu.enter()?, completions.len());
        self.sends.reap(&entered, doorbell.ring(), completions)?;
        let began = self.receives.reap(&entered, channels.incoming, completions)?;
        let moved = began || completions.len() > before;
        if moved {
            self.stalled_since = None;
            if self.receives.completed() > doorbell.announced() + UNHEARD {
                doorbell.listen();
            }
        }
        Ok(moved)
    }

    fn arm(&mut self) -> Result<Wait> {
        let (doorbell, descriptor) =
            self.doorbell.as_mut().zip(self.descriptor.as_ref()).ok_or_else(not_open)?;
        if doorbell.listen() {
            return Ok(Wait::Ready);
        }
        let is_idle = self.sends.is_empty() && !self.receives.is_due(doorbell.announced());
        if !is_idle && self.stalled_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
            // The rank that this one waits for may need this very core.
            thread::yield_now();
            Ok(Wait::Ready)
        } else if doorbell.has_ended() {
            Err(ErrorKind::Broken.because("the peer closed the link"))
        } else if is_idle {
            self.stalled_since = None;
            Ok(Wait::readable(descriptor.as_raw_fd()))
        } else {
            // The peer may have gone to sleep with an answer still queued inside MPI.
            doorbell.nudge();
            Ok(Wait::Interval(POLL))
        }
    }

    fn close(&mut self) -> bool {
        let _on_gpu = self.gpu.enter();
        if let Some(doorbell) = self.doorbell.take() {
            self.leftovers.extend(self.sends.abandon().chain(self.receives.abandon()));
            if let Some(channels) = self.channels {
                drain::start(doorbell, channels.incoming, self.leftovers.clone(), self.gpu);
            }
        }
        self.leftovers.is_quiet()
    }
}

impl Drop for MpiLink {
    fn drop(&mut self) {
        self.close();
    }
}
