//! What waits for the main link. Frames are packed into batches, and go ahead of any chunk not yet posted.

use std::collections::VecDeque;

use bytes::Bytes;
use tfwire_api::{Link, Op, OpId, Segment};

use super::backlog::{Backlog, Chunk};
use super::frame::{CHUNK_FRAME, Frame, RequestId};
use super::{BATCH, Payload, op};
use crate::{Buffer, Code, Pool, Result};

/// Two keep a link busy. More would only stand between a small tensor and the wire.
pub(super) const CHUNKS_POSTED: usize = 2;
/// Each chunk comes with a batch, and two more are for frames alone.
const BATCHES_POSTED: usize = CHUNKS_POSTED + 2;

pub(super) struct Outbox {
    frames: VecDeque<Queued>,
    /// Since the connection's start.
    frames_queued: u64,
    pub(super) backlog: Backlog,
    /// In the order in which they will complete.
    posted: VecDeque<(OpId, Posted)>,
    chunks_posted: usize,
    /// How many of the frames answer requests.
    pub(super) answers: usize,
    serial: u64,
}

struct Queued {
    id: RequestId,
    frame: Frame<Bytes>,
    _held: Option<Payload>,
}

/// What a send keeps alive. A tensor goes back to its owner only once the last frame about it has
/// left, because the owner may exit as soon as it has it back.
enum Posted {
    Batch { _buffer: Buffer, _frames: Vec<Queued> },
    Chunk { _data: Payload },
}

impl Outbox {
    /// `chunk` is the most bytes in one.
    pub(super) fn new(chunk: usize) -> Self {
        let (frames, posted, backlog) = (VecDeque::new(), VecDeque::new(), Backlog::new(chunk));
        Self { frames, frames_queued: 0, backlog, posted, chunks_posted: 0, answers: 0, serial: 0 }
    }

    pub(super) fn push(&mut self, id: RequestId, frame: Frame<Bytes>) {
        self.queue(Queued { id, frame, _held: None });
    }

    /// Queues a frame, and keeps `held` until it has left.
    pub(super) fn push_holding(&mut self, id: RequestId, frame: Frame<Bytes>, held: Payload) {
        self.queue(Queued { id, frame, _held: Some(held) });
    }

    /// Queues bulk data, which the peer will handle after the frames that have been queued so far.
    pub(super) fn push_data(&mut self, id: RequestId, offset: usize, data: Payload, link: &dyn Link) {
        self.backlog.push(Chunk::new(id, offset, data, self.frames_queued), link.capabilities().messages);
    }

    pub(super) fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    pub(super) fn is_sending_chunks(&self) -> bool {
        self.chunks_posted > 0
    }

    /// Posts what there is room for, and says whether that was anything. Bulk data goes only as far as
    /// `budget` covers it.
    pub(super) fn flush(&mut self, link: &mut dyn Link, pool: &Pool, budget: &mut usize) -> Result<bool> {
        let before = self.serial;
        while self.posted.len() - self.chunks_posted < BATCHES_POSTED {
            let has_chunk = self.chunks_posted < CHUNKS_POSTED
                && self.backlog.front().is_some_and(|next| next.data.len() <= *budget);
            if !has_chunk && self.frames.is_empty() {
                break;
            }
            let mut buffer = pool.stage(BATCH)?;
            let mut room = &mut buffer[..];
            let frames = self.pack(&mut room);
            let chunk = if has_chunk { self.next_chunk(link) } else { None };
            if let Some(Chunk { id, offset, data, .. }) = &chunk {
                Frame::<Bytes>::Chunk { offset: *offset as u64, len: data.len() as u64 }
                    .encode(*id, &mut room);
            }
            let len = BATCH - room.len();
            self.post(
                link,
                buffer.segment().slice(0, len),
                Posted::Batch { _buffer: buffer, _frames: frames },
            )?;
            if let Some(Chunk { data, .. }) = chunk {
                *budget -= data.len();
                self.chunks_posted += 1;
                self.post(link, data.segment(), Posted::Chunk { _data: data })?;
            }
        }
        Ok(self.serial != before)
    }

    pub(super) fn sent(&mut self, op: OpId) -> Result<()> {
        if self.posted.front().is_none_or(|&(oldest, _)| oldest != op) {
            return Err(Code::Internal.because("the transport completed a send out of order"));
        }
        if let Some((_, Posted::Chunk { .. })) = self.posted.pop_front() {
            self.chunks_posted -= 1;
        }
        Ok(())
    }

    fn queue(&mut self, queued: Queued) {
        self.answers += usize::from(queued.frame.is_answer());
        self.frames_queued += 1;
        self.frames.push_back(queued);
    }

    /// Writes as many frames as leave room to announce a chunk.
    fn pack(&mut self, room: &mut &mut [u8]) -> Vec<Queued> {
        let mut frames = Vec::new();
        while self.frames.front().is_some_and(|next| next.frame.encoded_len() + CHUNK_FRAME <= room.len())
            && let Some(next) = self.frames.pop_front()
        {
            next.frame.encode(next.id, room);
            self.answers -= usize::from(next.frame.is_answer());
            frames.push(next);
        }
        frames
    }

    /// There is none while a frame that it must follow is still queued.
    fn next_chunk(&mut self, link: &dyn Link) -> Option<Chunk> {
        let frames_packed = self.frames_queued - self.frames.len() as u64;
        if self.backlog.front()?.after > frames_packed {
            return None;
        }
        self.backlog.pop(link.capabilities().max_len)
    }

    fn post(&mut self, link: &mut dyn Link, message: Segment, owner: Posted) -> Result<()> {
        self.serial += 1;
        let id = op::id(op::SEND, self.serial);
        self.posted.push_back((id, owner));
        // SAFETY: `posted` owns the memory until the send completes, or the link is quiet.
        Ok(unsafe { link.post(id, Op::Send(&[message])) }?)
    }
}
