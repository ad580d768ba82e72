//! A group's first rank matches the calls of all, and says what runs. This has no socket, thread or
//! clock: reports go in, verdicts come out.

mod stalls;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::Instant;

use tfwire::{Code, Error};

pub(crate) use self::stalls::Patience;
use crate::collective::Call;
use crate::member::Names;
use crate::message::{Batch, Report, Terms, Verdict};
use crate::{CollectiveId, DType, Operation, Rank, Reduction, agreement};

/// Above this, copying a tensor in and out of a fused one costs more than its own messages.
const LARGEST_FUSED: usize = 128 << 10;
const LARGEST_FUSION: usize = 4 << 20;

pub(crate) struct Coordinator {
    names: Names,
    patience: Patience,
    waiting: BTreeMap<String, Waiting>,
    joined: Vec<Option<CollectiveId>>,
    /// By rank, since all last joined.
    missed: Vec<usize>,
    /// Small all-reduces wait here for as long as an earlier fusion runs, and never for a timer.
    fusions: Vec<Fusion>,
    /// The batches that the coordinator's own rank is running, and whether each is a fusion.
    running: BTreeMap<u64, bool>,
    batches_made: u64,
    last_progress: Instant,
    verdicts: Vec<(Rank, Verdict)>,
    has_ended: bool,
}

/// The calls of one name that are not matched yet.
struct Waiting {
    by_rank: Vec<VecDeque<(CollectiveId, Call)>>,
    since: Instant,
    warnings: u32,
}

struct Fusion {
    kind: (DType, Reduction),
    absent: Vec<Rank>,
    /// For each rank that takes part.
    ids: Vec<(Rank, Vec<CollectiveId>)>,
    len: usize,
}

impl Coordinator {
    pub(crate) fn new(names: Names, patience: Patience, now: Instant) -> Self {
        Self {
            waiting: BTreeMap::new(),
            joined: vec![None; names.0.len()],
            missed: vec![0; names.0.len()],
            fusions: Vec::new(),
            running: BTreeMap::new(),
            batches_made: 0,
            last_progress: now,
            verdicts: Vec::new(),
            has_ended: false,
            names,
            patience,
        }
    }

    pub(crate) fn hear(&mut self, rank: Rank, report: Report, now: Instant) {
        self.last_progress = now;
        match report {
            _ if self.has_ended => {}
            Report::Ask(id, call) if call.operation == Operation::Join => self.join(rank, id, now),
            Report::Ask(id, call) => {
                let (name, by_rank) = (call.name.clone(), || vec![VecDeque::new(); self.joined.len()]);
                let fresh = || Waiting { by_rank: by_rank(), since: now, warnings: 0 };
                self.waiting.entry(name.clone()).or_insert_with(fresh).by_rank[rank].push_back((id, call));
                self.try_to_match(&name, now);
            }
            Report::Withdraw(id) => self.withdraw(rank, id),
        }
    }

    /// The coordinator's own rank has finished a batch.
    pub(crate) fn finished(&mut self, batch: u64, now: Instant) {
        self.running.remove(&batch);
        self.last_progress = now;
    }

    /// Fails all that has not been told to run, now and from now on.
    pub(crate) fn end(&mut self, cause: Error) {
        if !mem::replace(&mut self.has_ended, true) {
            self.waiting.clear();
            self.fusions.clear();
            self.verdicts
                .extend((0..self.joined.len()).map(|rank| (rank, Verdict::End(cause.clone().into()))));
        }
    }

    /// Take these after all the reports at hand, so that what came together is fused.
    pub(crate) fn verdicts(&mut self) -> Vec<(Rank, Verdict)> {
        if !self.running.values().any(|&is_fusion| is_fusion) {
            self.run_fusions();
        }
        mem::take(&mut self.verdicts)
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
            for (to, id) in self.joined.iter_mut().filter_map(Option::take).enumerate() {
                self.verdicts.push((to, Verdict::Joined { id, last: rank, missed: missed.clone() }));
            }
        }
    }

    fn withdraw(&mut self, rank: Rank, id: CollectiveId) {
        let mut is_found = self.joined[rank].take_if(|joined| *joined == id).is_some();
        self.waiting.retain(|_, waiting| {
            let calls = &mut waiting.by_rank[rank];
            is_found |= calls.iter().position(|call| call.0 == id).and_then(|at| calls.remove(at)).is_some();
            !waiting.is_empty()
        });
        if is_found {
            self.refuse(rank, id, Code::Cancelled.because("the collective was cancelled"));
        }
    }

    fn try_to_match(&mut self, name: &str, now: Instant) {
        while let Some(waiting) = self.waiting.get_mut(name)
            && waiting.missing(&self.joined).next().is_none()
        {
            let oldest = waiting.by_rank.iter_mut().enumerate();
            let calls: Vec<_> = oldest.filter_map(|(rank, calls)| Some((rank, calls.pop_front()?))).collect();
            (waiting.since, waiting.warnings) = (now, 0);
            if waiting.is_empty() {
                self.waiting.remove(name);
            }
            self.settle(&calls);
        }
    }

    fn settle(&mut self, calls: &[(Rank, (CollectiveId, Call))]) {
        let ids = calls.iter().map(|&(rank, (id, _))| (rank, id));
        let plain: Vec<_> = calls.iter().map(|(rank, (_, call))| (*rank, call)).collect();
        let terms = match agreement::settle(&plain, &self.names) {
            Ok(terms) => terms,
            Err(cause) => return ids.for_each(|(rank, id)| self.refuse(rank, id, cause.clone())),
        };
        let is_absent = |rank: &Rank| plain.binary_search_by_key(rank, |call| call.0).is_err();
        let absent: Vec<_> = (0..self.joined.len()).filter(is_absent).collect();
        absent.iter().for_each(|&rank| self.missed[rank] += 1);

        let call = plain[0].1;
        match call.operation {
            Operation::AllReduce(reduction) if call.len() <= LARGEST_FUSED => {
                self.fuse((call.dtype, reduction), absent, ids, call.len());
            }
            _ => self.run(ids.zip(terms).map(|((rank, id), terms)| (rank, vec![id], terms)), &absent, false),
        }
    }

    fn fuse(
        &mut self,
        kind: (DType, Reduction),
        absent: Vec<Rank>,
        ids: impl Iterator<Item = (Rank, CollectiveId)>,
        len: usize,
    ) {
        let fits =
            |it: &&mut Fusion| it.kind == kind && it.absent == absent && it.len + len <= LARGEST_FUSION;
        match self.fusions.iter_mut().find(fits) {
            Some(fusion) => {
                fusion.ids.iter_mut().zip(ids).for_each(|(fused, (_, id))| fused.1.push(id));
                fusion.len += len;
            }
            None => {
                let ids = ids.map(|(rank, id)| (rank, vec![id])).collect();
                self.fusions.push(Fusion { kind, absent, ids, len });
            }
        }
    }

    fn run_fusions(&mut self) {
        for Fusion { absent, ids, .. } in mem::take(&mut self.fusions) {
            self.run(ids.into_iter().map(|(rank, ids)| (rank, ids, Terms::None)), &absent, true);
        }
    }

    fn run(
        &mut self,
        parts: impl Iterator<Item = (Rank, Vec<CollectiveId>, Terms)>,
        absent: &[Rank],
        is_fusion: bool,
    ) {
        let number = self.batches_made;
        self.batches_made += 1;
        for (rank, ids, terms) in parts {
            self.running.extend((rank == 0).then_some((number, is_fusion)));
            self.verdicts.push((rank, Verdict::Run(Batch { number, ids, absent: absent.to_vec(), terms })));
        }
    }

    fn refuse(&mut self, rank: Rank, id: CollectiveId, cause: Error) {
        self.verdicts.push((rank, Verdict::Refuse(id, cause.into())));
    }
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.by_rank.iter().all(VecDeque::is_empty)
    }

    fn missing(&self, joined: &[Option<CollectiveId>]) -> impl Iterator<Item = Rank> {
        (0..joined.len()).filter(|&rank| self.by_rank[rank].is_empty() && joined[rank].is_none())
    }
}
