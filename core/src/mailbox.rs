//! How other threads talk to a thread that sleeps on descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use tfwire_api::fork::Origin;
use tfwire_api::sync::Mutex;

/// A queue of commands whose senders make a system call only when the reader is asleep.
pub(crate) struct Mailbox<T> {
    state: Mutex<State<T>>,
    doorbell: OwnedFd,
    origin: Origin,
}

struct State<T> {
    commands: Vec<T>,
    is_asleep: bool,
    /// Another thread collects the commands for now, so the reader may sleep on.
    is_polled: bool,
    is_closed: bool,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> io::Result<Self> {
        let state =
            Mutex::new(State { commands: Vec::new(), is_asleep: false, is_polled: false, is_closed: false });
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { state, doorbell, origin: Origin::here() })
    }

    /// Queues a command, or hands it back if the reader has gone.
    pub(crate) fn send(&self, command: T) -> Result<(), T> {
        if self.is_inherited() {
            // A forked child has no reader, and the lock may have been held at the fork.
            return Err(command);
        }
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(command);
        }
        state.commands.push(command);
        if !state.is_polled && mem::take(&mut state.is_asleep) {
            drop(state);
            self.wake();
        }
        Ok(())
    }

    /// Queues a command that means nothing once the reader has gone.
    pub(crate) fn notify(&self, command: T) {
        let _ = self.send(command);
    }

    /// Ends the reader's sleep, or else its next one.
    pub(crate) fn wake(&self) {
        // It fails only if the counter is full, and then the reader wakes anyway.
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    /// Trades an empty vector for the commands, so that neither side allocates.
    pub(crate) fn collect(&self, commands: &mut Vec<T>) {
        mem::swap(&mut self.state.lock().commands, commands);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.state.lock().commands.is_empty()
    }

    /// Says whether a thread other than the reader collects the commands, and returns whether any wait.
    pub(crate) fn set_polled(&self, is_polled: bool) -> bool {
        let mut state = self.state.lock();
        state.is_polled = is_polled;
        !state.commands.is_empty()
    }

    /// Waits for a command, the timeout, or until `events` can be read.
    pub(crate) fn sleep(&self, events: Option<BorrowedFd<'_>>, timeout: Option<Duration>) {
        let mut state = self.state.lock();
        if timeout == Some(Duration::ZERO) || !(state.commands.is_empty() || state.is_polled) {
            return;
        }
        state.is_asleep = true;
        drop(state);

        let doorbell = self.doorbell.as_fd();
        let mut descriptors =
            [doorbell, events.unwrap_or(doorbell)].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        // Only a signal makes this fail, and the caller comes round again.
        let _ = poll(&mut descriptors, timeout.and_then(|it| it.try_into().ok()).as_ref());
        if !descriptors[0].revents().is_empty() {
            let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        }
        self.state.lock().is_asleep = false;
    }

    /// Whether this process is a forked child of the reader's.
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Refuses further commands. Those that are queued can still be collected.
    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
    }
}
