//! The asking half of a connection: each fetch from its request to its one completion.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tfwire_api::{Link, MemoryKind, Op, OpId, Segment, Segments};

use super::frame::{Frame, RequestId};
use super::outbox::Outbox;
use super::{Done, Event, Fetch, Fetched, checksum, op};
use crate::{Buffer, Code, Counters, Error, Pool, Result, Settings};

pub(super) struct Fetches {
    pending: FxHashMap<RequestId, Pending>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    /// Described tensors with bytes not yet asked for. They take the credit in turn, so that a huge
    /// one does not starve the others.
    turns: VecDeque<RequestId>,
    /// In the order in which the peer will answer.
    pulls: VecDeque<Part>,
    reads: FxHashMap<OpId, Part>,
    reads_posted: u64,
    has_reported_refusal: bool,
    /// Bytes that may still be put in flight.
    credit: usize,
    chunk: usize,
    max_tensor: usize,
    verifies: bool,
    pool: Pool,
    /// For errors: the peer and, once there is one, the transport.
    pub(super) source: String,
    pub(super) counters: Counters,
    pub(super) events: Vec<Event>,
}

/// A chunk of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Part {
    id: RequestId,
    offset: usize,
    pub(super) len: usize,
}

struct Pending {
    fetch: Fetch,
    /// Gone if the fetch has failed already, and only its buffer is left, in quarantine.
    done: Option<Done>,
    /// Why it will not succeed. It stays pending while `in_link` is not zero.
    failure: Option<Error>,
    /// Link operations that may write to its memory.
    in_link: usize,
    checksum: Option<u64>,
    tensor: Option<Arriving>,
}

struct Arriving {
    fetched: Fetched,
    memory: Segment,
    /// Empty if the bytes are to be pulled.
    remote_key: Bytes,
    asked: usize,
    landed: usize,
    /// The part of `landed` that was read, which counts only once the sender has confirmed it.
    read: usize,
}

impl Fetches {
    pub(super) fn new(source: String, settings: &Settings, pool: Pool) -> Self {
        Self {
            pending: FxHashMap::default(),
            deadlines: BTreeSet::new(),
            turns: VecDeque::new(),
            pulls: VecDeque::new(),
            reads: FxHashMap::default(),
            reads_posted: 0,
            has_reported_refusal: false,
            credit: settings.window,
            chunk: settings.chunk.min(settings.window),
            max_tensor: settings.max_tensor,
            verifies: settings.checksum,
            pool,
            source,
            counters: Counters::default(),
            events: Vec::new(),
        }
    }

    pub(super) fn start(&mut self, id: RequestId, fetch: Fetch, done: Done, outbox: &mut Outbox) {
        outbox.push(id, Frame::Request { key: fetch.key.clone() });
        self.deadlines.extend(fetch.deadline.map(|deadline| (deadline, id)));
        self.pending.insert(
            id,
            Pending { fetch, done: Some(done), failure: None, in_link: 0, checksum: None, tensor: None },
        );
    }

    /// Fails a fetch, if it has not ended. The first cause sticks.
    pub(super) fn abort(&mut self, id: RequestId, cause: Error, outbox: &mut Outbox) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let failure = pending.failure.get_or_insert_with(|| pending.fetch.blame(&self.source, cause)).clone();
        if pending.in_link == 0 {
            // Not before: letting go under a read would break an RDMA connection.
            outbox.push(id, Frame::Cancel);
            self.fail(id, failure);
        } else if pending.fetch.borrowed.is_none()
            && let Some(done) = pending.done.take()
        {
            self.events.push(Event::Fetched { done, result: Err(failure) });
        }
    }

    /// Fails every fetch. Unless the link is `quiet`, memory that it holds stays pending.
    pub(super) fn abort_all(&mut self, cause: &Error, quiet: bool, outbox: &mut Outbox) {
        if quiet {
            self.pending.values_mut().for_each(|pending| pending.in_link = 0);
        }
        let mut ids: Vec<_> = self.pending.keys().copied().collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| self.abort(id, cause.clone(), outbox));
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub(super) fn expire(&mut self, now: Instant, outbox: &mut Outbox) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, id)) = self.deadlines.pop_first()
        {
            self.abort(id, Code::DeadlineExceeded.because("the timeout passed"), outbox);
        }
    }

    pub(super) fn expect_checksum(&mut self, id: RequestId, sum: u64) -> Result<()> {
        if let Some(pending) = unanswered(&mut self.pending, id)? {
            pending.checksum = Some(sum);
        }
        Ok(())
    }

    pub(super) fn inline(
        &mut self,
        id: RequestId,
        meta: &[u8],
        data: &[u8],
        outbox: &mut Outbox,
    ) -> Result<()> {
        if let Some(tensor) = self.accept(id, meta, data.len(), outbox)? {
            // SAFETY: the memory is this fetch's, and exactly as long as the data.
            tensor.landed = unsafe { Segments::new(&[tensor.memory]).fill_from(data) };
            self.succeed(id);
        }
        Ok(())
    }

    pub(super) fn describe(
        &mut self,
        id: RequestId,
        meta: &[u8],
        len: u64,
        remote_key: &[u8],
        outbox: &mut Outbox,
    ) -> Result<()> {
        if len == 0 {
            return Err(Error::violation("it described an empty tensor"));
        }
        if let Some(tensor) = self.accept(id, meta, len.try_into().unwrap_or(usize::MAX), outbox)? {
            tensor.remote_key = Bytes::copy_from_slice(remote_key);
            self.turns.push_back(id);
        }
        Ok(())
    }

    /// The peer's application has failed the request.
    pub(super) fn refused(&mut self, id: RequestId, cause: Error) -> Result<()> {
        if let Some(pending) = unanswered(&mut self.pending, id)? {
            let failure = pending.fetch.blame(&self.source, cause);
            self.fail(id, failure);
        }
        Ok(())
    }

    /// Spends the credit on reads and pulls, and says whether any was spent.
    pub(super) fn ask(&mut self, link: &mut dyn Link, outbox: &mut Outbox) -> Result<bool> {
        let before = self.credit;
        while let Some(&id) = self.turns.front() {
            let Some(Pending { tensor: Some(tensor), failure: None, in_link, .. }) =
                self.pending.get_mut(&id)
            else {
                self.turns.pop_front();
                continue;
            };
            let capabilities = link.capabilities();
            let len = (tensor.memory.len - tensor.asked).min(self.chunk).min(capabilities.max_len);
            let Some(credit) = self.credit.checked_sub(len) else { break };
            let part = Part { id, offset: tensor.asked, len };
            (self.credit, tensor.asked) = (credit, tensor.asked + len);
            self.turns.pop_front();
            self.turns.extend((tensor.asked < tensor.memory.len).then_some(id));

            if tensor.remote_key.is_empty() || !capabilities.read.contains(MemoryKind::Host) {
                self.pull(part, outbox);
                continue;
            }
            (self.reads_posted, *in_link) = (self.reads_posted + 1, *in_link + 1);
            let (op, into) = (op::id(op::READ, self.reads_posted), tensor.memory.slice(part.offset, len));
            self.reads.insert(op, part);
            // SAFETY: `in_link` keeps the memory until the read completes, or the link is quiet.
            unsafe { link.post(op, Op::Read { into, key: &tensor.remote_key, offset: part.offset as u64 })? };
        }
        Ok(self.credit != before)
    }

    /// The chunk that the peer has announced, and where it lands: nowhere, if it is no longer wanted.
    /// Memory that is returned stays valid until [`landed`](Self::landed), or the link is quiet.
    pub(super) fn announced(&mut self, id: RequestId) -> Result<(Part, Option<Segment>)> {
        let part = self.pulls.pop_front().filter(|part| part.id == id);
        let part = part.ok_or_else(|| Error::violation("it sent a chunk that was not pulled"))?;
        let Some(Pending { tensor: Some(tensor), failure: None, in_link, .. }) = self.pending.get_mut(&id)
        else {
            self.credit += part.len;
            return Ok((part, None));
        };
        *in_link += 1;
        Ok((part, Some(tensor.memory.slice(part.offset, part.len))))
    }

    pub(super) fn landed(&mut self, part: Part, by_read: bool, outbox: &mut Outbox) {
        self.credit += part.len;
        let Some(tensor) = self.leave_link(part.id, outbox) else { return };
        tensor.landed += part.len;
        tensor.read += if by_read { part.len } else { 0 };
        match (tensor.landed == tensor.memory.len, tensor.read) {
            (false, _) => {}
            (true, 0) => self.succeed(part.id),
            (true, _) => outbox.push(part.id, Frame::Confirm),
        }
    }

    pub(super) fn read_ended(
        &mut self,
        op: OpId,
        result: tfwire_api::Result<usize>,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let part =
            self.reads.remove(&op).filter(|part| result.as_ref().ok().is_none_or(|&len| len == part.len));
        let part = part.ok_or_else(|| Code::Internal.because("the transport completed a read wrongly"))?;
        let Err(cause) = result else {
            self.landed(part, true, outbox);
            return Ok(());
        };
        if !mem::replace(&mut self.has_reported_refusal, true) {
            self.counters.fell_back();
            tracing::info!("asking {} to send what cannot be read: {cause}", self.source);
        }
        match self.leave_link(part.id, outbox) {
            Some(tensor) => {
                tensor.remote_key.clear();
                self.pull(part, outbox);
            }
            None => self.credit += part.len,
        }
        Ok(())
    }

    pub(super) fn confirmed(&mut self, id: RequestId) -> Result<()> {
        match self.pending.get(&id).map(|pending| &pending.tensor) {
            None => {}
            Some(Some(tensor)) if tensor.landed == tensor.memory.len => self.succeed(id),
            Some(_) => return Err(Error::violation("it confirmed a tensor that has not arrived")),
        }
        Ok(())
    }

    /// Finds the memory for an answer. There is none if the fetch has ended, or ends for want of it.
    fn accept(
        &mut self,
        id: RequestId,
        meta: &[u8],
        len: usize,
        outbox: &mut Outbox,
    ) -> Result<Option<&mut Arriving>> {
        let Some(pending) = unanswered(&mut self.pending, id)? else { return Ok(None) };
        let place = match pending.fetch.borrowed {
            _ if len > pending.fetch.most => Err(Code::ResourceExhausted
                .because(format!("it has {len} bytes, and the limit is {}", pending.fetch.most))),
            None if len > self.max_tensor => Err(Code::ResourceExhausted.because(format!(
                "it has {len} bytes, and the limit is {} (TFWIRE_MAX_TENSOR)",
                self.max_tensor
            ))),
            None => self.pool.take(len).map(|buffer| (buffer.segment(), buffer)),
            Some(memory) if memory.len == len => Ok((memory, Buffer::default())),
            Some(memory) => {
                Err(Code::InvalidArgument.because(format!("it has {len} bytes, not {}", memory.len)))
            }
        };
        match place {
            Ok((memory, data)) => {
                let fetched = Fetched { meta: Bytes::copy_from_slice(meta), data };
                let remote_key = Bytes::new();
                pending.tensor = Some(Arriving { fetched, memory, remote_key, asked: 0, landed: 0, read: 0 });
            }
            Err(cause) => self.abort(id, cause, outbox),
        }
        Ok(self.pending.get_mut(&id).and_then(|pending| pending.tensor.as_mut()))
    }

    fn pull(&mut self, part: Part, outbox: &mut Outbox) {
        outbox.push(part.id, Frame::Pull { offset: part.offset as u64, len: part.len as u64 });
        self.pulls.push_back(part);
    }

    /// Notes that an operation has let go of a fetch's memory, and returns the tensor if it is wanted.
    fn leave_link(&mut self, id: RequestId, outbox: &mut Outbox) -> Option<&mut Arriving> {
        let pending = self.pending.get_mut(&id)?;
        pending.in_link -= 1;
        if let Some(failure) = pending.failure.clone() {
            self.abort(id, failure, outbox);
            return None;
        }
        self.pending.get_mut(&id)?.tensor.as_mut()
    }

    /// Completes a fetch whose bytes have all landed.
    fn succeed(&mut self, id: RequestId) {
        let Some(Pending { fetch, done: Some(done), checksum, tensor: Some(tensor), .. }) = self.remove(id)
        else {
            return;
        };
        if self.verifies {
            let data = match tensor.memory {
                Segment { len: 0, .. } => &[][..],
                // SAFETY: the memory is this fetch's until it completes, and the link has let go of it.
                Segment { data, len, .. } => unsafe { std::slice::from_raw_parts(data, len) },
            };
            if let Err(cause) = checksum::verify(checksum, id, &tensor.fetched.meta, data) {
                return self
                    .events
                    .push(Event::Fetched { done, result: Err(fetch.blame(&self.source, cause)) });
            }
        }
        if fetch.is_tensor {
            self.counters.received(tensor.landed as u64);
            self.counters.read(tensor.read as u64);
        }
        self.events.push(Event::Fetched { done, result: Ok(tensor.fetched) });
    }

    fn fail(&mut self, id: RequestId, failure: Error) {
        if let Some(Pending { done: Some(done), .. }) = self.remove(id) {
            self.events.push(Event::Fetched { done, result: Err(failure) });
        }
    }

    fn remove(&mut self, id: RequestId) -> Option<Pending> {
        let pending = self.pending.remove(&id)?;
        if let Some(deadline) = pending.fetch.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        Some(pending)
    }
}

/// The fetch that an answer is for, unless it has been cancelled meanwhile.
fn unanswered(pending: &mut FxHashMap<RequestId, Pending>, id: RequestId) -> Result<Option<&mut Pending>> {
    match pending.get_mut(&id) {
        Some(Pending { tensor: Some(_), .. }) => Err(Error::violation("it answered a request twice")),
        found => Ok(found),
    }
}
