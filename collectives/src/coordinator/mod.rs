//! The slow path, at a group's first rank: it changes views, and in a coordinated one matches the calls of
//! all ranks. This has no socket, thread or clock: requests go in, responses come out.

mod stalls;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use tfwire::{Code, Error};

pub(crate) use self::stalls::{BLOCKED_DEADLOCK, Timeouts, has_passed};
use crate::collective::Call;
use crate::member::Names;
use crate::message::{Launch, Request, Response, Turn};
use crate::protocol::is_direct;
use crate::{CollectiveId, Operation, Rank, agreement};

/// Every call on a GPU needs a coordinated view. So one lasts until this many in a row have been on the host.
const HOST_RUNS_TO_END_VIEW: u64 = 64;

pub(crate) struct Coordinator {
    names: Names,
    timeouts: Timeouts,
    view: u64,
    /// The ranks that have said `Drained` in this view.
    drained: usize,
    probed: FxHashSet<(Turn, u64)>,
    voided: FxHashSet<Turn>,
    waiting: BTreeMap<String, Waiting>,
    /// The name of each call that waits.
    names_by_id: FxHashMap<(Rank, CollectiveId), String>,
    joined: Vec<Option<CollectiveId>>,
    /// By rank, since all last joined.
    missed: Vec<usize>,
    runs: u64,
    /// The view does not end before this many runs.
    view_lasts_until: u64,
    last_caller: Rank,
    last_progress: Instant,
    last_warning: Instant,
    responses: BTreeMap<Rank, Vec<Response>>,
}

/// The calls of one name that are not matched yet.
struct Waiting {
    /// Ids rise, so the first is the oldest.
    by_rank: Vec<BTreeMap<CollectiveId, Call>>,
    since: Instant,
}

impl Coordinator {
    pub(crate) fn new(names: Names, timeouts: Timeouts, now: Instant) -> Self {
        Self {
            view: 0,
            drained: 0,
            probed: FxHashSet::default(),
            voided: FxHashSet::default(),
            waiting: BTreeMap::new(),
            names_by_id: FxHashMap::default(),
            joined: vec![None; names.len()],
            missed: vec![0; names.len()],
            runs: 0,
            view_lasts_until: 0,
            last_caller: 0,
            last_progress: now,
            last_warning: now,
            responses: BTreeMap::new(),
            names,
            timeouts,
        }
    }

    pub(crate) fn handle(&mut self, rank: Rank, view: u64, requests: Vec<Request>, now: Instant) {
        (self.last_progress, self.last_caller) = (now, rank);
        for request in requests {
            match request {
                _ if view != self.view => return,
                Request::Coordinate if is_direct(view) => self.next_view(),
                Request::Coordinate => {}
                Request::Probe(turn, collective) if self.probed.insert((turn, collective)) => {
                    self.tell_all(&Response::Probe(turn, collective));
                }
                Request::Void(turn) if self.voided.insert(turn) => self.tell_all(&Response::Void(turn)),
                Request::Probe(..) | Request::Void(_) => {}
                Request::Drained => self.drained += 1,
                Request::Ask(id, call) if call.operation == Operation::Join => self.join(rank, id, now),
                Request::Ask(id, call) => self.ask(rank, id, call, now),
                Request::Withdraw(id) => self.withdraw(rank, id),
            }
        }
    }

    /// What each rank is to be told.
    pub(crate) fn take_responses(&mut self) -> BTreeMap<Rank, Vec<Response>> {
        if self.drained == self.names.len() && !self.is_waiting() && self.runs >= self.view_lasts_until {
            self.next_view();
        }
        mem::take(&mut self.responses)
    }

    fn next_view(&mut self) {
        self.view += 1;
        self.drained = 0;
        (self.probed, self.voided) = Default::default();
        self.tell_all(&Response::View);
    }

    fn ask(&mut self, rank: Rank, id: CollectiveId, call: Call, now: Instant) {
        let name = call.name.clone();
        let fresh = || Waiting { by_rank: vec![BTreeMap::new(); self.joined.len()], since: now };
        self.waiting.entry(name.clone()).or_insert_with(fresh).by_rank[rank].insert(id, call);
        self.names_by_id.insert((rank, id), name.clone());
        self.try_to_match(&name, now);
    }

    fn join(&mut self, rank: Rank, id: CollectiveId, now: Instant) {
        if self.joined[rank].is_some() {
            return self.refuse(rank, id, Code::FailedPrecondition.because("this rank has joined already"));
        }
        self.joined[rank] = Some(id);
        for name in self.waiting.keys().cloned().collect::<Vec<_>>() {
            self.try_to_match(&name, now);
        }
        if self.joined.iter().all(Option::is_some) {
            let missed = mem::replace(&mut self.missed, vec![0; self.joined.len()]);
            let ids: Vec<_> = self.joined.iter_mut().filter_map(Option::take).collect();
            for (to, id) in ids.into_iter().enumerate() {
                self.tell(to, Response::Joined { id, last: rank, missed: missed.clone() });
            }
        }
    }

    fn withdraw(&mut self, rank: Rank, id: CollectiveId) {
        if let Some(name) = self.names_by_id.remove(&(rank, id))
            && let Some(waiting) = self.waiting.get_mut(&name)
        {
            waiting.by_rank[rank].remove(&id);
            if waiting.is_empty() {
                self.waiting.remove(&name);
            }
        } else if self.joined[rank].take_if(|joined| *joined == id).is_none() {
            return;
        }
        self.refuse(rank, id, cancelled());
    }

    fn try_to_match(&mut self, name: &str, now: Instant) {
        while let Some(waiting) = self.waiting.get_mut(name)
            && waiting.missing(&self.joined).next().is_none()
        {
            let oldest = waiting.by_rank.iter_mut().enumerate();
            let calls: Vec<_> = oldest.filter_map(|(rank, calls)| Some((rank, calls.pop_first()?))).collect();
            waiting.since = now;
            if waiting.is_empty() {
                self.waiting.remove(name);
            }
            self.answer(&calls);
        }
    }

    fn answer(&mut self, calls: &[(Rank, (CollectiveId, Call))]) {
        let plain: Vec<_> = calls.iter().map(|(rank, (_, call))| (*rank, call)).collect();
        let is_absent = |rank: &Rank| plain.binary_search_by_key(rank, |call| call.0).is_err();
        let absent: Vec<_> = (0..self.joined.len()).filter(is_absent).collect();
        let checked = agreement::check(&plain, &self.names);
        if checked.is_ok() {
            absent.iter().for_each(|&rank| self.missed[rank] += 1);
            self.runs += 1;
        }
        let mut launches = Vec::new();
        if checked.is_ok() && plain.iter().any(|(_, call)| call.is_on_gpu) {
            self.view_lasts_until = self.runs + HOST_RUNS_TO_END_VIEW;
            launches = self.launches(&plain, &absent);
        }
        let mut launches = launches.into_iter();
        for &(rank, (id, ref call)) in calls {
            self.names_by_id.remove(&(rank, id));
            let launch = launches.next().filter(|_| call.is_on_gpu);
            match (&checked, launch) {
                (Ok(()), Some(launch)) => self.tell(rank, Response::Launch(id, launch)),
                (Ok(()), None) => {
                    self.tell(rank, Response::Run { id, number: self.runs, absent: absent.clone() })
                }
                (Err(cause), _) => self.refuse(rank, id, cause.clone()),
            }
        }
    }

    /// One for each of `calls`, which agree.
    fn launches(&self, calls: &[(Rank, &Call)], absent: &[Rank]) -> Vec<Launch> {
        let size = self.names.len();
        let launch = Launch {
            number: self.runs,
            absent: absent.to_vec(),
            is_on_all_gpus: absent.is_empty() && calls.iter().all(|(_, call)| call.is_on_gpu),
            counts: Vec::new(),
            root: agreement::claims(calls).first().map_or(0, |&(_, root)| root as Rank),
            last: self.last_caller,
        };
        let mut launches = vec![launch; calls.len()];
        for &(from, call) in calls {
            let sent = match call.operation {
                Operation::AllGather => vec![call.rows(); calls.len()],
                Operation::AllToAll { .. } => agreement::splits(call, size).unwrap_or_default(),
                _ => break,
            };
            for (launch, rows) in launches.iter_mut().zip(sent) {
                launch.counts.resize(size, 0);
                launch.counts[from] = rows;
            }
        }
        launches
    }

    fn refuse(&mut self, rank: Rank, id: CollectiveId, cause: Error) {
        self.tell(rank, Response::Refuse(id, cause.into()));
    }

    fn tell(&mut self, rank: Rank, response: Response) {
        self.responses.entry(rank).or_default().push(response);
    }

    fn tell_all(&mut self, response: &Response) {
        (0..self.names.len()).for_each(|rank| self.tell(rank, response.clone()));
    }
}

pub(crate) fn cancelled() -> Error {
    Code::Cancelled.because("the collective was cancelled")
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.by_rank.iter().all(BTreeMap::is_empty)
    }

    fn missing(&self, joined: &[Option<CollectiveId>]) -> impl Iterator<Item = Rank> {
        (0..joined.len()).filter(|&rank| self.by_rank[rank].is_empty() && joined[rank].is_none())
    }
}
