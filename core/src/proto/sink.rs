//! Where a chunk lands, whichever link brings it.

use tfwire_api::{MemoryKinds, Segment};

use super::fetches::Fetches;
use super::frame::RequestId;
use super::incoming::{ChunkRange, IncomingChunk};
use super::messages::Messages;
use super::outbox::Outbox;
use crate::limits::MAX_CHUNK;
use crate::{Buffer, Error, Pool, Result};

pub(super) struct ChunkSink<'a> {
    pub(super) fetches: &'a mut Fetches,
    pub(super) messages: &'a mut Messages,
    pub(super) outbox: &'a mut Outbox,
    pub(super) pool: &'a Pool,
}

/// A chunk that a link is receiving. Its memory stays valid until the sink has it back, or the link is quiet.
pub(super) struct Target {
    pub(super) memory: Segment,
    owner: Owner,
}

enum Owner {
    Tensor(IncomingChunk),
    Message(ChunkRange),
    /// Its fetch has ended while it was on its way.
    Nobody {
        _scratch: Buffer,
    },
}

impl ChunkSink<'_> {
    /// Finds memory, of a kind that the link `takes`, for a chunk that the peer has announced.
    pub(super) fn open(
        &mut self,
        id: RequestId,
        offset: u64,
        len: u64,
        takes: MemoryKinds,
    ) -> Result<Target> {
        if len == 0 || len > MAX_CHUNK as u64 || offset.checked_add(len).is_none() {
            return Err(Error::violation(format!("it announced a chunk of {len} bytes at {offset}")));
        }
        let range = ChunkRange { id, offset: offset as usize, len: len as usize };
        if let Some(memory) = self.messages.announced(range, self.pool)? {
            return Ok(Target { memory, owner: Owner::Message(range) });
        }
        if let Some((memory, incoming_chunk)) = self.fetches.announced(range, takes)? {
            return Ok(Target { memory, owner: Owner::Tensor(incoming_chunk) });
        }
        let scratch = self.pool.stage(range.len)?;
        Ok(Target { memory: scratch.segment(), owner: Owner::Nobody { _scratch: scratch } })
    }

    /// The link has put `len` bytes there.
    pub(super) fn filled(&mut self, target: Target, len: usize) -> Result<()> {
        if len != target.memory.len {
            return Err(Error::violation(format!("a chunk has the wrong length, {len} bytes")));
        }
        match target.owner {
            Owner::Tensor(incoming_chunk) => self.fetches.filled(incoming_chunk, false, self.outbox),
            Owner::Message(range) => self.fetches.events.extend(self.messages.filled(range)?),
            Owner::Nobody { .. } => {}
        }
        Ok(())
    }

    /// The link has let go of it half filled. The peer will send it again.
    pub(super) fn lost(&mut self, target: Target) {
        match target.owner {
            Owner::Tensor(incoming_chunk) => self.fetches.lost(incoming_chunk.range, self.outbox),
            Owner::Message(range) => self.messages.lost(range),
            Owner::Nobody { .. } => {}
        }
    }
}
