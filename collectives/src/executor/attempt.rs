//! One try at a collective: its schedules, the memory that they work on, and its outcome.
//!
//! An all-gather, an all-to-all and a broadcast first exchange a word for each rank, its count or its root.
//! Data that can go without knowing those goes at the same time.

use std::sync::Arc;

use bytemuck::cast_slice;
use smallvec::SmallVec;
use tfwire::api::Segment;
use tfwire::{Buffer, Bytes, Code, Error, Pool, Result};

use super::Inbox;
use super::run::{Context, Event, Operands, Run};
use crate::collective::Signature;
use crate::collective::agreement;
use crate::member::Names;
use crate::network::{Header, Message, Network, Token};
use crate::reduce::Kernel;
use crate::schedule::{Planner, Schedule};
use crate::{Collective, CollectiveId, Operation, Outcome, Rank};

/// In a message's `message_id`, set for the exchange of words.
const WORDS: u64 = 1 << 63;
/// The word of a rank that does not know the root.
const NO_ROOT: i64 = i64::MIN;

/// The collective that an attempt works on.
#[derive(Clone, Copy)]
pub(crate) struct CollectiveRef<'a> {
    pub(crate) id: CollectiveId,
    pub(crate) collective: &'a Collective,
    pub(crate) names: &'a Names,
}

/// It must not be dropped while it [has transfers](Self::has_transfers), nor outlive its collective.
pub(crate) struct Attempt<M> {
    pub(crate) header: Header,
    runs: SmallVec<[Run<M>; 1]>,
    words: Option<Box<WordExchange>>,
    /// The topology without the ranks that have joined, if any have.
    narrowed: Option<Box<Planner>>,
    /// A copy of an input that overlaps the output.
    copy: Option<Bytes>,
    outcome: Outcome,
    /// Why it fails although the group goes on.
    refusal: Option<Error>,
}

/// The memory of the first run.
struct WordExchange {
    sent: Vec<u64>,
    received: Vec<u64>,
    are_used: bool,
}

impl<M: Message> Attempt<M> {
    pub(crate) fn new(header: Header, narrowed: Option<Box<Planner>>) -> Self {
        let (runs, words, copy, outcome, refusal) = Default::default();
        Self { header, runs, words, narrowed, copy, outcome, refusal }
    }

    pub(crate) fn start<N: Network<Message = M>>(
        &mut self,
        target: CollectiveRef<'_>,
        planner: &mut Planner,
        cx: &mut Context<'_, N>,
    ) -> Result<()> {
        if target.collective.needs_a_copy() {
            let mut copy = cx.pool.take(target.collective.data.len())?;
            copy.copy_from_slice(&target.collective.data);
            self.copy = Some(Bytes::from_owner(copy));
        }
        self.with_planner(planner, |this, planner| this.plan(target, planner, cx.pool))?;
        self.runs.iter_mut().try_for_each(|run| run.start(cx))?;
        self.use_words(target, planner, cx)
    }

    pub(crate) fn handle<N: Network<Message = M>>(
        &mut self,
        (token, event): (Token, Event<M>),
        target: CollectiveRef<'_>,
        planner: &mut Planner,
        cx: &mut Context<'_, N>,
    ) -> Result<()> {
        self.runs[token.run].handle(token.sequence, event, cx)?;
        self.use_words(target, planner, cx)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.runs.iter().all(Run::is_finished)
    }

    pub(crate) fn has_transfers(&self) -> bool {
        self.runs.iter().any(Run::has_transfers)
    }

    /// Takes no further step. Its transfers still end.
    pub(crate) fn stop(&mut self, inbox: &mut Inbox<M>) {
        self.runs.iter_mut().for_each(|run| run.stop(inbox));
        if let Some(words) = &mut self.words {
            words.are_used = true;
        }
    }

    /// The ranks that it waits for: those whose messages have not come, or else those that may hold a
    /// transfer.
    pub(crate) fn awaited(&self) -> Vec<Rank> {
        let mut ranks: Vec<_> = self.runs.iter().flat_map(Run::awaited).collect();
        if ranks.is_empty() {
            ranks.extend(self.runs.iter().filter(|run| run.has_transfers()).flat_map(Run::peers));
        }
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    pub(crate) fn take_result(&mut self) -> Result<Outcome> {
        self.refusal.take().map_or_else(|| Ok(std::mem::take(&mut self.outcome)), Err)
    }

    fn with_planner<T>(
        &mut self,
        whole: &mut Planner,
        action: impl FnOnce(&mut Self, &mut Planner) -> T,
    ) -> T {
        let mut narrowed = self.narrowed.take();
        let result = action(self, narrowed.as_deref_mut().unwrap_or(whole));
        self.narrowed = narrowed;
        result
    }

    /// Adds the runs that can start at once.
    fn plan(&mut self, target: CollectiveRef<'_>, planner: &mut Planner, pool: &Pool) -> Result<()> {
        let (signature, size) = (&target.collective.signature, planner.topology.ranks.len());
        match signature.operation {
            Operation::AllReduce(_) => {
                let output = self.place_output(target, signature.shape.clone(), pool)?;
                self.add_run(target, planner.all_reduce(signature.len(), signature.dtype.size()), output);
            }
            Operation::ReduceScatter(_) => {
                let shape = signature.shape_with(planner.share(signature.rows(), planner.index()));
                let output = self.place_output(target, shape, pool)?;
                self.add_run(target, planner.reduce_scatter(signature.rows(), signature.row_len()), output);
            }
            Operation::Barrier | Operation::Join => {
                self.outcome.shape = vec![0];
                self.add_run(target, planner.all_reduce(0, 1), Buffer::default().segment());
            }
            Operation::Broadcast { root } => {
                let word = root.map_or(NO_ROOT, |root| root.max(NO_ROOT + 1));
                self.exchange_words(target, planner.gather_words(), vec![word as u64], size);
            }
            Operation::AllGather => {
                self.exchange_words(target, planner.gather_words(), vec![signature.rows() as u64], size);
                if planner.gathers_directly() {
                    self.add_run(
                        target,
                        planner.send_blocks(&vec![(0, signature.len()); size]),
                        Buffer::default().segment(),
                    );
                }
            }
            Operation::AllToAll { .. } => {
                let splits = splits(signature, size)?;
                let words = splits.iter().map(|&rows| rows as u64).collect();
                self.exchange_words(target, planner.transpose_words(), words, size);
                self.add_run(
                    target,
                    planner.send_blocks(&blocks(&splits, signature.row_len())),
                    Buffer::default().segment(),
                );
            }
        }
        Ok(())
    }

    /// Starts the last run, if the words have just arrived.
    fn use_words<N: Network<Message = M>>(
        &mut self,
        target: CollectiveRef<'_>,
        planner: &mut Planner,
        cx: &mut Context<'_, N>,
    ) -> Result<()> {
        let Some(words) = self.words.as_mut().filter(|words| !words.are_used && self.runs[0].is_finished())
        else {
            return Ok(());
        };
        words.are_used = true;
        let (words, planned) = (std::mem::take(&mut words.received), self.runs.len());
        self.with_planner(planner, |this, planner| this.plan_by_words(target, &words, planner, cx.pool))?;
        self.runs[planned..].iter_mut().try_for_each(|run| run.start(cx))
    }

    fn plan_by_words(
        &mut self,
        target: CollectiveRef<'_>,
        words: &[u64],
        planner: &mut Planner,
        pool: &Pool,
    ) -> Result<()> {
        let (signature, ranks) = (&target.collective.signature, &planner.topology.ranks);
        if let Operation::Broadcast { .. } = signature.operation {
            let claims = ranks.iter().zip(words).map(|(&rank, &word)| (rank, word as i64));
            match agreement::root(
                signature,
                &claims.filter(|it| it.1 != NO_ROOT).collect::<Vec<_>>(),
                target.names,
            ) {
                Ok(root) => {
                    let output = self.place_output(target, signature.shape.clone(), pool)?;
                    self.add_run(target, planner.broadcast(root, signature.len()), output);
                }
                Err(cause) => self.refusal = Some(cause),
            }
            return Ok(());
        }

        let too_large = || Code::ResourceExhausted.because("its result is too large");
        let rows = words.iter().try_fold(0usize, |total, &rows| total.checked_add(rows as usize));
        let rows =
            rows.filter(|rows| rows.checked_mul(signature.row_len()).is_some()).ok_or_else(too_large)?;
        let lens: Vec<_> = words.iter().map(|&rows| rows as usize * signature.row_len()).collect();
        self.outcome.counts = vec![0; target.names.len()];
        for (&rank, &rows) in ranks.iter().zip(words) {
            self.outcome.counts[rank] = rows as usize;
        }
        let schedule = match signature.operation {
            Operation::AllGather if planner.gathers_directly() => planner.receive_blocks(&lens, 0),
            Operation::AllGather => planner.all_gather(&lens),
            _ => planner.receive_blocks(
                &lens,
                blocks(&splits(signature, ranks.len())?, signature.row_len())[planner.index()].0,
            ),
        };
        let output = self.place_output(target, signature.shape_with(rows), pool)?;
        self.add_run(target, schedule, output);
        Ok(())
    }

    /// The caller's memory, if there is some and it fits. Otherwise the others are still served, from the
    /// pool.
    fn place_output(&mut self, target: CollectiveRef<'_>, shape: Vec<usize>, pool: &Pool) -> Result<Segment> {
        let Collective { signature, output, .. } = target.collective;
        let len = shape.iter().product::<usize>() * signature.dtype.size();
        self.outcome.shape = shape;
        match *output {
            Some(output) if output.len == len => return Ok(output),
            Some(output) => {
                let (name, shape) = (&signature.name, &self.outcome.shape);
                self.refusal = Some(Code::InvalidArgument.because(format!(
                    "{name:?}, {signature}: its result, {}{shape:?}, has {len} bytes, and the output \
                     given has {}",
                    signature.dtype, output.len
                )));
            }
            None => {}
        }
        self.outcome.data = pool.take(len)?;
        Ok(self.outcome.data.segment())
    }

    fn exchange_words(
        &mut self,
        target: CollectiveRef<'_>,
        schedule: Arc<Schedule>,
        sent: Vec<u64>,
        size: usize,
    ) {
        let words =
            self.words.insert(Box::new(WordExchange { sent, received: vec![0; size], are_used: false }));
        let input = cast_slice::<_, u8>(&words.sent).into();
        let output = bytemuck::cast_slice_mut::<_, u8>(&mut words.received).into();
        self.push_run(target, schedule, Operands { input, output, kernel: None }, WORDS);
    }

    fn add_run(&mut self, target: CollectiveRef<'_>, schedule: Arc<Schedule>, output: Segment) {
        let Collective { signature, data, .. } = target.collective;
        let kernel = match signature.operation {
            Operation::AllReduce(reduction) | Operation::ReduceScatter(reduction) => {
                Some(Kernel { dtype: signature.dtype, reduction, group_size: target.names.len() })
            }
            _ => None,
        };
        let input = match target.collective.output {
            // By the address that may write, so that no reference to the input exists meanwhile.
            Some(output) if target.collective.is_in_place() => output,
            _ => self.copy.as_ref().unwrap_or(data)[..].into(),
        };
        self.push_run(target, schedule, Operands { input, output, kernel }, 0);
    }

    fn push_run(
        &mut self,
        target: CollectiveRef<'_>,
        schedule: Arc<Schedule>,
        operands: Operands,
        message_id: u64,
    ) {
        let token = Token { id: target.id, run: self.runs.len(), sequence: 0 };
        // SAFETY: the operands belong to this attempt or to its collective, and neither moves them. Both
        // are kept until the run has no transfers.
        self.runs.push(unsafe { Run::new(schedule, operands, Header { message_id, ..self.header }, token) });
    }
}

fn splits(signature: &Signature, size: usize) -> Result<Vec<usize>> {
    agreement::splits(signature, size).map_err(|why| Code::Internal.because(why))
}

/// The offset and the length of each rank's rows.
fn blocks(splits: &[usize], row_len: usize) -> Vec<(usize, usize)> {
    let mut end = 0;
    let block = |rows: &usize| {
        end += rows * row_len;
        (end - rows * row_len, rows * row_len)
    };
    splits.iter().map(block).collect()
}
