//! A message for each rank, or from each, in one buffer. Any of them may be an error instead.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use postcard::ser_flavors::Size;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tfwire::{ALIGNMENT, Buffer, Code, Error, Pool, Result};
use tfwire_collectives::{Collective, DType, Operation, Outcome};

/// Messages are whole blocks, so that the vectors in them are aligned. The first has the label.
const BLOCK: usize = ALIGNMENT;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Label {
    /// Zero, or the code of the error whose message is the contents.
    code: u64,
    len: u64,
}

pub(crate) struct Messages {
    buffer: Buffer,
    contents: Vec<Range<usize>>,
}

impl Messages {
    /// With contents of these lengths, which are yet to be written.
    pub(crate) fn new(pool: &Pool, lens: impl Iterator<Item = usize>) -> Result<Self> {
        Self::labelled(pool, 0, lens)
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
        let mut messages = Self::labelled(pool, error.code as u64, (0..ranks).map(|_| message.len()))?;
        (0..ranks).for_each(|rank| messages.get_mut(rank).copy_from_slice(message));
        Ok(messages)
    }

    fn labelled(pool: &Pool, code: u64, lens: impl Iterator<Item = usize>) -> Result<Self> {
        let (mut contents, mut end) = (Vec::new(), 0);
        for len in lens {
            contents.push(end + BLOCK..end + BLOCK + len);
            end += BLOCK + len.next_multiple_of(BLOCK);
        }
        let mut buffer = pool.take(end)?;
        for range in &contents {
            // The pool's memory holds other tensors, which are not to be sent along.
            buffer[range.start - BLOCK..range.start].fill(0);
            buffer[range.end..range.end.next_multiple_of(BLOCK)].fill(0);
            let label = Label { code, len: range.len() as u64 };
            buffer[range.start - BLOCK..][..size_of::<Label>()].copy_from_slice(bytemuck::bytes_of(&label));
        }
        Ok(Self { buffer, contents })
    }

    pub(crate) fn into_collective(self, name: String) -> Collective {
        let splits = self.contents.iter().map(|range| 1 + range.len().div_ceil(BLOCK) as i64).collect();
        let shape = [self.buffer.len() / BLOCK, BLOCK];
        let data = tfwire::Bytes::from_owner(self.buffer);
        Collective::new(name, Operation::AllToAll { splits: Some(splits) }).tensor(DType::U8, shape, data)
    }

    /// What has come, or else the error of the first rank that sent one.
    pub(crate) fn open(Outcome { data: buffer, counts, .. }: Outcome) -> Result<Self> {
        let (mut contents, mut start) = (Vec::new(), 0);
        for (rank, blocks) in counts.into_iter().enumerate() {
            let foreign = || Code::FailedPrecondition.because(format!("rank {rank} does something else"));
            let room = blocks.checked_sub(1).ok_or_else(foreign)? * BLOCK;
            let Label { code, len } = bytemuck::pod_read_unaligned(&buffer[start..][..size_of::<Label>()]);
            let len = usize::try_from(len).ok().filter(|&len| len <= room).ok_or_else(foreign)?;
            let range = start + BLOCK..start + BLOCK + len;
            if code != 0 {
                let message = String::from_utf8_lossy(&buffer[range]);
                return Err(Code::from_grpc(code as u32).because(format!("{message} (at rank {rank})")));
            }
            contents.push(range);
            start += BLOCK + room;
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

pub(crate) fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_extend(message, Vec::with_capacity(encoded_len(message)?)).map_err(unencodable)
}

pub(crate) fn encoded_len(message: &impl Serialize) -> Result<usize> {
    postcard::serialize_with_flavor(message, Size::default()).map_err(unencodable)
}

pub(crate) fn encode_into(message: &impl Serialize, out: &mut [u8]) -> Result<()> {
    postcard::to_slice(message, out).map(drop).map_err(unencodable)
}

fn unencodable(cause: postcard::Error) -> Error {
    Code::Internal.because(cause.to_string())
}
