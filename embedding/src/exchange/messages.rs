//! The buffer of an all-to-all: a message for each rank, or from each. Any message may be an error instead.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::support::codec::{encode_into, encoded_len};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tfwire::{ALIGNMENT, Buffer, Code, Error, Pool, Result};
use tfwire_collectives::{Collective, DType, Operation, Outcome};

/// Messages are padded to multiples of this, so that the vectors in them are aligned. The first holds the
/// header.
const UNIT: usize = ALIGNMENT;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// Zero, or the code of the error whose message is the contents.
    code: u64,
    len: u64,
}

pub(crate) struct Messages {
    buffer: Buffer,
    contents: Vec<Range<usize>>,
}

impl Messages {
    /// Messages with contents of these lengths, which are yet to be written.
    pub(crate) fn new(pool: &Pool, lens: impl Iterator<Item = usize>) -> Result<Self> {
        Self::with_code(pool, 0, lens)
    }

    pub(crate) fn of(pool: &Pool, messages: impl Iterator<Item = impl Serialize>) -> Result<Self> {
        let contents: Vec<_> = messages.collect();
        let lens = contents.iter().map(encoded_len).collect::<Result<Vec<_>>>()?;
        let mut messages = Self::new(pool, lens.into_iter())?;
        for (rank, content) in contents.iter().enumerate() {
            encode_into(content, messages.get_mut(rank))?;
        }
        Ok(messages)
    }

    /// The same error for every rank.
    pub(crate) fn of_error(pool: &Pool, error: &Error, ranks: usize) -> Result<Self> {
        let message = error.message.as_bytes();
        let mut messages = Self::with_code(pool, error.code as u64, (0..ranks).map(|_| message.len()))?;
        for rank in 0..ranks {
            messages.get_mut(rank).copy_from_slice(message);
        }
        Ok(messages)
    }

    fn with_code(pool: &Pool, code: u64, lens: impl Iterator<Item = usize>) -> Result<Self> {
        let (mut contents, mut end) = (Vec::new(), 0);
        for len in lens {
            contents.push(end + UNIT..end + UNIT + len);
            end += UNIT + len.next_multiple_of(UNIT);
        }
        let mut buffer = pool.take(end)?;
        for range in &contents {
            // Zero the padding, since the pool's memory holds other tensors, which must not be sent.
            buffer[range.start - UNIT..range.start].fill(0);
            buffer[range.end..range.end.next_multiple_of(UNIT)].fill(0);
            let header = Header { code, len: range.len() as u64 };
            buffer[range.start - UNIT..][..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
        }
        Ok(Self { buffer, contents })
    }

    pub(crate) fn into_collective(self, name: String) -> Collective {
        let splits = self.contents.iter().map(|range| 1 + range.len().div_ceil(UNIT) as i64).collect();
        let shape = [self.buffer.len() / UNIT, UNIT];
        let data = tfwire::Bytes::from_owner(self.buffer);
        Collective::new(name, Operation::AllToAll { splits: Some(splits) }).tensor(DType::U8, shape, data)
    }

    /// The messages received, or else the error of the first rank that sent one.
    pub(crate) fn open(Outcome { data: buffer, counts, .. }: Outcome) -> Result<Self> {
        let (mut contents, mut start) = (Vec::new(), 0);
        for (rank, units) in counts.into_iter().enumerate() {
            let foreign = || {
                Code::FailedPrecondition
                    .because(format!("rank {rank} sent a message that is not part of this call"))
            };
            let room = units.checked_sub(1).ok_or_else(foreign)? * UNIT;
            let Header { code, len } = bytemuck::pod_read_unaligned(&buffer[start..][..size_of::<Header>()]);
            let len = usize::try_from(len).ok().filter(|&len| len <= room).ok_or_else(foreign)?;
            let range = start + UNIT..start + UNIT + len;
            if code != 0 {
                let message = String::from_utf8_lossy(&buffer[range]);
                return Err(Code::from_grpc(code as u32).because(format!("{message} (at rank {rank})")));
            }
            contents.push(range);
            start += UNIT + room;
        }
        Ok(Self { buffer, contents })
    }

    pub(crate) fn get(&self, rank: usize) -> &[u8] {
        &self.buffer[self.contents[rank].clone()]
    }

    pub(crate) fn get_mut(&mut self, rank: usize) -> &mut [u8] {
        &mut self.buffer[self.contents[rank].clone()]
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let decode = |rank| {
            postcard::from_bytes(self.get(rank)).map_err(|cause| {
                Code::FailedPrecondition.because(format!("cannot read what rank {rank} has sent: {cause}"))
            })
        };
        (0..self.contents.len()).map(decode).collect()
    }
}
