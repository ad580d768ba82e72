//! Drains a closed link.
//!
//! No MPI implementation cancels a send: it releases the memory only when the peer has received the message.
//! So the side that closes receives and discards all that the peer still sends. The peer may close much
//! later, so this outlives the link, on a thread that sleeps on the doorbell.

use std::net::Shutdown;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::sync::Mutex;
use tfwire_cuda::Lending;

use crate::doorbell::Doorbell;
use crate::request::{Request, TaggedChannel};
use crate::runtime::{CallGuard, enter};

/// How long to poll after an announcement, since its message may still be on the way.
const POLL_AFTER_RING: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(1);
const WAKE_INTERVAL: Duration = Duration::from_millis(20);

/// The requests of a closed link that MPI has not completed.
#[derive(Clone, Default)]
pub(crate) struct PendingRequests(Arc<Mutex<Vec<Request>>>);

impl PendingRequests {
    pub(crate) fn extend(&self, requests: impl IntoIterator<Item = Request>) {
        self.0.lock().extend(requests);
    }

    /// Whether MPI has released all of the core's memory. Memory that it held when finalisation began counts
    /// as held for ever, because `MPI_Finalized` returns true while a peer can still be reading.
    pub(crate) fn is_quiet(&self) -> bool {
        if let Ok(guard) = enter() {
            self.reap(&guard);
        }
        !self.0.lock().iter().any(Request::borrows)
    }

    /// Drops the requests that have ended, and returns whether any is left.
    fn reap(&self, guard: &CallGuard) -> bool {
        let mut requests = self.0.lock();
        requests.retain_mut(|request| !request.is_over(guard));
        !requests.is_empty()
    }
}

/// Discards the messages of `incoming` and completes `pending`, until the peer has closed too.
pub(crate) fn start(doorbell: Doorbell, incoming: TaggedChannel, pending: PendingRequests, gpu: Lending) {
    // If no thread can be started, the socket closes, and only the peer's sends are left waiting.
    let _ = thread::Builder::new().name("tfwire-mpi-drain".into()).spawn(move || {
        let _on_gpu = gpu.enter();
        run(doorbell, incoming, &pending)
    });
}

fn run(mut doorbell: Doorbell, incoming: TaggedChannel, pending: &PendingRequests) -> Option<()> {
    let (mut discarding, mut last_ring, mut last_wake) = (None::<Request>, Instant::now(), Instant::now());
    loop {
        let guard = enter().ok()?;
        let is_waiting = pending.reap(&guard);
        if let Some(request) = &mut discarding
            && request.is_over(&guard)
        {
            discarding = None;
        }
        if discarding.is_none()
            && let Some(len) = incoming.probe(&guard).ok()?
        {
            discarding = Some(Request::receive_staged(&guard, incoming, len).ok()?);
            continue;
        }
        drop(guard);

        if !is_waiting {
            let _ = doorbell.socket().shutdown(Shutdown::Write);
        } else if last_wake.elapsed() > WAKE_INTERVAL {
            doorbell.wake_peer();
            last_wake = Instant::now();
        }
        if doorbell.read_rings() {
            last_ring = Instant::now();
        }
        let is_busy = is_waiting || discarding.is_some();
        if !is_busy && doorbell.has_ended() {
            return Some(());
        } else if is_busy || last_ring.elapsed() < POLL_AFTER_RING {
            thread::sleep(POLL);
        } else {
            doorbell.socket().set_nonblocking(false).ok()?;
            let _ = doorbell.socket().peek(&mut [0]);
            doorbell.socket().set_nonblocking(true).ok()?;
        }
    }
}
