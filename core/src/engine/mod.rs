//! What moves all of an endpoint's tensors, and runs its callbacks, on one thread at a time.
//!
//! A connection is awake, and polled in every turn, until nothing has moved on it for a few
//! microseconds. Then it sleeps until its descriptor, its timer or a command wakes it.

mod driver;
mod slot;
mod stream_link;
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;

use std::time::{Duration, Instant};
use std::{io, mem};

use mio::{Events, Poll};
use rustc_hash::FxHashMap;

pub use self::driver::Driver;
pub(crate) use self::driver::SharedEngine;
use self::slot::{Slot, Step};
use self::stream_link::{StreamHost, StreamLink};
use crate::control;
use crate::mailbox::Mailbox;
use crate::peer::{Command, Meter, PeerId, closed, with_completion};
use crate::proto::{Connection, Event, Senders};
use crate::unwind::{contain, panicked};
use crate::{Body, Code, Incoming, Offer, Peer, Placement, Request, Runtime};

/// How long a closing endpoint waits for its links to become quiet.
const QUIET_TIMEOUT: Duration = Duration::from_secs(5);

/// The application's callbacks for what peers send unasked.
pub(crate) struct Handlers {
    pub(crate) requests: Box<dyn FnMut(Request) + Send>,
    pub(crate) messages: Box<dyn FnMut(Incoming) + Send>,
}

pub(crate) struct Engine {
    runtime: Runtime,
    poll: Poll,
    events: Events,
    stream_host: Arc<StreamHost>,
    senders: Senders,
    mailbox: Arc<Mailbox<Command>>,
    commands: Vec<Command>,
    control: Arc<Mailbox<control::Command>>,
    handlers: Handlers,
    /// Boxed, since a slot is large and the table never shrinks.
    slots: FxHashMap<PeerId, Box<Slot>>,
    awake: Vec<PeerId>,
    timers: BTreeSet<(Instant, PeerId)>,
    /// When to give up on links that are not quiet, once the endpoint is closing.
    stop_by: Option<Instant>,
}

impl Engine {
    pub(crate) fn new(
        runtime: Runtime,
        handlers: Handlers,
        mailbox: Arc<Mailbox<Command>>,
        control: Arc<Mailbox<control::Command>>,
    ) -> io::Result<Self> {
        let (poll, events) = (Poll::new()?, Events::with_capacity(256));
        let stream_host = Arc::new(StreamHost::new(runtime.clone(), poll.registry().try_clone()?));
        let (commands, slots, awake, timers) = Default::default();
        Ok(Self {
            runtime,
            poll,
            events,
            stream_host,
            senders: Senders::default(),
            mailbox,
            commands,
            control,
            handlers,
            slots,
            awake,
            timers,
            stop_by: None,
        })
    }

    /// Does what is due without waiting, and says whether anything moved.
    fn turn(&mut self) -> bool {
        let now = Instant::now();
        let mut commands = mem::take(&mut self.commands);
        self.mailbox.collect(&mut commands);
        let has_commands = !commands.is_empty();
        // What was just started goes out first, ahead of the system call that polls the sleeping connections.
        if !has_commands && self.awake.len() < self.slots.len() {
            self.wake_ready();
        }
        for command in commands.drain(..) {
            let peer = command.peer();
            if contain(|| self.handle(command, now)).is_none()
                && let Some(peer) = peer
            {
                self.with(peer, |slot| slot.fail(panicked()));
            }
        }
        self.commands = commands;
        while let Some(&(due, peer)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            self.wake(peer);
        }
        let moved = self.step_awake(now);
        if has_commands && self.awake.len() < self.slots.len() {
            self.wake_ready();
        }
        moved || has_commands
    }

    fn wake_ready(&mut self) {
        // Only a signal makes this fail, and the next turn tries again.
        let _ = self.poll.poll(&mut self.events, Some(Duration::ZERO));
        let ready: Vec<_> = self.events.iter().map(|event| event.token().0).collect();
        for peer in ready {
            self.wake(peer);
        }
    }

    fn is_stopping(&self) -> bool {
        self.stop_by.is_some()
    }

    fn has_stopped(&self) -> bool {
        self.stop_by.is_some_and(|limit| self.slots.is_empty() || Instant::now() > limit)
            && self.mailbox.is_empty()
    }

    fn finish(self) {
        for slot in self.slots.into_values() {
            tracing::error!("the link to {} never became quiet; its memory stays reserved", slot.peer.name());
            mem::forget(slot);
        }
    }

    /// How long it may sleep.
    fn timeout(&self) -> Option<Duration> {
        if !self.awake.is_empty() || (self.is_stopping() && self.slots.is_empty()) {
            return Some(Duration::ZERO);
        }
        self.timers.first().map(|&(due, _)| due.saturating_duration_since(Instant::now()))
    }

    /// Steps every connection that is awake, and says whether anything moved.
    fn step_awake(&mut self, now: Instant) -> bool {
        let Self { slots, handlers, timers, poll, runtime, control, .. } = self;
        let mut moved = false;
        self.awake.retain(|&id| {
            let Some(slot) = slots.get_mut(&id) else { return false };
            let step = slot.step(now, runtime.settings().spin, poll.registry(), control);
            deliver(slot, handlers, control);
            match step {
                Step::Moved => moved = true,
                Step::Spinning => {}
                Step::Asleep => timers.extend(slot.timer.map(|due| (due, id))),
                Step::Closed => {
                    contain(|| drop(slots.remove(&id)));
                }
            }
            matches!(step, Step::Moved | Step::Spinning)
        });
        moved
    }

    fn wake(&mut self, peer: PeerId) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(&peer)?;
        if !mem::replace(&mut slot.is_awake, true) {
            self.awake.push(peer);
        }
        if let Some(due) = slot.timer.take() {
            self.timers.remove(&(due, peer));
        }
        Some(slot)
    }

    /// The peer's slot. If the connection has ended, this is a new slot with the same failure, in which a
    /// late command fails too.
    fn open(&mut self, peer: &Peer, now: Instant) -> &mut Slot {
        let failure = peer.failure().cloned().or_else(|| self.stop_by.map(|_| closed()));
        self.slots.entry(peer.id()).or_insert_with(|| {
            let (runtime, woken) = (self.runtime.clone(), peer.clone());
            let devices = Box::new(move |kind| runtime.link_to(kind, woken.waker()));
            let connection =
                Connection::new(peer.name(), self.runtime.settings(), self.runtime.pool(), devices, now);
            let mut slot = Slot::new(peer.clone(), connection, now);
            if let Some(cause) = failure {
                slot.fail(cause);
            }
            Box::new(slot)
        });
        self.wake(peer.id()).expect("it was just inserted")
    }

    fn handle(&mut self, command: Command, now: Instant) {
        match command {
            Command::Open(peer) => _ = self.open(&peer, now),
            Command::Attach { peer, link, transport, streams } => {
                let (runtime, senders) = (self.runtime.clone(), self.senders.clone());
                let meter = peer.start_meter(Meter::new(&runtime, peer.name(), &transport));
                let connection = &mut self.open(&peer, now).connection;
                connection.attach(link, &transport, meter.counters.clone());
                if let Some(side) = streams {
                    connection.allow_streams(side, runtime.settings(), senders);
                }
            }
            Command::AddStream { peer, id, link } => {
                let link = link.map(|it| Box::new(StreamLink::new(it, &peer, self.stream_host.clone())) as _);
                self.with(peer.id(), |slot| slot.connection.add_stream(id, link, now));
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
            Command::Send { peer, tag, data, sent } => {
                self.open(&peer, now).connection.send(tag, with_completion(peer.clone(), data, sent));
            }
            Command::Sent(sent) => sent(),
            Command::Accept { peer, tag, offered, fetch, done } => {
                self.open(&peer, now).attempt(|connection| connection.accept(tag, &offered, fetch, done));
            }
            Command::Decline { peer, id } => self.with(peer, |slot| slot.connection.decline(id)),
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
        if let Some(slot) = self.wake(peer) {
            action(slot);
        }
    }
}

/// Runs the application's callbacks. One that panics spoils nothing else.
fn deliver(slot: &mut Slot, handlers: &mut Handlers, control: &Mailbox<control::Command>) {
    if let Some(capacity) = slot.connection.stream_capacity() {
        slot.peer.set_capacity(capacity);
    }
    for event in slot.connection.events() {
        contain(|| match event {
            Event::Requested { id, key } => (handlers.requests)(Request::new(slot.peer.clone(), id, key)),
            Event::Message { tag, data } => {
                (handlers.messages)(Incoming { peer: slot.peer.clone(), tag, body: Body::Data(data) })
            }
            Event::Offer { tag, offered } => {
                let body = Body::Offer(Offer::new(slot.peer.clone(), tag, offered));
                (handlers.messages)(Incoming { peer: slot.peer.clone(), tag, body })
            }
            Event::Described { id, meta, len, placer } => {
                let peer = slot.peer.clone();
                let on_placed =
                    move |memory| peer.engine().notify(Command::Place { peer: peer.id(), id, memory });
                placer.0(Placement::new(meta, len, Box::new(on_placed)))
            }
            Event::Fetched { done, result } => done(result),
            Event::OpenStream(id) => {
                control.notify(control::Command::OpenStream { peer: slot.peer.clone(), id })
            }
        });
    }
    if slot.connection.has_failed() {
        contain(|| slot.peer.calls().abandon());
        slot.peer.notify_closed();
    }
}
