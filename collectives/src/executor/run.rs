//! Runs a [`Schedule`]: each sequence as far as it can go, whenever a message or a transfer lets it.
//!
//! A round is one chunk of every sequence. Every rank starts the rounds in order, so the oldest unfinished
//! one is under way everywhere, and none can deadlock.

use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;
use tfwire::api::Segment;
use tfwire::{Buffer, Code, Error, Pool, Result};

use super::Inbox;
use crate::Rank;
use crate::network::{Header, LastStart, Message, Network, Sending, Token};
use crate::reduce::{Fold, Kernel};
use crate::schedule::{Region, Schedule, Space, Step};

/// So many rounds are under way however busy the links are.
const LEAST_ROUNDS: usize = 2;
/// More are started whenever the links have room, up to this many bytes.
const MOST_IN_FLIGHT: usize = 128 << 20;

/// What a run borrows from its rank.
pub(crate) struct Context<'a, N: Network> {
    pub(crate) network: &'a mut N,
    pub(crate) inbox: &'a mut Inbox<N::Message>,
    pub(crate) pool: &'a Pool,
    /// Of the run's collective. It goes with each message, and learns from each.
    pub(crate) last_start: &'a mut LastStart,
    /// Fails if a rank will send nothing more for a collective.
    pub(crate) check_sender: &'a dyn Fn(Rank, Header) -> Result<()>,
}

/// The memory that a schedule works on, and the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub(crate) input: Segment,
    /// It is the input, or does not overlap it.
    pub(crate) output: Segment,
    pub(crate) kernel: Option<Kernel>,
}

/// One execution of a schedule. It must not be dropped while it [has transfers](Self::has_transfers).
pub(crate) struct Run<M> {
    schedule: Arc<Schedule>,
    operands: Operands,
    /// For its messages, which add their places in the schedule to it.
    header: Header,
    token: Token,
    sequences: SmallVec<[Option<ActiveSequence<M>>; 1]>,
    free: Vec<usize>,
    next_round: usize,
    /// Sends, fetches and folds on other threads that have not ended.
    transfers: usize,
    /// Whether a send has had to wait, so that the links can say how much they take.
    is_paced_by_links: bool,
    is_stopped: bool,
}

struct ActiveSequence<M> {
    sequence: usize,
    round: usize,
    step: usize,
    scratch: Buffer,
    received: SmallVec<[Received<M>; 1]>,
    sends: usize,
    wait: Wait<M>,
}

enum Received<M> {
    Message(M),
    Fetched(Buffer),
}

/// What keeps a sequence at its step.
enum Wait<M> {
    Nothing,
    Posted(Rank, Header),
    Arrived(M),
    /// For a fetch, or for a fold on another thread.
    Transfer,
}

impl<M: Message> Run<M> {
    /// # Safety
    /// The input is readable and the output writable, and both are left alone until the run has finished,
    /// or has been stopped and has no transfers.
    pub(crate) unsafe fn new(
        schedule: Arc<Schedule>,
        operands: Operands,
        header: Header,
        token: Token,
    ) -> Self {
        Self {
            schedule,
            operands,
            header,
            token,
            sequences: SmallVec::new(),
            free: Vec::new(),
            next_round: 0,
            transfers: 0,
            is_paced_by_links: false,
            is_stopped: false,
        }
    }

    pub(crate) fn start<N: Network<Message = M>>(&mut self, cx: &mut Context<'_, N>) -> Result<()> {
        self.schedule.peers.iter().for_each(|&peer| cx.network.connect(peer));
        self.start_rounds(cx)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.next_round == self.schedule.rounds && self.active_sequences() == 0
    }

    pub(crate) fn has_transfers(&self) -> bool {
        self.transfers > 0
    }

    pub(crate) fn peers(&self) -> &[Rank] {
        &self.schedule.peers
    }

    /// The ranks whose messages have not come.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.sequences.iter().flatten().filter_map(|sequence| match sequence.wait {
            Wait::Posted(from, _) => Some(from),
            _ => None,
        })
    }

    /// Takes no further step.
    pub(crate) fn stop(&mut self, inbox: &mut Inbox<M>) {
        self.is_stopped = true;
        for sequence in self.sequences.iter_mut().flatten() {
            if let Wait::Posted(from, header) = std::mem::replace(&mut sequence.wait, Wait::Nothing) {
                inbox.withdraw(from, header);
            }
        }
    }

    pub(crate) fn handle<N: Network<Message = M>>(
        &mut self,
        index: usize,
        event: Event<M>,
        cx: &mut Context<'_, N>,
    ) -> Result<()> {
        let sequence = self.sequences[index].as_mut().expect("a sequence outlives its transfers");
        match event {
            Event::Arrived(message) => sequence.wait = Wait::Arrived(message),
            Event::Sent => {
                self.transfers -= 1;
                sequence.sends -= 1;
            }
            Event::Fetched(result) => {
                self.transfers -= 1;
                result?;
                sequence.wait = Wait::Nothing;
                sequence.step += 1;
            }
        }
        if self.is_stopped {
            return Ok(());
        }
        self.advance(index, cx)?;
        self.start_rounds(cx)
    }

    fn active_sequences(&self) -> usize {
        self.sequences.len() - self.free.len()
    }

    fn start_rounds<N: Network<Message = M>>(&mut self, cx: &mut Context<'_, N>) -> Result<()> {
        while self.next_round < self.schedule.rounds && self.has_room(cx.network) {
            let round = self.next_round;
            self.next_round += 1;
            for sequence in 0..self.schedule.sequences.len() {
                if round < self.schedule.sequences[sequence].rounds(self.schedule.chunk) {
                    let index = self.activate(sequence, round);
                    self.advance(index, cx)?;
                }
            }
        }
        Ok(())
    }

    fn has_room(&self, network: &impl Network) -> bool {
        let Schedule { sequences, chunk, peers, .. } = &*self.schedule;
        let active = self.active_sequences();
        if active <= (LEAST_ROUNDS - 1) * sequences.len() {
            return true;
        }
        self.is_paced_by_links
            && active * chunk < MOST_IN_FLIGHT
            && self.transfers * chunk <= peers.iter().map(|&peer| network.window(peer)).sum()
    }

    fn activate(&mut self, sequence: usize, round: usize) -> usize {
        let (scratch, received) = Default::default();
        let active = Some(ActiveSequence {
            sequence,
            round,
            step: 0,
            scratch,
            received,
            sends: 0,
            wait: Wait::Nothing,
        });
        if let Some(index) = self.free.pop() {
            self.sequences[index] = active;
            return index;
        }
        self.sequences.push(active);
        self.sequences.len() - 1
    }

    fn advance<N: Network<Message = M>>(&mut self, index: usize, cx: &mut Context<'_, N>) -> Result<()> {
        let Self { schedule, operands, header, .. } = self;
        let active = self.sequences[index].as_mut().expect("it is active");
        let (sequence, token) =
            (&schedule.sequences[active.sequence], Token { sequence: index, ..self.token });
        let chunk = sequence.pipelined.map(|len| {
            let offset = active.round * schedule.chunk;
            (offset, schedule.chunk.min(len - offset))
        });
        let scratch_len = chunk.map_or(sequence.scratch, |(_, len)| len.min(sequence.scratch));
        let memory = Memory { operands, chunk, scratch_len, pool: cx.pool };
        let is_in_place = operands.input.data == operands.output.data;

        while let Some(&step) = sequence.steps.get(active.step) {
            // In place, the output is what an earlier send may still be reading.
            if is_in_place && active.sends > 0 && step.target().is_some_and(|it| it.space == Space::Output) {
                return Ok(());
            }
            let header = |id: u32| Header {
                message_id: header.message_id | u64::from(id) << 36 | active.round as u64,
                ..*header
            };
            match step {
                Step::Send { to, id, data } => {
                    let (header, data) = (header(id), memory.resolve(active, data)?);
                    // SAFETY: the sequence keeps its own memory until its sends have ended, and so does the
                    // run's caller. No schedule writes what it has sent, except in place, which waits above.
                    let sending = unsafe { cx.network.send(to, header, *cx.last_start, data, token) };
                    if sending != Sending::Done {
                        active.sends += 1;
                        self.transfers += 1;
                    }
                    self.is_paced_by_links |= sending == Sending::Pending;
                }
                Step::Receive { from, id, into } => {
                    let header = header(id);
                    let Some(message) = active.take_message(from, header, token, cx)? else { return Ok(()) };
                    if let Some((message, into)) = memory.accept(active, message, into)? {
                        // SAFETY: the memory is this sequence's alone, and the sequence waits until it is
                        // filled.
                        unsafe { cx.network.fetch(message, into, token)? };
                        active.wait = Wait::Transfer;
                        self.transfers += 1;
                        return Ok(());
                    }
                }
                // The end of a send may resume a sequence whose fold is still running.
                Step::Fold { .. } if matches!(active.wait, Wait::Transfer) => return Ok(()),
                Step::Fold { total, next, to } => {
                    let fold = memory.fold(active, [total, next, to])?;
                    // SAFETY: as in `compute`. The sequence keeps its memory, and waits, until the fold has
                    // ended.
                    unsafe {
                        if cx.network.offload(fold, &schedule.peers, token) {
                            active.wait = Wait::Transfer;
                            self.transfers += 1;
                            return Ok(());
                        }
                        fold.run();
                    }
                }
                _ => memory.compute(active, step)?,
            }
            active.step += 1;
        }
        if active.sends == 0 {
            self.sequences[index] = None;
            if index + 1 == self.sequences.len() {
                self.sequences.pop();
            } else {
                self.free.push(index);
            }
        }
        Ok(())
    }
}

/// What a sequence has waited for.
pub(crate) enum Event<M> {
    Arrived(M),
    Sent,
    Fetched(Result<()>),
}

impl<M> ActiveSequence<M> {
    fn take_message<N: Network<Message = M>>(
        &mut self,
        from: Rank,
        header: Header,
        token: Token,
        cx: &mut Context<'_, N>,
    ) -> Result<Option<M>> {
        match std::mem::replace(&mut self.wait, Wait::Nothing) {
            Wait::Arrived(message) => return Ok(Some(message)),
            Wait::Nothing => {
                if let Some((last_start, message)) = cx.inbox.take_or_post(from, header, token) {
                    cx.last_start.merge(last_start);
                    return Ok(Some(message));
                }
                self.wait = Wait::Posted(from, header);
                (cx.check_sender)(from, header)?;
            }
            unchanged => self.wait = unchanged,
        }
        Ok(None)
    }
}

/// Turns one sequence's regions into addresses, and works on them.
struct Memory<'a> {
    operands: &'a Operands,
    /// The offset and the length of a pipelined sequence's chunk.
    chunk: Option<(usize, usize)>,
    scratch_len: usize,
    pool: &'a Pool,
}

impl Memory<'_> {
    fn resolve<M: Message>(&self, sequence: &mut ActiveSequence<M>, region: Region) -> Result<Segment> {
        let (shift, len) = self.chunk.unwrap_or((0, region.len));
        Ok(match region.space {
            Space::Input => self.operands.input.slice(region.offset + shift, len),
            Space::Output => self.operands.output.slice(region.offset + shift, len),
            Space::Scratch => {
                if sequence.scratch.len() < self.scratch_len {
                    sequence.scratch = self.pool.take(self.scratch_len)?;
                }
                sequence.scratch.segment().slice(region.offset, len)
            }
            Space::Received(index) => match &sequence.received[index] {
                Received::Message(message) => Segment::from(message.bytes().unwrap_or_default()),
                Received::Fetched(buffer) => buffer.segment(),
            }
            .slice(region.offset, len),
        })
    }

    /// Puts a message where its step wants it, or else returns it with the memory to fetch it into.
    fn accept<M: Message>(
        &self,
        sequence: &mut ActiveSequence<M>,
        message: M,
        into: Region,
    ) -> Result<Option<(M, Segment)>> {
        let len = self.chunk.map_or(into.len, |(_, len)| len);
        if message.len() != len {
            return Err(wrong_length(message.len(), len));
        }
        match (into.space, message.bytes()) {
            (Space::Received(_), Some(_)) => sequence.received.push(Received::Message(message)),
            (Space::Received(_), None) => {
                sequence.received.push(Received::Fetched(self.pool.take(len)?));
                return Ok(Some((message, self.resolve(sequence, into)?)));
            }
            // SAFETY: the output is this run's to write, and a message does not overlap it.
            (_, Some(bytes)) => unsafe { copy(bytes.into(), self.resolve(sequence, into)?) },
            (_, None) => return Ok(Some((message, self.resolve(sequence, into)?))),
        }
        Ok(None)
    }

    fn fold<M: Message>(&self, sequence: &mut ActiveSequence<M>, regions: [Region; 3]) -> Result<Fold> {
        let kernel = self.operands.kernel.ok_or_else(|| Code::Internal.because("a fold has no reduction"))?;
        let [total, next, to] = regions.map(|region| self.resolve(sequence, region));
        Ok(Fold { kernel, total: total?, next: next?, to: to? })
    }

    fn compute<M: Message>(&self, sequence: &mut ActiveSequence<M>, step: Step) -> Result<()> {
        let mut resolve = |region| self.resolve(sequence, region);
        // SAFETY: a step writes only the output or the sequence's scratch, where no transfer or other
        // sequence is at work. Two of its regions are the same, or do not overlap.
        unsafe {
            match (step, self.operands.kernel) {
                (Step::Copy { from, to }, _) => copy(resolve(from)?, resolve(to)?),
                (Step::Finish(total), Some(kernel)) => kernel.finish(resolve(total)?),
                _ => return Err(Code::Internal.because(format!("cannot compute {step:?}"))),
            }
        }
        Ok(())
    }
}

/// # Safety
/// `from` is readable and `to` writable. They are the same, or do not overlap.
unsafe fn copy(from: Segment, to: Segment) {
    assert_eq!(from.len, to.len);
    if from.len > 0 && from.data != to.data {
        // SAFETY: by the caller.
        unsafe { ptr::copy_nonoverlapping(from.data, to.data, from.len) };
    }
}

fn wrong_length(found: usize, expected: usize) -> Error {
    Code::Internal.because(format!("a rank has sent {found} bytes where {expected} were due"))
}
