//! A tensor that the peer has replied with, and the memory that its bytes pass through.

use std::mem;

use bytes::Bytes;
use tfwire_api::{Capabilities, MemoryKind, Segment};

use super::{Fetch, Fetched, RequestId};
use crate::{Buffer, Code, Pool, Result};

/// Where a chunk lies in its tensor.
#[derive(Clone, Copy)]
pub(super) struct ChunkRange {
    pub(super) id: RequestId,
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// A chunk that a link operation is filling.
pub(super) struct IncomingChunk {
    pub(super) range: ChunkRange,
    /// A host buffer, if the operation cannot write to the device's memory.
    pub(super) bounce: Option<Buffer>,
}

/// What is on its way from host memory to a device.
#[derive(Clone, Copy)]
pub(super) enum Upload {
    Chunk { range: ChunkRange, by_read: bool },
    Whole(RequestId),
}

/// How the bytes are transferred, best first. A refusal moves a tensor on to the next.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum TransferMode {
    Read,
    ReadAndUpload,
    Pull,
}

pub(super) struct IncomingTensor {
    pub(super) fetched: Fetched,
    pub(super) memory: Segment,
    /// The device's memory, if the tensor is to be whole in `fetched` before it goes there.
    device_target: Option<Segment>,
    pub(super) remote_key: Bytes,
    pub(super) mode: TransferMode,
    pub(super) asked: usize,
    /// What the peer may still announce as chunks.
    pub(super) pulled: usize,
    /// Its share of the window.
    pub(super) charged: usize,
    pub(super) landed: usize,
    /// What the peer has yet to send, or to confirm.
    pub(super) outstanding: usize,
    /// The part of `landed` that was read, which counts only once the sender has confirmed it.
    pub(super) read: usize,
}

impl IncomingTensor {
    /// Finds memory for `len` bytes. With `needs_host_copy`, it is the host's even if they go on to a device.
    pub(super) fn new(
        fetch: &Fetch,
        meta: &[u8],
        len: usize,
        needs_host_copy: bool,
        (pool, max_tensor): (&Pool, usize),
    ) -> Result<Self> {
        let too_large = |limit| Code::ResourceExhausted.because(format!("it has {len} bytes, and {limit}"));
        let pooled = |buffer: Buffer, device_target| (buffer.segment(), buffer, device_target);
        let (memory, data, device_target) = match fetch.borrowed {
            _ if len > fetch.most => return Err(too_large(format!("the limit is {}", fetch.most))),
            None if len > max_tensor => {
                return Err(too_large(format!("the limit is {max_tensor} (TFWIRE_MAX_TENSOR)")));
            }
            None => pooled(pool.take(len)?, None),
            Some(memory) if memory.len != len => {
                return Err(Code::InvalidArgument.because(format!("it has {len} bytes, not {}", memory.len)));
            }
            Some(memory) if needs_host_copy && memory.kind != MemoryKind::Host => {
                pooled(pool.stage(len)?, (len > 0).then_some(memory))
            }
            Some(memory) => (memory, Buffer::default(), None),
        };
        let (fetched, remote_key) = (Fetched { meta: Bytes::copy_from_slice(meta), data }, Bytes::new());
        Ok(Self {
            fetched,
            memory,
            device_target,
            remote_key,
            mode: TransferMode::Pull,
            asked: 0,
            pulled: 0,
            charged: 0,
            landed: 0,
            outstanding: len,
            read: 0,
        })
    }

    /// The best mode that is left, of those that the link has.
    pub(super) fn mode_over(&mut self, link: Capabilities) -> TransferMode {
        if self.mode == TransferMode::Read && !link.read.contains(self.memory.kind) {
            self.refused(TransferMode::Read);
        }
        if self.mode == TransferMode::ReadAndUpload && !link.read.contains(MemoryKind::Host) {
            self.refused(TransferMode::ReadAndUpload);
        }
        self.mode
    }

    pub(super) fn refused(&mut self, mode: TransferMode) {
        let is_for_device = self.memory.kind != MemoryKind::Host;
        let next = if mode == TransferMode::Read && is_for_device {
            TransferMode::ReadAndUpload
        } else {
            TransferMode::Pull
        };
        if next > self.mode {
            self.mode = next;
        }
    }

    pub(super) fn place_of(&self, range: ChunkRange) -> Segment {
        self.memory.slice(range.offset, range.len)
    }

    /// The memory for an operation to fill with `range`: its place, or else a buffer.
    pub(super) fn incoming_chunk(
        &self,
        range: ChunkRange,
        in_place: bool,
        pool: &Pool,
    ) -> Result<(Segment, IncomingChunk)> {
        let bounce = (!in_place).then(|| pool.stage_chunk(range.len, self.memory.len)).transpose()?;
        Ok((bounce.as_ref().map_or(self.place_of(range), Buffer::segment), IncomingChunk { range, bounce }))
    }

    /// # Safety
    /// It was made with `needs_host_copy`, and no operation holds its memory.
    pub(super) unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is the fetch's until that completes.
        unsafe { self.memory.as_bytes() }
    }

    /// The whole tensor and its place on a device, if it has yet to go there.
    pub(super) fn take_upload(&mut self) -> Option<(Buffer, Segment)> {
        self.memory = self.device_target.take()?;
        Some((mem::take(&mut self.fetched.data), self.memory))
    }
}
