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
use crate::collective::Signature;
use crate::collective::agreement;
use crate::member::Names;
use crate::network::control::{Launch, Occurrence, Request, Response};
use crate::protocol::is_direct;
use crate::{CollectiveId, Operation, Rank};

/// Every call on a GPU needs a coordinated view. So one lasts until this many in a row have been on the host.
const HOST_RUNS_TO_END_VIEW: u64 = 64;

pub(crate) struct Coordinator {
    names: Names,
    timeouts: Timeouts,
    view: u64,
    /// The ranks that have said `Drained` in this view.
    drained: usize,
    probed: FxHashSet<(Occurrence, u64)>,
    invalidated: FxHashSet<Occurrence>,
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
    by_rank: Vec<BTreeMap<CollectiveId, Signature>>,
    since: Instant,
}

impl Coordinator {
    pub(crate) fn new(names: Names, timeouts: Timeouts, now: Instant) -> Self {
        Self {
            view: 0,
            drained: 0,
            probed: FxHashSet::default(),
            invalidated: FxHashSet::default(),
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
                Request::Probe(occurrence, collective) if self.probed.insert((occurrence, collective)) => {
                    self.respond_to_all(&Response::Probe(occurrence, collective));
                }
                Request::Invalidate(occurrence) if self.invalidated.insert(occurrence) => {
                    self.respond_to_all(&Response::Invalidate(occurrence))
                }
                Request::Probe(..) | Request::Invalidate(_) => {}
                Request::Drained => self.drained += 1,
                Request::Match(id, signature) if signature.operation == Operation::Join => {
                    self.join(rank, id, now)
                }
                Request::Match(id, signature) => self.add_signature(rank, id, signature, now),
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
        (self.probed, self.invalidated) = Default::default();
        self.respond_to_all(&Response::View);
    }

    fn add_signature(&mut self, rank: Rank, id: CollectiveId, signature: Signature, now: Instant) {
        let name = signature.name.clone();
        let fresh = || Waiting { by_rank: vec![BTreeMap::new(); self.joined.len()], since: now };
        self.waiting.entry(name.clone()).or_insert_with(fresh).by_rank[rank].insert(id, signature);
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
                self.respond(to, Response::Joined { id, last: rank, missed: missed.clone() });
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
            let signatures: Vec<_> =
                oldest.filter_map(|(rank, signatures)| Some((rank, signatures.pop_first()?))).collect();
            waiting.since = now;
            if waiting.is_empty() {
                self.waiting.remove(name);
            }
            self.answer(&signatures);
        }
    }

    fn answer(&mut self, signatures: &[(Rank, (CollectiveId, Signature))]) {
        let plain: Vec<_> = signatures.iter().map(|(rank, (_, signature))| (*rank, signature)).collect();
        let is_absent = |rank: &Rank| plain.binary_search_by_key(rank, |signature| signature.0).is_err();
        let absent: Vec<_> = (0..self.joined.len()).filter(is_absent).collect();
        let checked = agreement::check(&plain, &self.names);
        if checked.is_ok() {
            absent.iter().for_each(|&rank| self.missed[rank] += 1);
            self.runs += 1;
        }
        let mut launches = Vec::new();
        if checked.is_ok() && plain.iter().any(|(_, signature)| signature.is_on_gpu) {
            self.view_lasts_until = self.runs + HOST_RUNS_TO_END_VIEW;
            launches = self.launches(&plain, &absent);
        }
        let mut launches = launches.into_iter();
        for &(rank, (id, ref signature)) in signatures {
            self.names_by_id.remove(&(rank, id));
            let launch = launches.next().filter(|_| signature.is_on_gpu);
            match (&checked, launch) {
                (Ok(()), Some(launch)) => self.respond(rank, Response::Launch(id, launch)),
                (Ok(()), None) => {
                    self.respond(rank, Response::Run { id, number: self.runs, absent: absent.clone() })
                }
                (Err(cause), _) => self.refuse(rank, id, cause.clone()),
            }
        }
    }

    /// One for each of `signatures`, which agree.
    fn launches(&self, signatures: &[(Rank, &Signature)], absent: &[Rank]) -> Vec<Launch> {
        let size = self.names.len();
        let launch = Launch {
            number: self.runs,
            absent: absent.to_vec(),
            is_on_all_gpus: absent.is_empty() && signatures.iter().all(|(_, signature)| signature.is_on_gpu),
            counts: Vec::new(),
            root: agreement::claims(signatures).first().map_or(0, |&(_, root)| root as Rank),
            last: self.last_caller,
        };
        let mut launches = vec![launch; signatures.len()];
        for &(from, signature) in signatures {
            let sent = match signature.operation {
                Operation::AllGather => vec![signature.rows(); signatures.len()],
                Operation::AllToAll { .. } => agreement::splits(signature, size).unwrap_or_default(),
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
        self.respond(rank, Response::Refuse(id, cause));
    }

    fn respond(&mut self, rank: Rank, response: Response) {
        self.responses.entry(rank).or_default().push(response);
    }

    fn respond_to_all(&mut self, response: &Response) {
        (0..self.names.len()).for_each(|rank| self.respond(rank, response.clone()));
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
