//! A rank's handle on its group, and what joins the [protocol](crate::protocol) to threads and links.

mod compare;
mod links;
mod progress;
mod request;
mod shared;
pub(crate) mod wire;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use smallvec::SmallVec;
use tfwire::{Code, Error, Result};

pub use self::compare::Listing;
use self::progress::Waiter;
pub use self::request::Request;
use self::shared::State;
pub(crate) use self::shared::{Shared, panicked};
use self::wire::{MOST_RANKS, Ordered};
use crate::collective::Done;
use crate::coordinator::{Timeouts, cancelled};
use crate::gpu::Worker;
use crate::monitor::timeline::{self, TraceFile};
use crate::protocol::Waits;
use crate::{Collective, CollectiveId, Member, Node, Outcome, Rank};

const CANCELLATION_CHECKS: Duration = Duration::from_millis(50);

/// Ranks that do collectives together. The first one coordinates them, when they need that.
///
/// Ranks that disagree get an error, and the group goes on. A rank that leaves or is lost ends it for
/// good. Dropping it leaves, without waiting.
pub struct Group {
    shared: Arc<Shared>,
}

impl Group {
    /// Takes this node's place among `members`. Each of them does so, at any time, with the same list
    /// and the same `id`, which has no spaces and which none has used before.
    pub fn form(node: &Arc<Node>, id: &str, members: Vec<Member>) -> Result<Self> {
        Self::with_timeouts(node, id, members, node.runtime.settings().into())
    }

    /// As [`form`](Self::form), for a caller with timeouts of its own: a stall is only logged.
    pub(crate) fn form_without_timeout(node: &Arc<Node>, id: &str, members: Vec<Member>) -> Result<Self> {
        let timeouts =
            Timeouts { stall: Duration::ZERO, deadlock: Duration::ZERO, ..node.runtime.settings().into() };
        Self::with_timeouts(node, id, members, timeouts)
    }

    fn with_timeouts(node: &Arc<Node>, id: &str, members: Vec<Member>, timeouts: Timeouts) -> Result<Self> {
        let places: Vec<_> = (0..members.len()).filter(|&rank| members[rank] == *node.member()).collect();
        let problem = match places[..] {
            _ if id.is_empty() || id.len() > 256 || id.contains(' ') => {
                "a group's id has 1 to 256 bytes, and no space".into()
            }
            _ if members.len() > MOST_RANKS => format!("a group has at most {MOST_RANKS} members"),
            [rank] => return Ok(Self { shared: Shared::form(node, id, rank, members, timeouts)? }),
            _ => format!("{} must be among its group's members once", node.member().ticket.name()),
        };
        Err(Code::InvalidArgument.because(problem))
    }

    /// This member's place.
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.shared.size
    }

    /// Starts a collective.
    ///
    /// Unless this returns an error, `done` is called exactly once. That may be inside any call on a
    /// group, this one too, or on one of tfwire's threads, so it must not wait.
    pub fn start(
        &self,
        collective: Collective,
        done: impl FnOnce(Result<Outcome>) + Send + 'static,
    ) -> Result<CollectiveId> {
        self.start_all(vec![(collective, done)])
    }

    /// Starts all or none. The small ones share their packets. Their ids count up from the one that is
    /// returned.
    pub fn start_all(
        &self,
        collectives: Vec<(Collective, impl FnOnce(Result<Outcome>) + Send + 'static)>,
    ) -> Result<CollectiveId> {
        self.check(collectives.iter().map(|(collective, _)| collective))?;
        Ok(self.shared.start(collectives.into_iter().map(|(collective, done)| (collective, Done::new(done)))))
    }

    /// Starts all or none, and [waits](Request::wait) for them for up to `timeout`.
    ///
    /// This is the fastest way. If the ranks come at about the same time, no other thread is woken.
    pub fn submit(
        &self,
        collectives: impl IntoIterator<Item = Collective>,
        timeout: Option<Duration>,
    ) -> Result<Request> {
        let collectives: SmallVec<[_; 1]> = collectives.into_iter().collect();
        self.check(collectives.iter())?;
        Ok(self.shared.submit(collectives, timeout))
    }

    /// Does a collective and waits for it.
    pub fn run(&self, collective: Collective) -> Result<Outcome> {
        self.submit([collective.blocking()], None)?.take(0)
    }

    /// Does a collective and waits for it, and [cancels](Self::cancel) it if `is_cancelled` says so
    /// meanwhile.
    pub fn run_unless(&self, collective: Collective, is_cancelled: &dyn Fn() -> bool) -> Result<Outcome> {
        let request = self.submit([collective], Some(CANCELLATION_CHECKS))?;
        while !request.is_complete() {
            if is_cancelled() {
                request.cancel();
            }
            request.wait(Some(CANCELLATION_CHECKS));
        }
        request.take(0)
    }

    /// Has a collective fail soon with [`Code::Cancelled`], unless every rank has started it.
    pub fn cancel(&self, id: CollectiveId) {
        self.with(|state| state.protocol.cancel(id, cancelled()));
    }

    /// Fails every collective with `cause`, here and at the other ranks, running or not.
    pub fn abort(&self, cause: Error) {
        self.with(|state| state.protocol.abort(cause));
    }

    /// Ends the group, and waits for the collectives that are running.
    pub fn leave(&self) {
        if self.start_leaving().is_some() {
            Waiter::new(&self.shared).wait(|| self.shared.is_closed.load(SeqCst), None);
            if let Some(wait) = self.with(|state| state.gpu.as_mut().map(Worker::exit)).flatten() {
                wait();
            }
        }
    }

    /// The ranks that are known to be lost, or to have left, rising. There are none until the group has
    /// ended.
    pub fn lost_ranks(&self) -> Vec<usize> {
        self.with(|state| state.protocol.lost_ranks().to_vec()).unwrap_or_default()
    }

    /// Why the group has ended, if it has.
    pub fn end_cause(&self) -> Option<Error> {
        self.with(|state| state.protocol.end_cause().cloned()).flatten()
    }

    /// At the first rank, has the collectives of all ranks written to `path`, as a Chrome trace.
    ///
    /// That includes those of their other groups. It replaces any timeline that this process writes, and
    /// lasts until [`stop_timeline`](Self::stop_timeline) or the exit. At any other rank it does nothing.
    pub fn start_timeline(&self, path: &Path) -> Result<()> {
        self.check([].into_iter())?;
        if self.rank() == 0 {
            timeline::stop();
            self.write_timeline(timeline::create_file(path)?)?;
            timeline::wait_for_start();
        }
        Ok(())
    }

    /// At the first rank, ends the timeline and waits until its file is complete.
    pub fn stop_timeline(&self) {
        if self.rank() == 0 {
            timeline::stop();
        }
    }

    /// As [`start_timeline`](Self::start_timeline) at the first rank, without waiting.
    pub(crate) fn write_timeline(&self, file: TraceFile) -> Result<()> {
        timeline::start(&self.shared, file)
    }

    /// This rank's collectives that the coordinator has not matched yet.
    pub(crate) fn waits(&self) -> Option<Waits> {
        self.with(|state| state.protocol.waits()).flatten()
    }

    pub(crate) fn cancel_waits(&self, waits: &Waits, cause: &Error) {
        self.with(|state| state.protocol.cancel_waits(waits.newest, cause));
    }

    /// Sends a few bytes to another rank's [handler](Self::on_user_message), unless the group has ended.
    pub(crate) fn send_user_message(&self, to: Rank, bytes: Vec<u8>) {
        self.with(|State { protocol, .. }| {
            if protocol.end_cause().is_none() {
                protocol.network.send_ordered(to, &Ordered::User(bytes));
            }
        });
    }

    pub(crate) fn on_user_message(&self, handler: impl Fn(Rank, &[u8]) + Send + Sync + 'static) {
        self.shared.user_handler.get_or_init(|| Box::new(handler));
    }

    fn check<'a>(&self, mut collectives: impl Iterator<Item = &'a Collective>) -> Result<()> {
        if self.shared.origin.is_inherited() {
            return Err(Code::FailedPrecondition.because("a forked process cannot use its parent's group"));
        }
        collectives.try_for_each(|collective| {
            collective.check(self.rank())?;
            if collective.signature.is_on_gpu { self.shared.start_gpu_thread() } else { Ok(()) }
        })
    }

    fn start_leaving(&self) -> Option<()> {
        let name = self.shared.node.member().ticket.name();
        self.with(|state| {
            state.protocol.leave(Code::Unavailable.because(format!("{name} has left the group")))
        })
    }

    /// A forked child has none of the group's threads, and its lock may have been held at the fork.
    fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        if self.shared.origin.is_inherited() { None } else { self.shared.with(action) }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.start_leaving();
    }
}
