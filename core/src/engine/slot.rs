//! One connection's place in the engine: when it is polled, what it sleeps on, and how it ends.

use std::mem;
use std::time::{Duration, Instant};

use mio::Registry;
use tfwire_api::Wait;

use super::watch::Watch;
use crate::mailbox::Mailbox;
use crate::proto::Connection;
use crate::unwind::{contain, panicked};
use crate::{Code, Error, Peer, Result, control};

/// How long the link to a peer that has gone must be silent before nothing more is expected of it.
const DRAIN: Duration = Duration::from_millis(200);
/// How often a closing link is asked whether it is quiet.
const QUIET_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(super) enum Step {
    Moved,
    Spinning,
    Asleep,
    Closed,
}

pub(super) struct Slot {
    pub(super) peer: Peer,
    pub(super) connection: Connection,
    pub(super) is_awake: bool,
    /// When it wants to be woken, while it sleeps.
    pub(super) timer: Option<Instant>,
    last_moved: Instant,
    watch: Watch,
    /// Why the peer has gone, while the link is drained.
    close_reason: Option<Error>,
    has_told_control: bool,
}

impl Slot {
    pub(super) fn new(peer: Peer, connection: Connection, now: Instant) -> Self {
        let (timer, watch, close_reason) = Default::default();
        Self {
            peer,
            connection,
            is_awake: false,
            timer,
            last_moved: now,
            watch,
            close_reason,
            has_told_control: false,
        }
    }

    pub(super) fn fail(&mut self, cause: Error) {
        // The control socket knows better than the link why a peer has gone.
        let cause = self.close_reason.take().unwrap_or(cause);
        self.peer.set_failure(cause.clone());
        // After a panic, closing fails the rest.
        contain(|| self.connection.fail(cause));
    }

    pub(super) fn drain(&mut self, cause: Error, now: Instant) {
        (self.close_reason, self.last_moved) = (Some(cause), now);
    }

    /// Calls into the connection, and so into its transport. An error or a panic fails it.
    pub(super) fn attempt<T>(&mut self, call: impl FnOnce(&mut Connection) -> Result<T>) -> Option<T> {
        let outcome = contain(|| call(&mut self.connection)).unwrap_or_else(|| Err(panicked()));
        match outcome {
            Ok(value) => Some(value),
            Err(cause) => {
                self.fail(cause);
                None
            }
        }
    }

    pub(super) fn step(
        &mut self,
        now: Instant,
        spin: Duration,
        registry: &Registry,
        control: &Mailbox<control::Command>,
    ) -> Step {
        if self.connection.has_failed() {
            return self.close(now, registry, control);
        }
        if self.attempt(|connection| connection.poll(now)) != Some(false) {
            self.last_moved = Instant::now();
            return Step::Moved;
        }
        let silence = now.saturating_duration_since(self.last_moved);
        if let Some(cause) = self.close_reason.take_if(|_| silence >= DRAIN) {
            self.fail(cause);
            return Step::Moved;
        }
        if silence < spin { Step::Spinning } else { self.arm(now, registry) }
    }

    fn arm(&mut self, now: Instant, registry: &Registry) -> Step {
        let interval = match self.attempt(Connection::arm) {
            None | Some(Wait::Ready) => return Step::Spinning,
            Some(Wait::Waker) => None,
            Some(Wait::Interval(interval)) => now.checked_add(interval),
            Some(Wait::Descriptor { fd, readable, writable }) => {
                if let Err(cause) = self.watch.set(registry, self.peer.id(), fd, readable, writable) {
                    self.fail(Code::Internal.because(format!("cannot sleep on the link: {cause}")));
                    return Step::Spinning;
                }
                None
            }
        };
        let drained = self.close_reason.as_ref().map(|_| self.last_moved + DRAIN);
        self.sleep([interval, drained, self.connection.next_deadline()].into_iter().flatten().min())
    }

    fn close(&mut self, now: Instant, registry: &Registry, control: &Mailbox<control::Command>) -> Step {
        if !mem::replace(&mut self.has_told_control, true) {
            control.notify(control::Command::Failed(self.peer.clone()));
        }
        self.watch.clear(registry);
        match self.attempt(|connection| Ok(connection.close())) {
            Some(true) => Step::Closed,
            _ => self.sleep(Some(now + QUIET_POLL)),
        }
    }

    fn sleep(&mut self, timer: Option<Instant>) -> Step {
        (self.is_awake, self.timer) = (false, timer);
        Step::Asleep
    }
}
