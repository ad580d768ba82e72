//! Tagged messages, both ways, and the credit that bounds what a receiver must hold.
//!
//! A message that the credit covers is sent at once. Any other is offered, and then moves as a fetched
//! tensor does. So a sender never waits for credit, and no message waits behind one that nobody wants yet.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use tfwire_api::{Link, MemoryKind};

use super::frame::{Frame, RequestId};
use super::outbox::Outbox;
use super::replies::Replies;
use super::{Event, Payload, checksum};
use crate::{Buffer, Code, Counters, Error, Pool, Result, Settings};

/// What a message is for. Its meaning is up to the application.
pub type Tag = [u64; 5];

/// Set in the ids of offers, which the sender chooses, and in no request's.
pub(super) const OFFERED: RequestId = 1 << 63;
/// What a message costs in credit beyond its bytes.
const OVERHEAD: usize = 256;
/// A longer message is offered, so that it lands in its place and in chunks.
const LONGEST_PUSHED: usize = 1 << 20;
/// The same for a link with one-sided reads, which save a copy.
const LONGEST_PUSHED_IF_READABLE: usize = 64 << 10;
/// How many times `TFWIRE_WINDOW` the credit may grow to.
const MOST_GROWTH: usize = 16;

pub(super) struct Messages {
    /// The bytes that may be sent unasked. There is none until the peer's first grant.
    credit: Option<usize>,
    queued: VecDeque<(Tag, Bytes)>,
    offers_sent: u64,
    inline: usize,

    /// The credit in circulation. It is zero until either side sends a message.
    window: usize,
    initial_window: usize,
    /// What has been granted, and has not come back as a message.
    granted: usize,
    /// What the peer has lacked credit for, since the last flush.
    shortage: usize,
    offers_received: u64,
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

/// A message whose bytes the link is receiving.
pub(super) struct Pushed {
    tag: Tag,
    checksum: u64,
    pub(super) buffer: Buffer,
}

impl Messages {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            credit: None,
            queued: VecDeque::new(),
            offers_sent: 0,
            inline: settings.inline,
            window: 0,
            initial_window: settings.window.min(usize::MAX / MOST_GROWTH),
            granted: 0,
            shortage: 0,
            offers_received: 0,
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
        let free = self.window.saturating_sub(self.granted + self.held.bytes.load(Relaxed));
        if free > self.window / 4 {
            self.granted += free;
            outbox.push(0, Frame::Credit { bytes: free as u64 });
        }
        while let Some(credit) = &mut self.credit
            && let Some((tag, data)) = self.queued.pop_front()
        {
            let (len, capabilities) = (data.len(), link.capabilities());
            let checksum = if replies.sends_checksums { checksum::of_message(tag, &data) } else { 0 };
            let longest = match capabilities.read.contains(MemoryKind::Host) {
                true => LONGEST_PUSHED_IF_READABLE,
                false => LONGEST_PUSHED.min(capabilities.max_len),
            };
            if len > longest || len + OVERHEAD > *credit {
                let id = OFFERED | self.offers_sent;
                self.offers_sent += 1;
                let remote_key = replies.offer(id, data, link)?;
                let lacks_credit = len <= longest;
                outbox.push(id, Frame::Offer { tag, checksum, len: len as u64, lacks_credit, remote_key });
                continue;
            }
            *credit -= len + OVERHEAD;
            self.counters.sent(len as u64);
            if len <= self.inline {
                outbox.push(0, Frame::Message { tag, checksum, data });
            } else {
                outbox.push_chunk(0, Frame::Push { tag, checksum, len: len as u64 }, Payload::Host(data));
            }
        }
        Ok(())
    }

    /// Finds memory for a message that the peer sends on its credit.
    pub(super) fn admit(&mut self, tag: Tag, checksum: u64, len: u64, pool: &Pool) -> Result<Pushed> {
        let cost = (len as usize).saturating_add(OVERHEAD);
        let granted = self.granted.checked_sub(cost).filter(|_| len <= LONGEST_PUSHED as u64);
        self.granted = granted.ok_or_else(|| Error::violation("it sent a message without credit"))?;
        self.held.bytes.fetch_add(cost, Relaxed);
        Ok(Pushed { tag, checksum, buffer: pool.stage(len as usize)? })
    }

    pub(super) fn arrived(&mut self, Pushed { tag, checksum, buffer }: Pushed) -> Result<Event> {
        if self.verifies && checksum != checksum::of_message(tag, &buffer) {
            return Err(checksum::mismatch("a message"));
        }
        self.counters.received(buffer.len() as u64);
        Ok(Event::Message { tag, data: Data { buffer, held: self.held.clone() } })
    }

    pub(super) fn offered(
        &mut self,
        id: RequestId,
        len: u64,
        checksum: u64,
        remote_key: &[u8],
    ) -> Result<Offered> {
        if id != OFFERED | self.offers_received {
            return Err(Error::violation("it skipped or repeated an offer's id"));
        }
        if self.held.offers.load(Relaxed) >= self.max_offers {
            let problem =
                format!("{} of its messages are waiting already (TFWIRE_MAX_PENDING)", self.max_offers);
            return Err(Code::ResourceExhausted.because(problem));
        }
        self.offers_received += 1;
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
            self.window = self.window.saturating_add(shortage).min(self.initial_window * MOST_GROWTH);
        }
    }
}
