//! A tensor that has been answered for, and the memory that its bytes pass through.

use std::{mem, slice};

use bytes::Bytes;
use tfwire_api::{Capabilities, MemoryKind, Segment};

use super::{Fetch, Fetched, RequestId};
use crate::{Buffer, Code, Pool, Result};

/// A chunk of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub(super) id: RequestId,
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// A part that a link operation is filling.
pub(super) struct Inbound {
    pub(super) part: Part,
    /// Where it stops on its way to a device whose memory the operation cannot take.
    pub(super) bounce: Option<Buffer>,
}

/// What is on its way from host memory to a device.
#[derive(Clone, Copy)]
pub(super) enum Landing {
    Part { part: Part, by_read: bool },
    Whole(RequestId),
}

/// How the bytes are got, best first. A refusal moves a tensor on to the next.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Way {
    Read,
    ReadAndUpload,
    Pull,
}

pub(super) struct Arriving {
    pub(super) fetched: Fetched,
    pub(super) memory: Segment,
    /// The device's memory, if the tensor is to be whole in `fetched` before it goes there.
    onward: Option<Segment>,
    pub(super) remote_key: Bytes,
    pub(super) way: Way,
    pub(super) asked: usize,
    /// What the peer may still announce as chunks.
    pub(super) pulled: usize,
    /// Its share of the window.
    pub(super) charged: usize,
    pub(super) landed: usize,
    /// What the peer has yet to send, or to confirm.
    pub(super) owed: usize,
    /// The part of `landed` that was read, which counts only once the sender has confirmed it.
    pub(super) read: usize,
}

impl Arriving {
    /// Finds memory for `len` bytes. With `for_the_cpu`, it is the host's even if they go on to a device.
    pub(super) fn new(
        fetch: &Fetch,
        meta: &[u8],
        len: usize,
        for_the_cpu: bool,
        (pool, max_tensor): (&Pool, usize),
    ) -> Result<Self> {
        let too_large = |limit| Code::ResourceExhausted.because(format!("it has {len} bytes, and {limit}"));
        let pooled = |buffer: Buffer, onward| (buffer.segment(), buffer, onward);
        let (memory, data, onward) = match fetch.borrowed {
            _ if len > fetch.most => return Err(too_large(format!("the limit is {}", fetch.most))),
            None if len > max_tensor => {
                return Err(too_large(format!("the limit is {max_tensor} (TFWIRE_MAX_TENSOR)")));
            }
            None => pooled(pool.take(len)?, None),
            Some(memory) if memory.len != len => {
                return Err(Code::InvalidArgument.because(format!("it has {len} bytes, not {}", memory.len)));
            }
            Some(memory) if for_the_cpu && memory.kind != MemoryKind::Host => {
                pooled(pool.stage(len)?, (len > 0).then_some(memory))
            }
            Some(memory) => (memory, Buffer::default(), None),
        };
        let (fetched, remote_key) = (Fetched { meta: Bytes::copy_from_slice(meta), data }, Bytes::new());
        Ok(Self {
            fetched,
            memory,
            onward,
            remote_key,
            way: Way::Pull,
            asked: 0,
            pulled: 0,
            charged: 0,
            landed: 0,
            owed: len,
            read: 0,
        })
    }

    /// The best way that is left, of those that the link has.
    pub(super) fn way_over(&mut self, link: Capabilities) -> Way {
        if self.way == Way::Read && !link.read.contains(self.memory.kind) {
            self.refused(Way::Read);
        }
        if self.way == Way::ReadAndUpload && !link.read.contains(MemoryKind::Host) {
            self.refused(Way::ReadAndUpload);
        }
        self.way
    }

    pub(super) fn refused(&mut self, way: Way) {
        let is_for_device = self.memory.kind != MemoryKind::Host;
        let next = if way == Way::Read && is_for_device { Way::ReadAndUpload } else { Way::Pull };
        if next > self.way {
            self.way = next;
        }
    }

    pub(super) fn place_of(&self, part: Part) -> Segment {
        self.memory.slice(part.offset, part.len)
    }

    /// The memory for an operation to fill with `part`: its place, or else a buffer.
    pub(super) fn inbound(&self, part: Part, in_place: bool, pool: &Pool) -> Result<(Segment, Inbound)> {
        let bounce = (!in_place).then(|| pool.stage_part(part.len, self.memory.len)).transpose()?;
        Ok((bounce.as_ref().map_or(self.place_of(part), Buffer::segment), Inbound { part, bounce }))
    }

    /// # Safety
    /// It was made `for_the_cpu`, and no operation holds its memory.
    pub(super) unsafe fn bytes(&self) -> &[u8] {
        match self.memory {
            Segment { len: 0, .. } => &[],
            // SAFETY: the memory is the fetch's until that completes.
            Segment { data, len, .. } => unsafe { slice::from_raw_parts(data, len) },
        }
    }

    /// The whole tensor and its place on a device, if it has yet to go there.
    pub(super) fn take_onward(&mut self) -> Option<(Buffer, Segment)> {
        self.memory = self.onward.take()?;
        Some((mem::take(&mut self.fetched.data), self.memory))
    }
}
