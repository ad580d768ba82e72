//! The bulk data that waits for a link. Transfers take turns, so that a huge one starves no other.

use std::collections::VecDeque;

use tfwire_api::MemoryKinds;

use super::Payload;
use super::frame::RequestId;
use super::stager::{CopyPurpose, Stager};
use crate::Result;

/// This many chunks are copied from a device while those before them are on the wire.
const CHUNKS_STAGED: usize = 2;

/// Some bytes of a tensor or a message. It says where they belong, so chunks may arrive in any order.
pub(super) struct Chunk {
    pub(super) id: RequestId,
    pub(super) offset: usize,
    pub(super) data: Payload,
    /// How many frames the peer must have handled to know of `id`.
    pub(super) after: u64,
    /// Whether `data` is a copy of a device's memory.
    is_staged: bool,
}

impl Chunk {
    pub(super) fn new(id: RequestId, offset: usize, data: Payload, after: u64) -> Self {
        Self { id, offset, data, after, is_staged: false }
    }
}

pub(super) struct Backlog {
    ready: Queue,
    /// What the link cannot send from where it is.
    on_device: Queue,
    downloads: usize,
    /// The bytes that have ever been added.
    pub(super) added: u64,
}

struct Queue {
    chunks: VecDeque<Chunk>,
    /// The bytes of a turn.
    quantum: usize,
    /// What the first has had of its turn.
    served: usize,
}

impl Backlog {
    pub(super) fn new(quantum: usize) -> Self {
        let queue = || Queue { chunks: VecDeque::new(), quantum, served: 0 };
        Self { ready: queue(), on_device: queue(), downloads: 0, added: 0 }
    }

    /// `takes` is the memory that the link can send from.
    pub(super) fn push(&mut self, chunk: Chunk, takes: MemoryKinds) {
        self.added += chunk.data.len() as u64;
        let is_ready = takes.contains(chunk.data.segment().kind);
        let queue = if is_ready { &mut self.ready } else { &mut self.on_device };
        queue.chunks.push_back(chunk);
    }

    /// Puts a chunk that was lost ahead of all others.
    pub(super) fn retry(&mut self, chunk: Chunk) {
        self.ready.chunks.push_front(chunk);
    }

    pub(super) fn cancel(&mut self, id: RequestId) {
        self.ready.chunks.retain(|chunk| chunk.id != id);
        self.on_device.chunks.retain(|chunk| chunk.id != id);
    }

    pub(super) fn len(&self) -> usize {
        self.ready.chunks.len() + self.on_device.chunks.len()
    }

    /// What the next chunk will be cut from.
    pub(super) fn front(&self) -> Option<&Chunk> {
        self.ready.chunks.front()
    }

    /// The next chunk, of at most `most` bytes.
    pub(super) fn pop(&mut self, most: usize) -> Option<Chunk> {
        self.ready.pop(most)
    }

    /// Starts to download the next chunks that are on a device.
    pub(super) fn stage_ahead(&mut self, stager: &mut Stager) -> Result<()> {
        if self.on_device.chunks.is_empty() {
            return Ok(());
        }
        let downloaded = self.ready.chunks.iter().filter(|chunk| chunk.is_staged).count();
        while self.downloads + downloaded < CHUNKS_STAGED
            && let Some(chunk) = self.on_device.pop(usize::MAX)
        {
            self.downloads += 1;
            // SAFETY: the chunk owns its memory.
            unsafe { stager.download(chunk.data.segment(), CopyPurpose::Chunk(chunk)) }?;
        }
        Ok(())
    }

    pub(super) fn downloaded(&mut self, chunk: Chunk, copy: impl AsRef<[u8]> + Send + 'static) {
        self.downloads -= 1;
        self.ready.chunks.push_back(Chunk { data: chunk.data.copied_to(copy), is_staged: true, ..chunk });
    }
}

impl Queue {
    fn pop(&mut self, most: usize) -> Option<Chunk> {
        let (first, len) = (self.chunks.front_mut()?, most.min(self.quantum));
        if first.data.len() <= len {
            self.served = 0;
            return self.chunks.pop_front();
        }
        let chunk = Chunk { data: first.data.slice(0, len), ..*first };
        first.data = first.data.slice(len, first.data.len() - len);
        first.offset += len;
        self.served += len;
        if self.served >= self.quantum {
            self.served = 0;
            self.chunks.rotate_left(1);
        }
        Some(chunk)
    }
}
