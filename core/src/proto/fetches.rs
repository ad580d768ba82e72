//! The requesting half of a connection: each fetch from its request to its one completion.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tfwire_api::{Completion, Link, MemoryKind, MemoryKinds, Op, OpId, Segment, Segments};

use super::checksum::Expected;
use super::frame::{Frame, RequestId};
use super::incoming::{ChunkRange, IncomingChunk, IncomingTensor, TransferMode, Upload};
use super::outbox::Outbox;
use super::stager::explain_staging;
use super::window::Window;
use super::{Done, Event, Fetch, Offered, Tag, checksum, op};
use crate::{Buffer, Code, Counters, Error, Pool, Result, Settings};

/// The window takes at most this fraction of the pool's cap.
const SHARE_OF_POOL: usize = 4;

pub(super) struct Fetches {
    pending: FxHashMap<RequestId, Pending>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    /// Described tensors with bytes not yet asked for. They take the window in turn, so that a huge
    /// one does not starve the others.
    round_robin: VecDeque<RequestId>,
    reads: FxHashMap<OpId, IncomingChunk>,
    reads_posted: u64,
    has_reported_refusal: bool,
    /// For reads, and for pulls that need a buffer on their way to a device.
    window: Window,
    now: Instant,
    chunk: usize,
    max_tensor: usize,
    verifies: bool,
    pool: Pool,
    /// For errors: the peer and, once there is one, the transport.
    pub(super) source: String,
    pub(super) counters: Counters,
    pub(super) events: Vec<Event>,
    /// Copies to a device that are to be started. A copy cannot be cancelled, so its fetch completes only
    /// after `uploaded`.
    pub(super) uploads: Vec<(Buffer, Segment, Upload)>,
}

struct Pending {
    fetch: Fetch,
    /// Gone if the fetch has failed already, and only its buffer is left, in quarantine.
    done: Option<Done>,
    /// Why it will not succeed. It stays pending while `active_ops` is not zero.
    failure: Option<Error>,
    /// Operations of the link, or of a device, that may write to its memory.
    active_ops: usize,
    checksum: Option<Expected>,
    unplaced: Option<Unplaced>,
    tensor: Option<IncomingTensor>,
}

impl Pending {
    fn is_fully_received(&self) -> bool {
        self.failure.is_none() && self.tensor.as_ref().is_some_and(|tensor| tensor.outstanding == 0)
    }
}

/// How the bytes of a described tensor come.
pub(super) enum Source<'a> {
    Pushed,
    /// They wait to be pulled or, if there is a remote key, read.
    Held(&'a [u8]),
}

/// A tensor that waits for its [`Placement`](crate::Placement).
struct Unplaced {
    meta: Bytes,
    len: usize,
    remote_key: Bytes,
}

impl Fetches {
    pub(super) fn new(source: String, settings: &Settings, pool: Pool, now: Instant) -> Self {
        Self {
            pending: FxHashMap::default(),
            deadlines: BTreeSet::new(),
            round_robin: VecDeque::new(),
            reads: FxHashMap::default(),
            reads_posted: 0,
            has_reported_refusal: false,
            window: Window::new(settings.window..=settings.pool_cap / SHARE_OF_POOL, Duration::ZERO, None),
            now,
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
        outbox.push(id, Frame::Request { key: fetch.key.clone(), may_push: fetch.may_be_pushed() });
        self.insert(id, fetch, done, None);
    }

    /// Starts a fetch that needs no request. [`take_offer`](Self::take_offer) goes on with it.
    pub(super) fn start_offered(&mut self, tag: Tag, offered: &Offered, fetch: Fetch, done: Done) {
        self.insert(offered.id, fetch, done, Some(Expected::Message(tag, offered.checksum)));
    }

    pub(super) fn take_offer(&mut self, offered: &Offered, outbox: &mut Outbox) -> Result<()> {
        if offered.len > 0 {
            return self.describe(
                offered.id,
                &[],
                offered.len as u64,
                Source::Held(&offered.remote_key),
                outbox,
            );
        }
        outbox.push(offered.id, Frame::Cancel);
        self.inline(offered.id, &[], &[], outbox)
    }

    fn insert(&mut self, id: RequestId, fetch: Fetch, done: Done, checksum: Option<Expected>) {
        self.deadlines.extend(fetch.deadline.map(|deadline| (deadline, id)));
        let (failure, unplaced, tensor) = Default::default();
        self.pending.insert(
            id,
            Pending { fetch, done: Some(done), failure, active_ops: 0, checksum, unplaced, tensor },
        );
    }

    /// Fails a fetch, if it has not ended. The first cause sticks.
    pub(super) fn abort(&mut self, id: RequestId, cause: Error, outbox: &mut Outbox) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let failure =
            pending.failure.get_or_insert_with(|| pending.fetch.with_context(&self.source, cause)).clone();
        if pending.active_ops == 0 {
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
            for pending in self.pending.values_mut() {
                pending.active_ops = 0;
            }
        }
        let mut ids: Vec<_> = self
            .pending
            .iter()
            .filter(|(_, it)| quiet || !it.is_fully_received())
            .map(|(&id, _)| id)
            .collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| self.abort(id, cause.clone(), outbox));
    }

    /// Says whether any tensor has come whole from the peer, and has not landed yet.
    pub(super) fn waits_for_a_device(&self) -> bool {
        self.pending.values().any(Pending::is_fully_received)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Sets the clock, and fails the fetches whose time is up.
    pub(super) fn tick(&mut self, now: Instant, outbox: &mut Outbox) {
        self.now = now;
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
        source: Source<'_>,
        outbox: &mut Outbox,
    ) -> Result<()> {
        if len == 0 {
            return Err(Error::violation("it described an empty tensor"));
        }
        let len = len.try_into().unwrap_or(usize::MAX);
        let Source::Held(remote_key) = source else {
            if let Some(tensor) = self.accept(id, meta, len, self.verifies, outbox)? {
                (tensor.asked, tensor.pulled) = (len, len);
            }
            return Ok(());
        };
        let remote_key = Bytes::copy_from_slice(remote_key);
        if let Some(pending) = unanswered(&mut self.pending, id)?
            && len <= pending.fetch.most.min(self.max_tensor)
            && let Some(placer) = pending.fetch.placer.take()
        {
            let meta = Bytes::copy_from_slice(meta);
            self.events.push(Event::Described { id, meta: meta.clone(), len, placer });
            pending.unplaced = Some(Unplaced { meta, len, remote_key });
        } else if let Some(tensor) = self.accept(id, meta, len, self.verifies, outbox)? {
            tensor.mode = if remote_key.is_empty() { TransferMode::Pull } else { TransferMode::Read };
            tensor.remote_key = remote_key;
            self.round_robin.push_back(id);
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
        self.describe(id, &meta, len as u64, Source::Held(&remote_key), outbox)
    }

    /// The peer's application has failed the request.
    pub(super) fn refused(&mut self, id: RequestId, cause: Error) -> Result<()> {
        if let Some(pending) = unanswered(&mut self.pending, id)? {
            let failure = pending.fetch.with_context(&self.source, cause);
            self.fail(id, failure);
        }
        Ok(())
    }

    /// Starts the reads and pulls that the window allows, and says whether there were any.
    pub(super) fn ask(&mut self, link: &mut dyn Link, outbox: &mut Outbox) -> Result<bool> {
        let mut moved = false;
        while let Some(&id) = self.round_robin.front() {
            let Some(Pending { tensor: Some(tensor), failure: None, .. }) = self.pending.get_mut(&id) else {
                self.round_robin.pop_front();
                continue;
            };
            let (capabilities, mut len) = (link.capabilities(), tensor.memory.len - tensor.asked);
            // What lands in its place takes no memory on the way, so the sender sets its pace.
            if tensor.mode_over(capabilities) != TransferMode::Pull
                || !capabilities.messages.contains(tensor.memory.kind)
            {
                len = len.min(self.chunk).min(capabilities.max_len);
                if !self.window.has_room(len) {
                    self.window.note_full();
                    break;
                }
                self.window.start(len, self.now);
                tensor.charged += len;
            }
            let range = ChunkRange { id, offset: tensor.asked, len };
            tensor.asked += len;
            self.round_robin.pop_front();
            if tensor.asked < tensor.memory.len {
                self.round_robin.push_back(id);
            }
            self.get(range, link, outbox)?;
            moved = true;
        }
        Ok(moved)
    }

    /// Reads or pulls a chunk, and says which.
    fn get(&mut self, range: ChunkRange, link: &mut dyn Link, outbox: &mut Outbox) -> Result<TransferMode> {
        let Some(Pending { tensor: Some(tensor), active_ops, .. }) = self.pending.get_mut(&range.id) else {
            return Err(Code::Internal.because("a chunk has no tensor"));
        };
        let mode = tensor.mode_over(link.capabilities());
        if mode == TransferMode::Pull {
            tensor.pulled += range.len;
            outbox.push(range.id, Frame::Pull { offset: range.offset as u64, len: range.len as u64 });
            return Ok(mode);
        }
        let (into, incoming_chunk) = tensor.incoming_chunk(range, mode == TransferMode::Read, &self.pool)?;
        self.reads_posted += 1;
        *active_ops += 1;
        let op = op::id(op::READ, self.reads_posted);
        self.reads.insert(op, incoming_chunk);
        // SAFETY: `active_ops` or `reads` keeps the memory until the read completes, or the link is quiet.
        unsafe { link.post(op, Op::Read { into, key: &tensor.remote_key, offset: range.offset as u64 })? };
        Ok(mode)
    }

    /// The memory for a chunk that the peer has announced, unless that is no longer wanted. It stays valid
    /// until the chunk is [`filled`](Self::filled) or [`lost`](Self::lost), or the link is quiet.
    pub(super) fn announced(
        &mut self,
        range: ChunkRange,
        takes: MemoryKinds,
    ) -> Result<Option<(Segment, IncomingChunk)>> {
        let Some(Pending { tensor, active_ops, failure: None, .. }) = self.pending.get_mut(&range.id) else {
            return Ok(None);
        };
        let tensor =
            tensor.as_mut().filter(|it| range.len <= it.pulled && range.offset + range.len <= it.memory.len);
        let tensor = tensor.ok_or_else(|| Error::violation("it sent a chunk that was not pulled"))?;
        let incoming_chunk = tensor.incoming_chunk(range, takes.contains(tensor.memory.kind), &self.pool)?;
        tensor.pulled -= range.len;
        *active_ops += 1;
        Ok(Some(incoming_chunk))
    }

    /// A chunk that was announced will be announced again.
    pub(super) fn lost(&mut self, range: ChunkRange, outbox: &mut Outbox) {
        if let Some(tensor) = self.end_op(range.id, outbox) {
            tensor.pulled += range.len;
        }
    }

    /// The link has let go of a chunk. If that is on the host and not in its place, it goes on.
    pub(super) fn filled(
        &mut self,
        IncomingChunk { range, bounce }: IncomingChunk,
        by_read: bool,
        outbox: &mut Outbox,
    ) {
        if let Some(Pending { tensor: Some(tensor), failure: None, .. }) = self.pending.get_mut(&range.id) {
            tensor.outstanding -= if by_read { 0 } else { range.len };
            if let Some(buffer) = bounce {
                return self.uploads.push((buffer, tensor.place_of(range), Upload::Chunk { range, by_read }));
            } else if tensor.memory.kind != MemoryKind::Host {
                self.counters.direct(range.len as u64);
            }
        }
        self.landed(range, by_read, outbox);
    }

    pub(super) fn uploaded(&mut self, upload: Upload, result: Result<()>, outbox: &mut Outbox) {
        let (Upload::Chunk { range: ChunkRange { id, .. }, .. } | Upload::Whole(id)) = upload;
        if let Err(cause) = result {
            self.abort(id, cause, outbox);
        }
        match upload {
            Upload::Chunk { range, by_read } => self.landed(range, by_read, outbox),
            Upload::Whole(_) if self.end_op(id, outbox).is_some() => self.succeed(id),
            Upload::Whole(_) => {}
        }
    }

    fn landed(&mut self, range: ChunkRange, by_read: bool, outbox: &mut Outbox) {
        let Some(tensor) = self.end_op(range.id, outbox) else { return };
        let refund = range.len.min(tensor.charged);
        tensor.charged -= refund;
        tensor.landed += range.len;
        tensor.read += if by_read { range.len } else { 0 };
        let (is_whole, read) = (tensor.landed == tensor.memory.len, tensor.read);
        self.window.finish(refund, self.now);
        match (is_whole, read) {
            (false, _) => {}
            (true, 0) => self.arrived(range.id),
            (true, _) => outbox.push(range.id, Frame::Confirm),
        }
    }

    pub(super) fn read_ended(
        &mut self,
        Completion { id, result }: Completion,
        link: &mut dyn Link,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let is_whole = |read: &IncomingChunk| result.as_ref().ok().is_none_or(|&len| len == read.range.len);
        let read = self.reads.remove(&id).filter(is_whole);
        let read = read.ok_or_else(|| Code::Internal.because("the transport completed a read wrongly"))?;
        let Err(cause) = result else {
            self.filled(read, true, outbox);
            return Ok(());
        };
        let Some(tensor) = self.end_op(read.range.id, outbox) else { return Ok(()) };
        if read.bounce.is_none() {
            explain_staging(tensor.memory.kind, &cause.message);
        }
        tensor.refused(if read.bounce.is_some() { TransferMode::ReadAndUpload } else { TransferMode::Read });
        if self.get(read.range, link, outbox)? == TransferMode::Pull
            && !mem::replace(&mut self.has_reported_refusal, true)
        {
            self.counters.fell_back();
            tracing::info!(
                "cannot read the memory of {} directly, so it will send its tensors as messages, which is \
                 slower: {cause}",
                self.source
            );
        }
        Ok(())
    }

    pub(super) fn confirmed(&mut self, id: RequestId) -> Result<()> {
        match self.pending.get(&id) {
            None => {}
            Some(Pending { tensor: Some(tensor), active_ops: 0, .. })
                if tensor.landed == tensor.memory.len =>
            {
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
        needs_host_copy: bool,
        outbox: &mut Outbox,
    ) -> Result<Option<&mut IncomingTensor>> {
        let Some(pending) = unanswered(&mut self.pending, id)? else { return Ok(None) };
        match IncomingTensor::new(&pending.fetch, meta, len, needs_host_copy, (&self.pool, self.max_tensor)) {
            Ok(tensor) => pending.tensor = Some(tensor),
            Err(cause) => self.abort(id, cause, outbox),
        }
        Ok(self.pending.get_mut(&id).and_then(|pending| pending.tensor.as_mut()))
    }

    /// Notes that an operation has let go of a fetch's memory, and returns the tensor if it is wanted.
    fn end_op(&mut self, id: RequestId, outbox: &mut Outbox) -> Option<&mut IncomingTensor> {
        let pending = self.pending.get_mut(&id)?;
        pending.active_ops -= 1;
        if let Some(failure) = pending.failure.clone() {
            self.abort(id, failure, outbox);
            return None;
        }
        self.pending.get_mut(&id)?.tensor.as_mut()
    }

    /// All of a tensor's bytes are there, and are what the sender held.
    fn arrived(&mut self, id: RequestId) {
        let Some(Pending { fetch, checksum, active_ops, tensor: Some(tensor), .. }) =
            self.pending.get_mut(&id)
        else {
            return;
        };
        // SAFETY: whatever is verified is for the CPU, and every chunk of it has landed.
        let verify = || checksum::verify(*checksum, id, &tensor.fetched.meta, unsafe { tensor.bytes() });
        if let Some(Err(cause)) = self.verifies.then(verify) {
            let failure = fetch.with_context(&self.source, cause);
            return self.fail(id, failure);
        }
        let Some((whole, place)) = tensor.take_upload() else { return self.succeed(id) };
        *active_ops += 1;
        tensor.outstanding = 0;
        self.uploads.push((whole, place, Upload::Whole(id)));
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
        self.window.forget(pending.tensor.as_ref().map_or(0, |tensor| tensor.charged));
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
