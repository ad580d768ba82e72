//! Tagged messages, both ways, and the credit that bounds what a receiver must hold.
//!
//! A message that the credit covers is sent at once. Any other is offered, and then moves as a fetched
//! tensor does. So a sender never waits for credit, and no message waits behind one that nobody wants yet.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tfwire_api::{Link, MemoryKind, Segment};

use super::frame::{Frame, RequestId};
use super::incoming::ChunkRange;
use super::outbox::Outbox;
use super::replies::Replies;
use super::{Event, Payload, checksum};
use crate::{Buffer, Code, Counters, Error, Pool, Result, Settings};

/// What a message is for. Its meaning is up to the application.
pub type Tag = [u64; 5];

/// Set in the ids of offers and pushes, which the sender chooses, and in no request's.
pub(super) const OFFERED: RequestId = 1 << 63;
/// What a message costs in credit beyond its bytes.
const OVERHEAD: usize = 256;
/// A longer message is offered, so that it lands in its place.
const LONGEST_PUSHED: usize = 1 << 20;
/// The same for one that the peer can read one-sidedly, which saves a copy.
const LONGEST_PUSHED_IF_READABLE: usize = 64 << 10;
/// How many times `TFWIRE_WINDOW` the credit may grow to, if half of the pool's cap is no less.
const MOST_GROWTH: usize = 16;

pub(super) struct Messages {
    /// The bytes that may be sent unasked. There is none until the peer's first grant.
    credit: Option<usize>,
    queued: VecDeque<(Tag, Bytes)>,
    ids_sent: u64,
    inline: usize,

    /// The credit in circulation. It is zero until either side sends a message.
    window: usize,
    initial_window: usize,
    largest_window: usize,
    /// What has been granted, and has not come back as a message.
    granted: usize,
    /// Messages whose chunks are on their way, and the credit that they have taken.
    arriving: FxHashMap<RequestId, Pushed>,
    arriving_cost: usize,
    /// What the peer has lacked credit for, since the last flush.
    shortage: usize,
    ids_received: u64,
    held: Arc<Held>,
    max_offers: usize,
    verifies: bool,
    pub(super) counters: Counters,
}

/// What the application holds of one peer's messages.
#[derive(Default)]
struct Held {
    bytes: AtomicUsize,
    offers: AtomicUsize,
}

/// The bytes of a message that has arrived. The sender gets their credit back when this is dropped.
pub struct Data {
    buffer: Buffer,
    held: Arc<Held>,
}

impl Deref for Data {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Data {
    fn drop(&mut self) {
        self.held.bytes.fetch_sub(self.buffer.len() + OVERHEAD, Relaxed);
    }
}

/// A message whose bytes are still with its sender.
pub(crate) struct Offered {
    pub(crate) id: RequestId,
    pub(crate) len: usize,
    pub(super) checksum: u64,
    pub(super) remote_key: Bytes,
    held: Arc<Held>,
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.held.offers.fetch_sub(1, Relaxed);
    }
}

/// A message whose chunks are on their way.
struct Pushed {
    tag: Tag,
    checksum: u64,
    len: usize,
    /// Taken for the first chunk, so that it is the one that was freed last, and still in the cache.
    buffer: Buffer,
    unannounced: usize,
    missing: usize,
}

impl Messages {
    pub(super) fn new(settings: &Settings) -> Self {
        let initial_window = settings.window.min(usize::MAX / MOST_GROWTH);
        Self {
            credit: None,
            queued: VecDeque::new(),
            ids_sent: 0,
            inline: settings.inline,
            window: 0,
            initial_window,
            largest_window: (settings.pool_cap / 2).clamp(initial_window, initial_window * MOST_GROWTH),
            granted: 0,
            arriving: FxHashMap::default(),
            arriving_cost: 0,
            shortage: 0,
            ids_received: 0,
            held: Arc::default(),
            max_offers: settings.max_pending,
            verifies: settings.checksum,
            counters: Counters::default(),
        }
    }

    pub(super) fn send(&mut self, tag: Tag, data: Bytes) {
        self.open();
        self.queued.push_back((tag, data));
    }

    pub(super) fn add_credit(&mut self, bytes: u64) {
        self.open();
        self.credit = Some(self.credit.unwrap_or(0).saturating_add(bytes as usize));
    }

    /// The first grant asks for the peer's, so a connection that only fetches carries neither.
    fn open(&mut self) {
        self.window = self.window.max(self.initial_window);
    }

    /// Queues the frames that are due: a grant, and the messages that wait.
    pub(super) fn flush(
        &mut self,
        replies: &mut Replies,
        link: &mut dyn Link,
        outbox: &mut Outbox,
    ) -> Result<()> {
        self.widen();
        let free =
            self.window.saturating_sub(self.granted + self.arriving_cost + self.held.bytes.load(Relaxed));
        if free > self.window / 4 {
            self.granted += free;
            outbox.push(0, Frame::Credit { bytes: free as u64 });
        }
        while let Some(credit) = &mut self.credit
            && let Some((tag, data)) = self.queued.pop_front()
        {
            let (len, id) = (data.len(), OFFERED | self.ids_sent);
            let checksum = if replies.sends_checksums { checksum::of_message(tag, &data) } else { 0 };
            let may_push = len <= LONGEST_PUSHED && len + OVERHEAD <= *credit;
            let prefers_read =
                len > LONGEST_PUSHED_IF_READABLE && link.capabilities().read.contains(MemoryKind::Host);
            if prefers_read || !may_push {
                let remote_key = replies.offer(id, data.clone(), link)?;
                let will_be_read = prefers_read && !remote_key.is_empty();
                if will_be_read || !may_push {
                    let lacks_credit = len <= LONGEST_PUSHED && !will_be_read;
                    outbox
                        .push(id, Frame::Offer { tag, checksum, len: len as u64, lacks_credit, remote_key });
                    self.ids_sent += 1;
                    continue;
                }
                replies.release(id, link);
            }
            *credit -= len + OVERHEAD;
            self.counters.sent(len as u64);
            if len <= self.inline {
                outbox.push(0, Frame::Message { tag, checksum, data });
            } else {
                outbox.push(id, Frame::Push { tag, checksum, len: len as u64 });
                outbox.push_data(id, 0, Payload::Host(data), link);
                self.ids_sent += 1;
            }
        }
        Ok(())
    }

    /// A message has come whole, in a frame.
    pub(super) fn inline(&mut self, tag: Tag, checksum: u64, data: &[u8], pool: &Pool) -> Result<Event> {
        self.spend(data.len() as u64)?;
        let mut buffer = pool.stage(data.len())?;
        buffer.copy_from_slice(data);
        self.arrived(tag, checksum, buffer)
    }

    /// A message's chunks will follow.
    pub(super) fn pushed(&mut self, id: RequestId, tag: Tag, checksum: u64, len: u64) -> Result<()> {
        self.arriving_cost += self.spend(len)?;
        self.check_id(id)?;
        let (len, buffer) = (len as usize, Buffer::default());
        self.arriving.insert(id, Pushed { tag, checksum, len, buffer, unannounced: len, missing: len });
        Ok(())
    }

    /// The memory for a chunk, if that is of a pushed message. It stays valid until the chunk is
    /// [`filled`](Self::filled) or [`lost`](Self::lost).
    pub(super) fn announced(&mut self, range: ChunkRange, pool: &Pool) -> Result<Option<Segment>> {
        let Some(message) = self.arriving.get_mut(&range.id) else { return Ok(None) };
        if range.len > message.unannounced || range.offset + range.len > message.len {
            return Err(Error::violation("it sent more of a message than it announced"));
        }
        if message.buffer.is_empty() {
            message.buffer = pool.stage(message.len)?;
        }
        message.unannounced -= range.len;
        Ok(Some(message.buffer.segment().slice(range.offset, range.len)))
    }

    /// Returns the message if that was its last chunk.
    pub(super) fn filled(&mut self, range: ChunkRange) -> Result<Option<Event>> {
        let Entry::Occupied(mut entry) = self.arriving.entry(range.id) else { return Ok(None) };
        entry.get_mut().missing -= range.len;
        if entry.get().missing > 0 {
            return Ok(None);
        }
        let Pushed { tag, checksum, buffer, .. } = entry.remove();
        self.arriving_cost -= buffer.len() + OVERHEAD;
        self.arrived(tag, checksum, buffer).map(Some)
    }

    /// A chunk that was announced will be announced again.
    pub(super) fn lost(&mut self, range: ChunkRange) {
        if let Some(message) = self.arriving.get_mut(&range.id) {
            message.unannounced += range.len;
        }
    }

    /// Takes the credit for a message of the peer's, and returns how much that is.
    fn spend(&mut self, len: u64) -> Result<usize> {
        let cost = (len as usize).saturating_add(OVERHEAD);
        let granted = self.granted.checked_sub(cost).filter(|_| len <= LONGEST_PUSHED as u64);
        self.granted = granted.ok_or_else(|| Error::violation("it sent a message without credit"))?;
        Ok(cost)
    }

    fn check_id(&mut self, id: RequestId) -> Result<()> {
        if id != OFFERED | self.ids_received {
            return Err(Error::violation("it skipped or repeated an offer's id"));
        }
        self.ids_received += 1;
        Ok(())
    }

    fn arrived(&mut self, tag: Tag, checksum: u64, buffer: Buffer) -> Result<Event> {
        if self.verifies && checksum != checksum::of_message(tag, &buffer) {
            return Err(checksum::mismatch("a message"));
        }
        self.counters.received(buffer.len() as u64);
        self.held.bytes.fetch_add(buffer.len() + OVERHEAD, Relaxed);
        Ok(Event::Message { tag, data: Data { buffer, held: self.held.clone() } })
    }

    pub(super) fn offered(
        &mut self,
        id: RequestId,
        len: u64,
        checksum: u64,
        remote_key: &[u8],
    ) -> Result<Offered> {
        self.check_id(id)?;
        if self.held.offers.load(Relaxed) >= self.max_offers {
            let problem =
                format!("{} of its messages are waiting already (TFWIRE_MAX_PENDING)", self.max_offers);
            return Err(Code::ResourceExhausted.because(problem));
        }
        self.held.offers.fetch_add(1, Relaxed);
        let remote_key = Bytes::copy_from_slice(remote_key);
        Ok(Offered { id, len: len as usize, checksum, remote_key, held: self.held.clone() })
    }

    /// The peer ran out of credit for `len` bytes.
    pub(super) fn note_shortage(&mut self, len: usize) {
        self.shortage = self.shortage.saturating_add(len);
    }

    /// Once the application has seen what came with the shortage. If it keeps up, the link is just long.
    fn widen(&mut self) {
        let shortage = std::mem::take(&mut self.shortage);
        if shortage > 0 && self.held.bytes.load(Relaxed) < self.window / 2 {
            self.window = self.window.saturating_add(shortage).min(self.largest_window);
        }
    }
}
