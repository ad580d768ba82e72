//! The end of a link.
//!
//! No MPI cancels a send: it lets go of the memory only when the peer has received the message. So
//! whoever closes receives, and throws away, all that the peer still sends. That outlasts the link,
//! since the peer may close much later, and so it takes a thread, which sleeps on the doorbell.

use std::net::Shutdown;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::sync::Mutex;
use tfwire_cuda::Lending;

use crate::doorbell::Doorbell;
use crate::request::{Channel, Request};
use crate::runtime::{Entered, enter};

/// For how long after a ring its message may still be on the way.
const ATTENTION: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(1);
const NUDGE: Duration = Duration::from_millis(20);

/// The requests of a closed link that MPI has not let go of.
#[derive(Clone, Default)]
pub(crate) struct Leftovers(Arc<Mutex<Vec<Request>>>);

impl Leftovers {
    pub(crate) fn extend(&self, requests: impl IntoIterator<Item = Request>) {
        self.0.lock().extend(requests);
    }

    /// Says whether MPI has let go of the memory that the core lent. What it held when finalising
    /// began it holds for good: `MPI_Finalized` says yes while a peer can still be reading.
    pub(crate) fn is_quiet(&self) -> bool {
        if let Ok(entered) = enter() {
            self.reap(&entered);
        }
        !self.0.lock().iter().any(Request::borrows)
    }

    /// Says whether any is left.
    fn reap(&self, entered: &Entered) -> bool {
        let mut requests = self.0.lock();
        requests.retain_mut(|request| !request.is_over(entered));
        !requests.is_empty()
    }
}

/// Discards the messages of `incoming` and finishes `leftovers`, until the peer has no more need.
pub(crate) fn start(doorbell: Doorbell, incoming: Channel, leftovers: Leftovers, gpu: Lending) {
    // Without the thread the socket closes, and only the peer's sends are left waiting.
    let _ = thread::Builder::new().name("tfwire-mpi-drain".into()).spawn(move || {
        let _on_gpu = gpu.enter();
        run(doorbell, incoming, &leftovers)
    });
}

fn run(mut doorbell: Doorbell, incoming: Channel, leftovers: &Leftovers) -> Option<()> {
    let (mut discarding, mut heard, mut nudged) = (None::<Request>, Instant::now(), Instant::now());
    loop {
        let entered = enter().ok()?;
        let is_waiting = leftovers.reap(&entered);
        discarding.take_if(|request| request.is_over(&entered));
        if discarding.is_none()
            && let Some(len) = incoming.probe(&entered).ok()?
        {
            discarding = Some(Request::receive_staged(&entered, incoming, len).ok()?);
            continue;
        }
        drop(entered);

        if !is_waiting {
            let _ = doorbell.socket().shutdown(Shutdown::Write);
        } else if nudged.elapsed() > NUDGE {
            doorbell.nudge();
            nudged = Instant::now();
        }
        if doorbell.listen() {
            heard = Instant::now();
        }
        let is_busy = is_waiting || discarding.is_some();
        if !is_busy && doorbell.has_ended() {
            return Some(());
        } else if is_busy || heard.elapsed() < ATTENTION {
            thread::sleep(POLL);
        } else {
            doorbell.socket().set_nonblocking(false).ok()?;
            let _ = doorbell.socket().peek(&mut [0]);
            doorbell.socket().set_nonblocking(true).ok()?;
        }
    }
}
