//! The thread that moves all of an endpoint's tensors, and runs its callbacks.
//!
//! A connection is awake, and polled in every turn, until nothing has moved on it for a few
//! microseconds. Then it sleeps until its descriptor, its timer or a command wakes it.

mod slot;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use rustc_hash::FxHashMap;
use tfwire_api::{Link, Segment};

use self::slot::{Slot, Step};
use crate::control;
use crate::mailbox::Mailbox;
use crate::meter::Meter;
use crate::peer::{PeerId, closed};
use crate::proto::{Connection, Done, Event, Reply, RequestId};
use crate::unwind::{contain, panicked};
use crate::{Code, Error, Fetch, Peer, Placement, Request, Result, Runtime};

/// How long a closing endpoint waits for its links to become quiet.
const QUIET_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) type Handler = Box<dyn FnMut(Request) + Send>;

pub(crate) enum Command {
    Open(Peer),
    Attach {
        peer: Peer,
        link: Box<dyn Link>,
        transport: String,
    },
    Fetch {
        peer: Peer,
        id: RequestId,
        fetch: Fetch,
        done: Done,
    },
    Cancel {
        peer: PeerId,
        id: RequestId,
    },
    Place {
        peer: PeerId,
        id: RequestId,
        memory: Option<Segment>,
    },
    Reply {
        peer: PeerId,
        id: RequestId,
        reply: Result<Reply>,
    },
    Wake(PeerId),
    /// The peer has gone, but what it sent before that may still be on the link.
    Drain {
        peer: PeerId,
        cause: Error,
    },
    Fail {
        peer: PeerId,
        cause: Error,
    },
    /// Frees the pool's buffers that have long been idle.
    Trim,
    Stop,
}

impl Command {
    /// Whose connection it changes.
    fn peer(&self) -> Option<PeerId> {
        match self {
            Self::Open(peer) | Self::Attach { peer, .. } | Self::Fetch { peer, .. } => Some(peer.id()),
            Self::Cancel { peer, .. }
            | Self::Place { peer, .. }
            | Self::Reply { peer, .. }
            | Self::Wake(peer)
            | Self::Drain { peer, .. }
            | Self::Fail { peer, .. } => Some(*peer),
            Self::Trim | Self::Stop => None,
        }
    }
}

/// The waker that a peer's link is made with.
pub(crate) fn waker(peer: &Peer) -> Waker {
    struct Wakes(Peer);
    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.engine().notify(Command::Wake(self.0.id()));
        }
    }
    Arc::new(Wakes(peer.clone())).into()
}

pub(crate) struct Engine {
    runtime: Runtime,
    poll: Poll,
    mailbox: Arc<Mailbox<Command>>,
    handler: Handler,
    slots: FxHashMap<PeerId, Slot>,
    awake: Vec<PeerId>,
    timers: BTreeSet<(Instant, PeerId)>,
    /// When to give up on links that are not quiet, once the endpoint is closing.
    stop_by: Option<Instant>,
}

impl Engine {
    pub(crate) fn new(runtime: Runtime, handler: Handler) -> io::Result<Self> {
        let poll = Poll::new()?;
        let mailbox = Arc::new(Mailbox::new(&poll)?);
        let (slots, awake, timers) = Default::default();
        Ok(Self { runtime, poll, mailbox, handler, slots, awake, timers, stop_by: None })
    }

    pub(crate) fn mailbox(&self) -> Arc<Mailbox<Command>> {
        self.mailbox.clone()
    }

    pub(crate) fn run(mut self, control: &Mailbox<control::Command>) {
        let (mut commands, mut events) = (Vec::new(), Events::with_capacity(256));
        loop {
            let now = Instant::now();
            self.mailbox.collect(&mut commands);
            let stopped = self.stop_by.is_some_and(|limit| self.slots.is_empty() || now > limit);
            if stopped && commands.is_empty() {
                break;
            }
            for command in commands.drain(..) {
                let peer = command.peer();
                if contain(|| self.handle(command, now)).is_none()
                    && let Some(peer) = peer
                {
                    self.with(peer, |slot| slot.fail(panicked()));
                }
            }
            while let Some(&(due, peer)) = self.timers.first()
                && due <= now
            {
                self.timers.pop_first();
                self.wake(peer);
            }
            let moved = self.turn(now, control);

            if self.awake.len() < self.slots.len() || self.awake.is_empty() {
                let timeout = self.timeout();
                self.mailbox.wait(&mut self.poll, &mut events, timeout);
                events.iter().for_each(|event| _ = self.wake(event.token().0));
            }
            if !moved && !self.awake.is_empty() {
                // The cores belong to the application: spin only on one that nothing else wants.
                std::thread::yield_now();
            }
        }
        for slot in self.slots.into_values() {
            tracing::error!("the link to {} never became quiet; its memory stays reserved", slot.peer.name());
            std::mem::forget(slot);
        }
    }

    fn timeout(&self) -> Option<Duration> {
        if !self.awake.is_empty() || (self.stop_by.is_some() && self.slots.is_empty()) {
            return Some(Duration::ZERO);
        }
        self.timers.first().map(|&(due, _)| due.saturating_duration_since(Instant::now()))
    }

    /// Steps every connection that is awake, and says whether anything moved.
    fn turn(&mut self, now: Instant, control: &Mailbox<control::Command>) -> bool {
        let Self { slots, handler, timers, poll, runtime, .. } = self;
        let mut moved = false;
        self.awake.retain(|&id| {
            let Some(slot) = slots.get_mut(&id) else { return false };
            let step = slot.step(now, runtime.settings().spin, poll.registry(), control);
            deliver(slot, handler);
            match step {
                Step::Moved => moved = true,
                Step::Spinning => {}
                Step::Asleep => timers.extend(slot.timer.map(|due| (due, id))),
                Step::Closed => _ = contain(|| slots.remove(&id).map(drop)),
            }
            matches!(step, Step::Moved | Step::Spinning)
        });
        moved
    }

    fn wake(&mut self, peer: PeerId) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(&peer)?;
        if !std::mem::replace(&mut slot.is_awake, true) {
            self.awake.push(peer);
        }
        if let Some(due) = slot.timer.take() {
            self.timers.remove(&(due, peer));
        }
        Some(slot)
    }

    /// The peer's slot. If it has ended, a new one that has failed alike, to end the latecomer.
    fn open(&mut self, peer: &Peer, now: Instant) -> &mut Slot {
        let failure = peer.failure().cloned().or_else(|| self.stop_by.map(|_| closed()));
        self.slots.entry(peer.id()).or_insert_with(|| {
            let (runtime, woken) = (self.runtime.clone(), peer.clone());
            let devices = Box::new(move |kind| runtime.link_to(kind, waker(&woken)));
            let connection =
                Connection::new(peer.name(), self.runtime.settings(), self.runtime.pool(), devices);
            let mut slot = Slot::new(peer.clone(), connection, now);
            failure.into_iter().for_each(|cause| slot.fail(cause));
            slot
        });
        self.wake(peer.id()).expect("it was just inserted")
    }

    fn handle(&mut self, command: Command, now: Instant) {
        match command {
            Command::Open(peer) => _ = self.open(&peer, now),
            Command::Attach { peer, link, transport } => {
                let meter = peer.start_meter(Meter::new(&self.runtime, peer.name(), &transport));
                self.open(&peer, now).connection.attach(link, &transport, meter.counters.clone());
            }
            Command::Fetch { peer, id, fetch, done } => {
                self.open(&peer, now).connection.fetch(id, fetch, done)
            }
            Command::Cancel { peer, id } => self.with(peer, |slot| {
                slot.connection.cancel(id, Code::Cancelled.because("it was cancelled"));
            }),
            Command::Place { peer, id, memory } => self.with(peer, |slot| {
                slot.attempt(|connection| connection.place(id, memory));
            }),
            Command::Reply { peer, id, reply } => self.with(peer, |slot| {
                slot.attempt(|connection| connection.reply(id, reply));
            }),
            Command::Wake(peer) => _ = self.wake(peer),
            Command::Drain { peer, cause } => self.with(peer, |slot| slot.drain(cause, now)),
            Command::Fail { peer, cause } => self.with(peer, |slot| slot.fail(cause)),
            Command::Trim => self.runtime.pool().trim(self.runtime.settings().pool_idle),
            Command::Stop => {
                self.mailbox.close();
                self.stop_by = Some(now + QUIET_TIMEOUT);
                let peers: Vec<_> = self.slots.keys().copied().collect();
                peers.into_iter().for_each(|peer| self.with(peer, |slot| slot.fail(closed())));
            }
        }
    }

    fn with(&mut self, peer: PeerId, action: impl FnOnce(&mut Slot)) {
        self.wake(peer).map(action);
    }
}

/// Runs the application's callbacks. One that panics spoils nothing else.
fn deliver(slot: &mut Slot, handler: &mut Handler) {
    for event in slot.connection.events() {
        contain(|| match event {
            Event::Requested { id, key } => handler(Request::new(slot.peer.clone(), id, key)),
            Event::Described { id, meta, len, placer } => {
                placer.0(Placement::new(slot.peer.clone(), id, meta, len))
            }
            Event::Fetched { done, result } => done(result),
        });
    }
    if slot.connection.has_failed() {
        contain(|| slot.peer.calls().abandon());
    }
}
