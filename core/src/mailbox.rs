//! How other threads talk to a thread that sleeps in `epoll`.

use std::time::Duration;
use std::{io, mem};

use mio::{Events, Poll, Token};
use tfwire_api::fork::Origin;
use tfwire_api::sync::Mutex;

/// The token of the mailbox's own event.
pub(crate) const TOKEN: Token = Token(usize::MAX);

/// A queue whose senders make a system call only when the reader is asleep.
pub(crate) struct Mailbox<T> {
    state: Mutex<State<T>>,
    waker: mio::Waker,
    origin: Origin,
}

struct State<T> {
    letters: Vec<T>,
    asleep: bool,
    closed: bool,
}

impl<T> Mailbox<T> {
    pub(crate) fn new(poll: &Poll) -> io::Result<Self> {
        let state = Mutex::new(State { letters: Vec::new(), asleep: false, closed: false });
        Ok(Self { state, waker: mio::Waker::new(poll.registry(), TOKEN)?, origin: Origin::here() })
    }

    /// Queues a letter, or hands it back if the reader has gone.
    pub(crate) fn send(&self, letter: T) -> Result<(), T> {
        if self.is_inherited() {
            // A forked child has no reader, and the lock may have been held at the fork.
            return Err(letter);
        }
        let mut state = self.state.lock();
        if state.closed {
            return Err(letter);
        }
        state.letters.push(letter);
        if mem::take(&mut state.asleep) {
            drop(state);
            // Writing to an eventfd cannot fail.
            let _ = self.waker.wake();
        }
        Ok(())
    }

    /// Queues a letter that means nothing once the reader has gone.
    pub(crate) fn notify(&self, letter: T) {
        let _ = self.send(letter);
    }

    /// Trades an empty vector for the letters, so that neither side allocates.
    pub(crate) fn collect(&self, letters: &mut Vec<T>) {
        let mut state = self.state.lock();
        state.asleep = false;
        mem::swap(&mut state.letters, letters);
    }

    /// Waits for an event, a letter or the timeout.
    pub(crate) fn wait(&self, poll: &mut Poll, events: &mut Events, mut timeout: Option<Duration>) {
        if timeout != Some(Duration::ZERO) {
            let mut state = self.state.lock();
            state.asleep = state.letters.is_empty();
            if !state.asleep {
                timeout = Some(Duration::ZERO);
            }
        }
        // Only a signal makes this fail, and the caller comes round again.
        let _ = poll.poll(events, timeout);
    }

    /// Whether this process is a forked child of the reader's.
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Refuses further letters. Those that are queued can still be collected.
    pub(crate) fn close(&self) {
        self.state.lock().closed = true;
    }
}
