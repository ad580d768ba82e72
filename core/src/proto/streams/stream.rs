//! One stream: a link that carries only chunks, each as a header and then its bytes.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use tfwire_api::{Completion, Link, Op, Segment, Wait};

use super::StreamId;
use crate::proto::backlog::Chunk;
use crate::proto::frame::Frame;
use crate::proto::op;
use crate::proto::outbox::CHUNKS_POSTED;
use crate::proto::sink::{ChunkSink, Target};
use crate::proto::window::{Estimate, Window};
use crate::{Code, Error, Result};

/// A shorter chunk would cost more in system calls than it saves in balance.
const LEAST_CHUNK: usize = 32 << 10;
/// A chunk is about this long on the wire, so that the streams finish a tensor together.
const CHUNK_TIME: Duration = Duration::from_millis(1);
/// Among many senders a chunk is lengthened up to this, beyond which its system calls no longer matter.
const EFFICIENT_CHUNK: usize = 512 << 10;
/// It must still take far less time than that after which a stream counts as stalled.
const LONGEST_CHUNK_TIME: Duration = Duration::from_millis(32);
/// The window before anything has been measured.
const FIRST_WINDOW: usize = 1 << 20;
/// A busy host keeps a thread from its core for about this long.
const SLACK: Duration = Duration::from_millis(8);

/// A chunk's `after`, id, offset and length, each in little-endian bytes.
type Header = [[u8; 8]; 4];

pub(super) struct Stream {
    pub(super) id: StreamId,
    /// Gone once it is quiet.
    link: Option<Box<dyn Link>>,
    /// Why it is closing, if it is.
    pub(super) close_reason: Option<String>,
    completions: Vec<Completion>,

    /// Kept until the peer has them, so that another link can take them over.
    unacknowledged: VecDeque<(Box<Header>, Chunk)>,
    acknowledged: u64,
    /// Two for each chunk.
    sends_completed: u64,
    /// What the peer has reported, which may be ahead of the link's own completions.
    reported: u64,
    /// Whether that report was the last.
    pub(super) is_reset_by_peer: bool,
    pub(super) window: Window,
    /// When the oldest chunk in flight became that.
    pub(super) waiting_since: Option<Instant>,

    header: Box<Header>,
    receiving: Receiving,
    received: u64,
}

enum Receiving {
    Nothing,
    Header,
    /// The header is in, and waits for the frames that it must follow.
    Frames,
    Bytes(Target),
}

/// What an acknowledgement has covered.
pub(super) struct Delivery {
    pub(super) bytes: usize,
    /// When the last of them were started.
    pub(super) started: Option<Instant>,
}

impl Stream {
    /// `estimate` is that of another stream, to start from.
    pub(super) fn new(id: StreamId, link: Box<dyn Link>, most: usize, estimate: Option<Estimate>) -> Self {
        Self {
            id,
            link: Some(link),
            close_reason: None,
            completions: Vec::new(),
            unacknowledged: VecDeque::new(),
            acknowledged: 0,
            sends_completed: 0,
            reported: 0,
            is_reset_by_peer: false,
            window: Window::new(2 * LEAST_CHUNK..=most, SLACK, estimate),
            waiting_since: None,
            header: Box::default(),
            receiving: Receiving::Nothing,
            received: 0,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.close_reason.is_none()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unacknowledged.is_empty() && matches!(self.receiving, Receiving::Nothing | Receiving::Header)
    }

    /// The first reason sticks.
    pub(super) fn close(&mut self, reason: impl ToString) {
        self.close_reason.get_or_insert_with(|| reason.to_string());
    }

    /// `senders` connections take turns, which lowers the rate of each but not the cost of a chunk.
    pub(super) fn chunk_len(&self, senders: usize) -> usize {
        let Some(estimate) = self.window.estimate() else { return LEAST_CHUNK };
        let bytes_in = |time: Duration| estimate.bytes_in(time + estimate.round_trip / 8);
        let shared_time = (CHUNK_TIME * senders as u32).min(LONGEST_CHUNK_TIME);
        bytes_in(shared_time).clamp(LEAST_CHUNK, EFFICIENT_CHUNK).max(bytes_in(CHUNK_TIME))
    }

    /// The share of its window that is in flight, unless it can take no further chunk.
    pub(super) fn load(&self) -> Option<f64> {
        let size = if self.window.estimate().is_some() { self.window.size() } else { FIRST_WINDOW };
        let has_room = self.sent() - self.sends_completed / 2 < CHUNKS_POSTED as u64;
        (has_room && self.window.in_flight() < size).then(|| self.window.in_flight() as f64 / size as f64)
    }

    pub(super) fn send(&mut self, chunk: Chunk, now: Instant) {
        let (serial, data) = (2 * self.sent(), chunk.data.segment());
        let header =
            Box::new([chunk.after, chunk.id, chunk.offset as u64, data.len as u64].map(u64::to_le_bytes));
        let header_memory = Segment::from(header.as_flattened());
        self.unacknowledged.push_back((header, chunk));
        self.window.start(data.len, now);
        self.waiting_since.get_or_insert(now);
        // SAFETY: `unacknowledged` keeps both until their sends have completed, or the link is quiet.
        unsafe {
            self.post(op::id(op::SEND, serial), Op::Send(&[header_memory]));
            self.post(op::id(op::SEND, serial + 1), Op::Send(&[data]));
        }
    }

    /// The peer has this many chunks in all.
    pub(super) fn report(&mut self, chunks: u64) -> Result<()> {
        if chunks < self.reported || chunks > self.sent() {
            return Err(Error::violation(format!("it acknowledged {chunks} chunks of {}", self.sent())));
        }
        self.reported = chunks;
        Ok(())
    }

    /// Lets go of the chunks that the peer has, and that the link has finished with.
    pub(super) fn release(&mut self, now: Instant) -> Delivery {
        let mut delivery = Delivery { bytes: 0, started: None };
        let unposted = if self.link.is_some() { self.sends_completed / 2 } else { u64::MAX };
        while self.acknowledged < self.reported.min(unposted)
            && let Some((_, chunk)) = self.unacknowledged.pop_front()
        {
            self.acknowledged += 1;
            delivery = Delivery { bytes: delivery.bytes + chunk.data.len(), started: self.window.oldest() };
            self.window.finish(chunk.data.len(), now);
            self.waiting_since = (!self.unacknowledged.is_empty()).then_some(now);
        }
        delivery
    }

    /// Moves what it can, and says whether that was anything. A fault of the link closes only the stream.
    pub(super) fn poll(&mut self, sink: &mut ChunkSink<'_>, frames_received: u64) -> Result<bool> {
        self.post_receive(sink, frames_received)?;
        let Some(link) = self.link.as_mut().filter(|_| self.close_reason.is_none()) else { return Ok(false) };
        let mut completions = mem::take(&mut self.completions);
        let progress = link.progress(&mut completions);
        let has_completions = !completions.is_empty();
        for Completion { id, result } in completions.drain(..) {
            match op::kind(id) {
                op::RECV => self.received(result?, sink)?,
                _ => self.sends_completed += 1,
            }
        }
        self.completions = completions;
        match progress {
            Ok(moved) => {
                self.post_receive(sink, frames_received)?;
                Ok(moved || has_completions)
            }
            Err(cause) => {
                self.close(cause);
                Ok(true)
            }
        }
    }

    /// Says whether the connection may sleep, in which case the link will wake it.
    pub(super) fn arm(&mut self) -> bool {
        let Some(link) = &mut self.link else { return true };
        if self.close_reason.is_some() {
            return false;
        }
        match link.arm() {
            Ok(wait) => wait == Wait::Waker,
            Err(cause) => {
                self.close(cause);
                false
            }
        }
    }

    /// Once the link of a closing stream is quiet, tells the peer how far it got. Says whether that was now.
    pub(super) fn reset(&mut self, sink: &mut ChunkSink<'_>) -> bool {
        if self.is_open() || self.link.is_none() || !self.stop() {
            return false;
        }
        if let Receiving::Bytes(target) = mem::replace(&mut self.receiving, Receiving::Nothing) {
            sink.lost(target);
        }
        sink.outbox.push(self.id, Frame::Reset { chunks: self.received });
        true
    }

    /// Closes the link, and says whether it is quiet.
    pub(super) fn stop(&mut self) -> bool {
        self.link.take_if(|link| link.close());
        self.link.is_none()
    }

    /// Whether both sides have reset it.
    pub(super) fn has_ended(&self) -> bool {
        self.link.is_none() && self.is_reset_by_peer
    }

    /// The chunks that the peer never got, in order.
    pub(super) fn into_lost(self) -> impl DoubleEndedIterator<Item = Chunk> {
        self.unacknowledged.into_iter().map(|(_, chunk)| chunk)
    }

    fn sent(&self) -> u64 {
        self.acknowledged + self.unacknowledged.len() as u64
    }

    fn post_receive(&mut self, sink: &mut ChunkSink<'_>, frames_received: u64) -> Result<()> {
        let Some(link) = self.link.as_ref().filter(|_| self.is_open()) else { return Ok(()) };
        let memory = match self.receiving {
            Receiving::Header | Receiving::Bytes(_) => return Ok(()),
            Receiving::Nothing => {
                self.receiving = Receiving::Header;
                Segment::from(self.header.as_flattened_mut())
            }
            Receiving::Frames => {
                let [after, id, offset, len] = self.header.map(u64::from_le_bytes);
                if after > frames_received {
                    return Ok(());
                }
                let target = sink.open(id, offset, len, link.capabilities().messages)?;
                let memory = target.memory;
                self.receiving = Receiving::Bytes(target);
                memory
            }
        };
        // SAFETY: the header and the target are kept until the receive completes, or the link is quiet.
        unsafe { self.post(op::id(op::RECV, 0), Op::Recv(&[memory])) };
        Ok(())
    }

    fn received(&mut self, len: usize, sink: &mut ChunkSink<'_>) -> Result<()> {
        match mem::replace(&mut self.receiving, Receiving::Nothing) {
            Receiving::Header if len == size_of::<Header>() => self.receiving = Receiving::Frames,
            Receiving::Header => return Err(Error::violation(format!("a chunk's header has {len} bytes"))),
            Receiving::Bytes(target) => {
                sink.filled(target, len)?;
                self.received += 1;
                sink.outbox.push(self.id, Frame::Ack { chunks: self.received });
            }
            _ => return Err(Code::Internal.because("the transport completed a receive twice")),
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Link::post`].
    unsafe fn post(&mut self, id: u64, op: Op<'_>) {
        if let Some(link) = self.link.as_mut().filter(|_| self.close_reason.is_none())
            // SAFETY: by the caller.
            && let Err(cause) = unsafe { link.post(id, op) }
        {
            self.close(cause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::simulation::stream_link;

    fn chunk_len(rate: f64, senders: usize) -> usize {
        let estimate = Estimate { rate, round_trip: Duration::ZERO };
        Stream::new(0, stream_link(&Default::default()), 1 << 30, Some(estimate)).chunk_len(senders)
    }

    #[test]
    fn chunks_keep_their_length_when_senders_share_a_rate() {
        for senders in [2, 8, 32] {
            assert_eq!(chunk_len(4e8 / senders as f64, senders), chunk_len(4e8, 1));
        }
    }

    #[test]
    fn other_senders_do_not_lengthen_a_chunk_that_is_long_already() {
        assert_eq!(chunk_len(1e9, 32), chunk_len(1e9, 1));
    }

    #[test]
    fn a_slow_stream_among_many_senders_gets_no_chunk_that_would_look_like_a_stall() {
        assert_eq!(chunk_len(1e6, 1000), LEAST_CHUNK);
    }
}
