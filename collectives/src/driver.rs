//! The task behind a group at one rank: it reports calls, obeys verdicts, and sees to it that each
//! collective completes exactly once.
//!
//! A group stops in two steps. It *ends* when any rank has gone: nothing new starts, but what runs
//! may finish. It *closes* once nothing runs, or at once if a batch fails: all that waits on this rank
//! then fails with the first cause, and passes that on in turn.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use futures::future::{Either, FutureExt, Shared, select};
use tfwire::{Code, Error, Result, Timer};

use crate::coordinator::{Coordinator, Patience};
use crate::done::Done;
use crate::layout::Layout;
use crate::letters::{self, Outbox};
use crate::member::Names;
use crate::message::{Batch, Report, Verdict};
use crate::wires::Wires;
use crate::{Collective, CollectiveId, Outcome, Rank, algorithms, task};

const STALL_CHECKS: Duration = Duration::from_millis(250);

pub(crate) type Events = mpsc::UnboundedSender<Event>;

pub(crate) enum Event {
    Start(Vec<(CollectiveId, Collective, Done)>),
    Cancel(CollectiveId),
    /// End, and drop the sender once closed.
    Leave(oneshot::Sender<()>),
    Abort(Error),
    Reports(Rank, Result<Vec<Report>>),
    Verdicts(Result<Vec<Verdict>>),
    /// A job has ended, which was this batch if any.
    Finished(Option<u64>),
    CheckStalls,
}

/// Ready once the other ranks have been sent their verdicts. The coordinator's own collectives wait
/// for that, because its process may exit as soon as they complete.
type Delivery = Option<Shared<oneshot::Receiver<()>>>;

enum Role {
    /// With an outbox for each other rank.
    First(Box<Coordinator>, Vec<Outbox<Verdict>>),
    Other(Outbox<Report>),
}

struct Driver {
    wires: Arc<Wires>,
    layout: Arc<Layout>,
    role: Role,
    events: Events,
    /// Reported, and with no verdict yet.
    pending: BTreeMap<CollectiveId, (Collective, Done)>,
    jobs: usize,
    next_stall_check: Option<Timer>,
    ended: Option<Error>,
    /// Tells the batches that the group has closed. It is gone from then on.
    closing: Option<oneshot::Sender<Error>>,
    closed: Shared<oneshot::Receiver<Error>>,
    leavers: Vec<oneshot::Sender<()>>,
}

pub(crate) fn spawn(wires: Wires, patience: Patience) -> Events {
    let (events, mut inbox) = mpsc::unbounded();
    let mut driver = Driver::new(Arc::new(wires), patience, events.clone());
    let handle = events.clone();
    task::spawn(async move {
        while let Some(event) = inbox.next().await {
            driver.handle(event);
            while let Ok(event) = inbox.try_recv() {
                driver.handle(event);
            }
            driver.proceed();
            if driver.closing.is_none() {
                // From now on it only answers its handles, and stops when the last is dropped.
                driver.events.disconnect();
            }
        }
    });
    handle
}

impl Driver {
    fn new(wires: Arc<Wires>, patience: Patience, events: Events) -> Self {
        let role = if wires.rank == 0 {
            let names = Names(wires.members.iter().map(|it| it.ticket.name().to_owned()).collect());
            let outboxes = (1..wires.members.len()).map(|rank| {
                let events = events.clone();
                letters::listen(wires.clone(), rank, move |it| {
                    _ = events.unbounded_send(Event::Reports(rank, it))
                });
                Outbox::open(wires.clone(), rank)
            });
            Role::First(Box::new(Coordinator::new(names, patience, Instant::now())), outboxes.collect())
        } else {
            let events = events.clone();
            letters::listen(wires.clone(), 0, move |it| _ = events.unbounded_send(Event::Verdicts(it)));
            Role::Other(Outbox::open(wires.clone(), 0))
        };
        let (closing, closed) = oneshot::channel();
        Self {
            layout: Arc::new(Layout::new(wires.members.iter().map(|member| &member.host))),
            pending: BTreeMap::new(),
            jobs: 0,
            next_stall_check: None,
            ended: None,
            closing: Some(closing),
            closed: closed.shared(),
            leavers: Vec::new(),
            wires,
            role,
            events,
        }
    }

    fn handle(&mut self, event: Event) {
        match (event, &mut self.role) {
            (Event::Start(collectives), _) => {
                collectives.into_iter().for_each(|(id, collective, done)| self.start(id, collective, done));
            }
            (Event::Cancel(id), _) if self.pending.contains_key(&id) => self.report(Report::Withdraw(id)),
            (Event::Leave(leaver), _) => {
                self.leavers.push(leaver);
                let name = self.wires.members[self.wires.rank].ticket.name();
                self.end(Code::Unavailable.because(format!("{name} has left the group")));
            }
            (Event::Abort(cause), _) => self.close(cause),
            (Event::Reports(rank, Ok(reports)), Role::First(coordinator, _)) => {
                let now = Instant::now();
                reports.into_iter().for_each(|report| coordinator.hear(rank, report, now));
            }
            (Event::Verdicts(Ok(verdicts)), _) => verdicts.into_iter().for_each(|it| self.obey(it, None)),
            (Event::Reports(_, Err(cause)) | Event::Verdicts(Err(cause)), _) => self.end(cause),
            (Event::Finished(batch), role) => {
                self.jobs -= 1;
                if let (Some(batch), Role::First(coordinator, _)) = (batch, role) {
                    coordinator.finished(batch, Instant::now());
                }
            }
            (Event::CheckStalls, Role::First(coordinator, _)) => {
                self.next_stall_check = None;
                coordinator.check_stalls(Instant::now());
            }
            (Event::Cancel(_) | Event::Reports(..) | Event::CheckStalls, _) => {}
        }
    }

    /// Acts on what the events at hand add up to.
    fn proceed(&mut self) {
        if let (Role::First(coordinator, outboxes), Some(_)) = (&mut self.role, &self.closing) {
            if coordinator.is_waiting() && self.next_stall_check.is_none() {
                let events = self.events.clone();
                match Timer::start(STALL_CHECKS, move || _ = events.unbounded_send(Event::CheckStalls)) {
                    Ok(timer) => self.next_stall_check = Some(timer),
                    Err(cause) => coordinator.end(cause),
                }
            }
            let (own, others): (Vec<_>, Vec<_>) =
                coordinator.verdicts().into_iter().partition(|it| it.0 == 0);
            let (receipt, delivery) = oneshot::channel();
            let (receipt, delivery) = (Arc::new(receipt), delivery.shared());
            others.into_iter().for_each(|(rank, it)| outboxes[rank - 1].send(it, Some(receipt.clone())));
            own.into_iter().for_each(|(_, verdict)| self.obey(verdict, Some(delivery.clone())));
        }
        if let Some(cause) = self.ended.clone().filter(|_| self.jobs == 0) {
            self.close(cause);
        }
        if self.closing.is_none() {
            self.leavers.clear();
        }
    }

    fn start(&mut self, id: CollectiveId, collective: Collective, mut done: Done) {
        match self.ended.as_ref().map(|cause| blame(&collective, cause)) {
            Some(error) => done.call(Err(error)),
            None => {
                self.report(Report::Ask(id, collective.call.clone()));
                self.pending.insert(id, (collective, done));
            }
        }
    }

    fn report(&mut self, report: Report) {
        match &mut self.role {
            Role::First(coordinator, _) => coordinator.hear(0, report, Instant::now()),
            Role::Other(outbox) => outbox.send(report, None),
        }
    }

    fn obey(&mut self, verdict: Verdict, delivery: Delivery) {
        let (id, result) = match verdict {
            _ if self.ended.is_some() => return,
            Verdict::Run(batch) => return self.run(batch, delivery),
            Verdict::Warn(stall) => return tracing::warn!("{stall}"),
            Verdict::End(cause) => return self.fail_pending(cause.into(), delivery),
            Verdict::Refuse(id, cause) => (id, Err(cause.into())),
            Verdict::Joined { id, last, missed } => (id, algorithms::joined(self.wires.pool(), last, missed)),
        };
        let done = self.pending.remove(&id).map(|(_, done)| (done, result));
        self.job(None, delivery, async { done.into_iter().collect() });
    }

    fn run(&mut self, batch: Batch, delivery: Delivery) {
        let (collectives, dones): (Vec<_>, Vec<_>) =
            batch.ids.iter().filter_map(|id| self.pending.remove(id)).unzip();
        let (wires, layout) = (self.wires.clone(), self.layout.clone());
        let (closed, events) = (self.closed.clone(), self.events.clone());
        self.job(Some(batch.number), delivery, async move {
            let work =
                AssertUnwindSafe(algorithms::run(&wires, &layout, &batch, &collectives)).catch_unwind();
            let cause = match select(pin!(work), closed).await {
                Either::Left((Ok(Ok(outcomes)), _)) => {
                    return dones.into_iter().zip(outcomes.into_iter().map(Ok)).collect();
                }
                Either::Left((Ok(Err(cause)), _)) | Either::Right((Ok(cause), _)) => cause,
                _ => Code::Internal.because("tfwire panicked"),
            };
            let _ = events.unbounded_send(Event::Abort(cause.clone()));
            dones.into_iter().zip(collectives.iter().map(|it| Err(blame(it, &cause)))).collect()
        });
    }

    /// Completes the collectives that `work` returns. The group does not close of itself meanwhile.
    fn job(
        &mut self,
        batch: Option<u64>,
        delivery: Delivery,
        work: impl Future<Output = Vec<(Done, Result<Outcome>)>> + Send + 'static,
    ) {
        self.jobs += 1;
        let events = self.events.clone();
        task::spawn(async move {
            let results = work.await;
            if let Some(delivery) = delivery {
                let _ = delivery.await;
            }
            let _ = events.unbounded_send(Event::Finished(batch));
            results.into_iter().for_each(|(mut done, result)| done.call(result));
        });
    }

    fn end(&mut self, cause: Error) {
        match &mut self.role {
            // As a verdict, so that it reaches every rank after those that came before.
            Role::First(coordinator, _) => coordinator.end(cause),
            Role::Other(_) => self.fail_pending(cause, None),
        }
    }

    fn fail_pending(&mut self, cause: Error, delivery: Delivery) {
        let cause = self.ended.get_or_insert(cause);
        let pending = std::mem::take(&mut self.pending).into_values();
        let results = pending.map(|(collective, done)| (done, Err(blame(&collective, cause)))).collect();
        self.job(None, delivery, async { results });
    }

    fn close(&mut self, cause: Error) {
        if let Some(closing) = self.closing.take() {
            let cause = self.ended.get_or_insert(cause).clone();
            self.wires.close(cause.clone());
            self.fail_pending(cause.clone(), None);
            let _ = closing.send(cause);
        }
    }
}

impl Drop for Driver {
    /// It has closed already, unless it has panicked.
    fn drop(&mut self) {
        self.wires.close(Code::Internal.because("a rank has stopped after a fault in tfwire"));
    }
}

fn blame(collective: &Collective, cause: &Error) -> Error {
    cause.code.because(format!("{} {:?} failed: {cause}", collective.call.operation, collective.call.name))
}
