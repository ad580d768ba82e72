//! What waits to be sent. Frames are packed into batches, and go ahead of any chunk not yet posted.

use std::collections::VecDeque;

use bytes::Bytes;
use tfwire_api::{Link, Op, OpId, Segment};

use super::frame::{Frame, RequestId};
use super::stager::{Errand, Stager};
use super::{BATCH, Payload, op};
use crate::{Buffer, Code, Pool, Result};

/// Two keep the link busy. More would only stand between a small tensor and the wire.
const CHUNKS_POSTED: usize = 2;
/// So many come down from a device while those before them are on the wire.
const CHUNKS_STAGED: usize = 2;
/// Each chunk comes with a batch, and two more are for frames alone.
const BATCHES_POSTED: usize = CHUNKS_POSTED + 2;

#[derive(Default)]
pub(super) struct Outbox {
    frames: VecDeque<Queued>,
    /// Each with the frame that announces it. One has no payload while it is being downloaded.
    chunks: VecDeque<(Announcement, Option<Payload>)>,
    /// The place of the first of them, counted from the connection's start.
    first_chunk: u64,
    /// In the order in which they will complete.
    posted: VecDeque<(OpId, Posted)>,
    chunks_posted: usize,
    /// How many of the frames answer requests.
    pub(super) answers: usize,
    serial: u64,
}

type Announcement = (RequestId, Frame<Bytes>);

struct Queued {
    id: RequestId,
    frame: Frame<Bytes>,
    _held: Option<Payload>,
}

/// What a send keeps alive. A tensor goes back to its owner only once the last frame about it has
/// left, because the owner may take that as leave to exit.
enum Posted {
    Batch { _buffer: Buffer, _frames: Vec<Queued> },
    Chunk { _data: Payload },
}

impl Outbox {
    pub(super) fn push(&mut self, id: RequestId, frame: Frame<Bytes>) {
        self.answers += usize::from(frame.is_answer());
        self.frames.push_back(Queued { id, frame, _held: None });
    }

    /// Queues a frame, and keeps `held` until it has left.
    pub(super) fn push_holding(&mut self, id: RequestId, frame: Frame<Bytes>, held: Payload) {
        self.frames.push_back(Queued { id, frame, _held: Some(held) });
    }

    pub(super) fn push_chunk(&mut self, id: RequestId, announcement: Frame<Bytes>, data: Payload) {
        self.chunks.push_back(((id, announcement), Some(data)));
    }

    /// Starts to download those of the next chunks that the link cannot send from where they are.
    pub(super) fn stage_ahead(&mut self, link: &dyn Link, stager: &mut Stager) -> Result<()> {
        for (place, (_, chunk)) in (self.first_chunk..).zip(&mut self.chunks).take(CHUNKS_STAGED) {
            if let Some(data) =
                chunk.take_if(|data| !link.capabilities().messages.contains(data.segment().kind))
            {
                // SAFETY: the payload owns its memory.
                unsafe { stager.download(data.segment(), Errand::Chunk(place, data)) }?;
            }
        }
        Ok(())
    }

    pub(super) fn downloaded(&mut self, place: u64, data: Payload) {
        self.chunks[(place - self.first_chunk) as usize].1 = Some(data);
    }

    /// Takes the next chunk, if the link has room for it and can send it.
    fn next_chunk(&mut self, link: &dyn Link) -> Option<(Announcement, Payload)> {
        let (_, chunk) = self.chunks.front_mut().filter(|_| self.chunks_posted < CHUNKS_POSTED)?;
        let data = chunk.take_if(|data| link.capabilities().messages.contains(data.segment().kind))?;
        let (announcement, _) = self.chunks.pop_front()?;
        self.first_chunk += 1;
        Some((announcement, data))
    }

    /// Posts what there is room for, and says whether that was anything.
    pub(super) fn flush(&mut self, link: &mut dyn Link, pool: &Pool) -> Result<bool> {
        let before = self.serial;
        while self.posted.len() - self.chunks_posted < BATCHES_POSTED {
            let chunk = self.next_chunk(link);
            if chunk.is_none() && self.frames.is_empty() {
                break;
            }
            let (batch, posted) = self.pack(chunk.as_ref().map(|(announcement, _)| announcement), pool)?;
            self.post(link, batch, posted)?;
            if let Some((_, data)) = chunk {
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

    fn pack(&mut self, announce: Option<&Announcement>, pool: &Pool) -> Result<(Segment, Posted)> {
        let reserved = announce.map_or(0, |(_, frame)| frame.encoded_len());
        let mut buffer = pool.stage(BATCH)?;
        let (mut room, mut frames) = (&mut buffer[..], Vec::new());
        while self.frames.front().is_some_and(|next| next.frame.encoded_len() + reserved <= room.len())
            && let Some(next) = self.frames.pop_front()
        {
            next.frame.encode(next.id, &mut room);
            self.answers -= usize::from(next.frame.is_answer());
            frames.push(next);
        }
        if let Some((id, frame)) = announce {
            frame.encode(*id, &mut room);
        }
        let len = BATCH - room.len();
        Ok((buffer.segment().slice(0, len), Posted::Batch { _buffer: buffer, _frames: frames }))
    }

    fn post(&mut self, link: &mut dyn Link, message: Segment, owner: Posted) -> Result<()> {
        self.serial += 1;
        let id = op::id(op::SEND, self.serial);
        self.posted.push_back((id, owner));
        // SAFETY: `posted` owns the memory until the send completes, or the link is quiet.
        Ok(unsafe { link.post(id, Op::Send(&[message])) }?)
    }
}
