//! The asking half of a connection: each fetch from its request to its one completion.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tfwire_api::{Completion, Link, MemoryKind, MemoryKinds, Op, OpId, Segment, Segments};

use super::arrival::{Arriving, Inbound, Landing, Part, Way};
use super::checksum::Expected;
use super::frame::{Frame, RequestId};
use super::outbox::Outbox;
use super::{Done, Event, Fetch, Offered, Tag, checksum, op};
use crate::{Buffer, Code, Counters, Error, Pool, Result, Settings};

pub(super) struct Fetches {
    pending: FxHashMap<RequestId, Pending>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    /// Described tensors with bytes not yet asked for. They take the credit in turn, so that a huge
    /// one does not starve the others.
    turns: VecDeque<RequestId>,
    /// In the order in which the peer will answer.
    pulls: VecDeque<Part>,
    reads: FxHashMap<OpId, Inbound>,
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
    /// Copies to a device that are to be started. Each holds its fetch until it is `uploaded`.
    pub(super) uploads: Vec<(Buffer, Segment, Landing)>,
}

struct Pending {
    fetch: Fetch,
    /// Gone if the fetch has failed already, and only its buffer is left, in quarantine.
    done: Option<Done>,
    /// Why it will not succeed. It stays pending while `in_link` is not zero.
    failure: Option<Error>,
    /// Operations of the link, or of a device, that may write to its memory.
    in_link: usize,
    checksum: Option<Expected>,
    unplaced: Option<Unplaced>,
    tensor: Option<Arriving>,
}

impl Pending {
    fn is_paid_up(&self) -> bool {
        self.failure.is_none() && self.tensor.as_ref().is_some_and(|tensor| tensor.owed == 0)
    }
}

/// A tensor that waits for its [`Placement`](crate::Placement).
struct Unplaced {
    meta: Bytes,
    len: usize,
    remote_key: Bytes,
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
            uploads: Vec::new(),
        }
    }

    pub(super) fn start(&mut self, id: RequestId, fetch: Fetch, done: Done, outbox: &mut Outbox) {
        outbox.push(id, Frame::Request { key: fetch.key.clone() });
        self.insert(id, fetch, done, None);
    }

    /// Starts a fetch that needs no request. [`take_offer`](Self::take_offer) goes on with it.
    pub(super) fn start_offered(&mut self, tag: Tag, offered: &Offered, fetch: Fetch, done: Done) {
        self.insert(offered.id, fetch, done, Some(Expected::Message(tag, offered.checksum)));
    }

    pub(super) fn take_offer(&mut self, offered: &Offered, outbox: &mut Outbox) -> Result<()> {
        if offered.len > 0 {
            return self.describe(offered.id, &[], offered.len as u64, &offered.remote_key, outbox);
        }
        outbox.push(offered.id, Frame::Cancel);
        self.inline(offered.id, &[], &[], outbox)
    }

    fn insert(&mut self, id: RequestId, fetch: Fetch, done: Done, checksum: Option<Expected>) {
        self.deadlines.extend(fetch.deadline.map(|deadline| (deadline, id)));
        let (failure, unplaced, tensor) = Default::default();
        self.pending
            .insert(id, Pending { fetch, done: Some(done), failure, in_link: 0, checksum, unplaced, tensor });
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

    /// Fails every fetch. Until the links are `quiet`, memory that they hold stays pending, and what
    /// only [waits for a device](Self::waits_for_a_device) is spared.
    pub(super) fn abort_all(&mut self, cause: &Error, quiet: bool, outbox: &mut Outbox) {
        if quiet {
            self.pending.values_mut().for_each(|pending| pending.in_link = 0);
        }
        let mut ids: Vec<_> =
            self.pending.iter().filter(|(_, it)| quiet || !it.is_paid_up()).map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| self.abort(id, cause.clone(), outbox));
    }

    /// Says whether any tensor has come whole from the peer, and has not landed yet.
    pub(super) fn waits_for_a_device(&self) -> bool {
        self.pending.values().any(Pending::is_paid_up)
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
            pending.checksum = Some(Expected::Tensor(sum));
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
        if let Some(tensor) = self.accept(id, meta, data.len(), true, outbox)? {
            // SAFETY: the memory is this fetch's, the host's, and exactly as long as the data.
            tensor.landed = unsafe { Segments::new(&[tensor.memory]).fill_from(data) };
            self.arrived(id);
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
        let (len, remote_key) = (len.try_into().unwrap_or(usize::MAX), Bytes::copy_from_slice(remote_key));
        if let Some(pending) = unanswered(&mut self.pending, id)?
            && len <= pending.fetch.most.min(self.max_tensor)
            && let Some(placer) = pending.fetch.placer.take()
        {
            let meta = Bytes::copy_from_slice(meta);
            self.events.push(Event::Described { id, meta: meta.clone(), len, placer });
            pending.unplaced = Some(Unplaced { meta, len, remote_key });
        } else if let Some(tensor) = self.accept(id, meta, len, self.verifies, outbox)? {
            tensor.way = if remote_key.is_empty() { Way::Pull } else { Way::Read };
            tensor.remote_key = remote_key;
            self.turns.push_back(id);
        }
        Ok(())
    }

    /// Goes on with a tensor that was described. Without `memory` it lands in the pool.
    pub(super) fn place(
        &mut self,
        id: RequestId,
        memory: Option<Segment>,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let Some(pending) = self.pending.get_mut(&id) else { return Ok(()) };
        let Some(Unplaced { meta, len, remote_key }) = pending.unplaced.take() else { return Ok(()) };
        pending.fetch.borrowed = memory;
        self.describe(id, &meta, len as u64, &remote_key, outbox)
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
            let Some(Pending { tensor: Some(tensor), failure: None, .. }) = self.pending.get_mut(&id) else {
                self.turns.pop_front();
                continue;
            };
            let len = (tensor.memory.len - tensor.asked).min(self.chunk).min(link.capabilities().max_len);
            let Some(credit) = self.credit.checked_sub(len) else { break };
            let part = Part { id, offset: tensor.asked, len };
            (self.credit, tensor.asked) = (credit, tensor.asked + len);
            self.turns.pop_front();
            self.turns.extend((tensor.asked < tensor.memory.len).then_some(id));
            self.get(part, link, outbox)?;
        }
        Ok(self.credit != before)
    }

    /// Reads or pulls a part that has its credit, and says which.
    fn get(&mut self, part: Part, link: &mut dyn Link, outbox: &mut Outbox) -> Result<Way> {
        let Some(Pending { tensor: Some(tensor), in_link, .. }) = self.pending.get_mut(&part.id) else {
            return Err(Code::Internal.because("a part has no tensor"));
        };
        let way = tensor.way_over(link.capabilities());
        if way == Way::Pull {
            self.pull(part, outbox);
            return Ok(way);
        }
        let (into, inbound) = tensor.inbound(part, way == Way::Read, &self.pool)?;
        (self.reads_posted, *in_link) = (self.reads_posted + 1, *in_link + 1);
        let op = op::id(op::READ, self.reads_posted);
        self.reads.insert(op, inbound);
        // SAFETY: `in_link` or `reads` keeps the memory until the read completes, or the link is quiet.
        unsafe { link.post(op, Op::Read { into, key: &tensor.remote_key, offset: part.offset as u64 })? };
        Ok(way)
    }

    /// The memory for the chunk that the peer has announced, which is no fetch's if it is no longer wanted.
    /// With its `Inbound`, it stays valid until it is [`filled`](Self::filled) or the link is quiet.
    pub(super) fn announced(&mut self, id: RequestId, takes: MemoryKinds) -> Result<(Segment, Inbound)> {
        let part = self.pulls.pop_front().filter(|part| part.id == id);
        let part = part.ok_or_else(|| Error::violation("it sent a chunk that was not pulled"))?;
        if let Some(Pending { tensor: Some(tensor), in_link, failure, .. }) = self.pending.get_mut(&id) {
            *in_link += 1;
            return tensor.inbound(part, failure.is_none() && takes.contains(tensor.memory.kind), &self.pool);
        }
        let scratch = self.pool.stage(part.len)?;
        Ok((scratch.segment(), Inbound { part, bounce: Some(scratch) }))
    }

    /// The link has let go of a part. If that is on the host and not in its place, it goes on.
    pub(super) fn filled(&mut self, Inbound { part, bounce }: Inbound, by_read: bool, outbox: &mut Outbox) {
        if let Some(Pending { tensor: Some(tensor), failure: None, .. }) = self.pending.get_mut(&part.id) {
            tensor.owed -= if by_read { 0 } else { part.len };
            if let Some(buffer) = bounce {
                return self.uploads.push((buffer, tensor.place_of(part), Landing::Part { part, by_read }));
            } else if tensor.memory.kind != MemoryKind::Host {
                self.counters.direct(part.len as u64);
            }
        }
        self.landed(part, by_read, outbox);
    }

    pub(super) fn uploaded(&mut self, landing: Landing, result: Result<()>, outbox: &mut Outbox) {
        let (Landing::Part { part: Part { id, .. }, .. } | Landing::Whole(id)) = landing;
        if let Err(cause) = result {
            self.abort(id, cause, outbox);
        }
        match landing {
            Landing::Part { part, by_read } => self.landed(part, by_read, outbox),
            Landing::Whole(_) if self.leave_link(id, outbox).is_some() => self.succeed(id),
            Landing::Whole(_) => {}
        }
    }

    fn landed(&mut self, part: Part, by_read: bool, outbox: &mut Outbox) {
        self.credit += part.len;
        let Some(tensor) = self.leave_link(part.id, outbox) else { return };
        tensor.landed += part.len;
        tensor.read += if by_read { part.len } else { 0 };
        match (tensor.landed == tensor.memory.len, tensor.read) {
            (false, _) => {}
            (true, 0) => self.arrived(part.id),
            (true, _) => outbox.push(part.id, Frame::Confirm),
        }
    }

    pub(super) fn read_ended(
        &mut self,
        Completion { id, result }: Completion,
        link: &mut dyn Link,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let is_whole = |read: &Inbound| result.as_ref().ok().is_none_or(|&len| len == read.part.len);
        let read = self.reads.remove(&id).filter(is_whole);
        let read = read.ok_or_else(|| Code::Internal.because("the transport completed a read wrongly"))?;
        let Err(cause) = result else {
            self.filled(read, true, outbox);
            return Ok(());
        };
        let Some(tensor) = self.leave_link(read.part.id, outbox) else {
            self.credit += read.part.len;
            return Ok(());
        };
        tensor.refused(if read.bounce.is_some() { Way::ReadAndUpload } else { Way::Read });
        if self.get(read.part, link, outbox)? == Way::Pull
            && !mem::replace(&mut self.has_reported_refusal, true)
        {
            self.counters.fell_back();
            tracing::info!("asking {} to send what cannot be read: {cause}", self.source);
        }
        Ok(())
    }

    pub(super) fn confirmed(&mut self, id: RequestId) -> Result<()> {
        match self.pending.get(&id) {
            None => {}
            Some(Pending { tensor: Some(tensor), in_link: 0, .. }) if tensor.landed == tensor.memory.len => {
                self.arrived(id)
            }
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
        for_the_cpu: bool,
        outbox: &mut Outbox,
    ) -> Result<Option<&mut Arriving>> {
        let Some(pending) = unanswered(&mut self.pending, id)? else { return Ok(None) };
        match Arriving::new(&pending.fetch, meta, len, for_the_cpu, (&self.pool, self.max_tensor)) {
            Ok(tensor) => pending.tensor = Some(tensor),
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

    /// All of a tensor's bytes are there, and are what the sender held.
    fn arrived(&mut self, id: RequestId) {
        let Some(Pending { fetch, checksum, in_link, tensor: Some(tensor), .. }) = self.pending.get_mut(&id)
        else {
            return;
        };
        // SAFETY: whatever is verified is for the CPU, and every part of it has landed.
        let verify = || checksum::verify(*checksum, id, &tensor.fetched.meta, unsafe { tensor.bytes() });
        if let Some(Err(cause)) = self.verifies.then(verify) {
            let failure = fetch.blame(&self.source, cause);
            return self.fail(id, failure);
        }
        let Some((whole, place)) = tensor.take_onward() else { return self.succeed(id) };
        (*in_link, tensor.owed) = (*in_link + 1, 0);
        self.uploads.push((whole, place, Landing::Whole(id)));
    }

    fn succeed(&mut self, id: RequestId) {
        let Some(Pending { fetch, done: Some(done), tensor: Some(tensor), .. }) = self.remove(id) else {
            return;
        };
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
        Some(Pending { tensor: Some(_), .. } | Pending { unplaced: Some(_), .. }) => {
            Err(Error::violation("it answered a request twice"))
        }
        found => Ok(found),
    }
}
