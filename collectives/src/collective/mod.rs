//! What a rank asks of its group, and what it gets.

pub(crate) mod agreement;
mod done;

pub(crate) use self::done::Done;
use std::sync::Mutex;
use std::{fmt, mem};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tfwire::api::{MemoryKind, Segment};
use tfwire::{Buffer, Bytes, Code, Result};
use twox_hash::XxHash3_64;

use crate::gpu::{CheckedTensors, GpuTensors};
use crate::network::Header;
use crate::network::control::Occurrence;
use crate::{DType, Rank, Reduction};

/// So that an error can show several.
const MAX_NAME: usize = 4096;
/// TensorFlow's own limit.
const MAX_DIMENSIONS: usize = 254;

/// What the ranks do with their tensors. A row is a slice along the first dimension.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// Every rank gets the reduction of all the tensors.
    AllReduce(Reduction),
    /// Each rank gets its share of the reduction's rows. The first ranks get one more, if need be.
    ReduceScatter(Reduction),
    /// Every rank gets the rows of all, in the order of the ranks. Their numbers may differ.
    AllGather,
    /// Every rank gets the root's tensor. The others need to give only its type and shape.
    Broadcast {
        /// It is enough for the root itself to know.
        root: Option<i64>,
    },
    /// Each rank deals its rows out to the ranks, and gets theirs in the order of the ranks.
    AllToAll {
        /// How many rows go to each rank, if not equally many.
        splits: Option<Vec<i64>>,
    },
    /// Waits for the other ranks.
    Barrier,
    /// Lets the others go on without this rank until all have joined, whatever the name.
    ///
    /// The outcome is an int32 scalar: the rank that joined last, which has missed nothing.
    Join,
}

impl Operation {
    /// Such as `allreduce`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce(_) => "allreduce",
            Self::ReduceScatter(_) => "reducescatter",
            Self::AllGather => "allgather",
            Self::Broadcast { .. } => "broadcast",
            Self::AllToAll { .. } => "alltoall",
            Self::Barrier => "barrier",
            Self::Join => "join",
        }
    }
}

impl fmt::Display for Operation {
    /// Shows what the ranks must agree on.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(reduction) | Self::ReduceScatter(reduction) => {
                write!(f, "{} ({reduction})", self.name())
            }
            _ => f.write_str(self.name()),
        }
    }
}

/// A collective without its data: what the coordinator sees.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub(crate) name: String,
    pub(crate) operation: Operation,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) is_blocking: bool,
    pub(crate) is_on_gpu: bool,
}

impl Signature {
    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub(crate) fn row_len(&self) -> usize {
        self.shape.iter().skip(1).product::<usize>() * self.dtype.size()
    }

    pub(crate) fn len(&self) -> usize {
        self.rows() * self.row_len()
    }

    /// What errors call it.
    pub(crate) fn label(&self) -> String {
        if self.operation == Operation::Join { "join".into() } else { format!("{:?}", self.name) }
    }

    pub(crate) fn name_hash(&self) -> u64 {
        XxHash3_64::oneshot(self.name.as_bytes())
    }

    /// Of all that the ranks must agree on, and of the occurrence.
    pub(crate) fn match_hash(&self, occurrence: Occurrence) -> u64 {
        let (kind, skipped_dimensions) = match self.operation {
            Operation::AllReduce(reduction) => (0x10 + reduction as u64, 0),
            Operation::ReduceScatter(reduction) => (0x20 + reduction as u64, 0),
            Operation::AllGather => (1, 1),
            Operation::AllToAll { .. } => (2, 1),
            Operation::Broadcast { .. } => (3, 0),
            Operation::Barrier => (4, 0),
            Operation::Join => (5, 0),
        };
        let mut words =
            SmallVec::<[u64; 12]>::from_slice(&[occurrence.name, occurrence.number, kind, self.dtype as u64]);
        words.extend(self.shape.iter().skip(skipped_dimensions).map(|&size| size as u64));
        XxHash3_64::oneshot(bytemuck::cast_slice(&words))
    }

    /// Its shape, with another number of rows.
    pub(crate) fn shape_with(&self, rows: usize) -> Vec<usize> {
        [&[rows], self.shape.get(1..).unwrap_or_default()].concat()
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operation {
            Operation::Barrier | Operation::Join => self.operation.fmt(f),
            _ => write!(f, "{} of {}{:?}", self.operation, self.dtype, self.shape),
        }
    }
}

/// One rank's part in an operation.
#[derive(Debug)]
pub struct Collective {
    pub(crate) signature: Signature,
    pub(crate) data: Bytes,
    /// Where the result goes, if not into the pool.
    pub(crate) output: Option<Segment>,
    /// Whether its memory is the caller's again as soon as it completes.
    pub(crate) is_borrowed: bool,
    /// In place of `data` and `output`, until it is launched. The lock only keeps a collective `Sync`.
    pub(crate) on_gpu: Option<Box<Mutex<CheckedTensors>>>,
    /// For a collective on the host that serves one on a GPU.
    pub(crate) matched: Option<Box<Matched>>,
}

/// How to run a collective that the ranks have agreed on already.
#[derive(Debug)]
pub(crate) struct Matched {
    pub(crate) header: Header,
    /// Ranks that have joined, and so take no part.
    pub(crate) absent: Vec<Rank>,
}

impl Collective {
    /// It is matched with the other ranks' collectives of this name: each rank's oldest first.
    pub fn new(name: impl Into<String>, operation: Operation) -> Self {
        let (name, dtype, shape) = (name.into(), DType::U8, vec![0]);
        let signature = Signature { name, operation, dtype, shape, is_blocking: false, is_on_gpu: false };
        Self { signature, data: Bytes::new(), output: None, is_borrowed: false, on_gpu: None, matched: None }
    }

    /// Gives it a tensor, in row-major order. `data` is only read; to lend it, use [`tfwire::lend`].
    pub fn tensor(self, dtype: DType, shape: impl Into<Vec<usize>>, data: impl Into<Bytes>) -> Self {
        Self {
            signature: Signature { dtype, shape: shape.into(), ..self.signature },
            data: data.into(),
            ..self
        }
    }

    /// As [`tensor`](Self::tensor), with memory that stays the caller's.
    ///
    /// Even after a failure, the collective then completes only once no transport can touch that.
    ///
    /// # Safety
    /// `data` is readable host memory, and is left alone until the collective completes.
    pub unsafe fn borrowed_tensor(self, dtype: DType, shape: impl Into<Vec<usize>>, data: Segment) -> Self {
        // SAFETY: by the caller. The collective is dropped before it completes.
        let data = unsafe { data.as_bytes() };
        Self { is_borrowed: true, ..self.tensor(dtype, shape, Bytes::from_static(data)) }
    }

    /// Has the result go to `output`, which may be the input, and leaves [`Outcome::data`] empty.
    ///
    /// An output of another size than the result is an error at this rank. After a failure its contents are
    /// unspecified, unless the collective was cancelled or the ranks disagreed: then it is untouched.
    ///
    /// # Safety
    /// `output` is writable host memory, and is left alone until the collective completes.
    pub unsafe fn into_memory(self, output: Segment) -> Self {
        Self { output: Some(output), is_borrowed: true, ..self }
    }

    /// Gives it a tensor and an output on a GPU, and leaves [`Outcome::data`] empty. The result is complete,
    /// for every stream, when the collective is. Other ranks may have theirs in host memory.
    ///
    /// # Safety
    /// The memory stays valid, and is left alone by work that is not on the stream yet, until the collective
    /// completes. So does the stream, if the output is [allocated](crate::GpuOutput::Allocated).
    pub unsafe fn gpu_tensor(
        self,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        tensors: GpuTensors,
    ) -> Result<Self> {
        let signature = Signature { dtype, shape: shape.into(), is_on_gpu: true, ..self.signature };
        let on_gpu = Some(Box::new(Mutex::new(CheckedTensors::new(&signature, tensors)?)));
        Ok(Self { signature, data: Bytes::new(), output: None, is_borrowed: true, on_gpu, matched: None })
    }

    /// Says that this rank will start nothing else until it ends. If all ranks say so of different
    /// names, they are told within seconds.
    pub fn blocking(self) -> Self {
        Self { signature: Signature { is_blocking: true, ..self.signature }, ..self }
    }

    /// For one that has ended, and is only left to be dropped.
    pub(crate) fn take_signature(&mut self) -> Signature {
        let Signature { name, operation, dtype, shape, is_blocking, is_on_gpu } = &mut self.signature;
        let operation = mem::replace(operation, Operation::Barrier);
        Signature {
            name: mem::take(name),
            operation,
            dtype: *dtype,
            shape: mem::take(shape),
            is_blocking: *is_blocking,
            is_on_gpu: *is_on_gpu,
        }
    }

    /// Whether a schedule can work on input and output as one.
    pub(crate) fn is_in_place(&self) -> bool {
        matches!(self.signature.operation, Operation::AllReduce(_) | Operation::Broadcast { .. })
            && self.output == Some(self.data[..].into())
    }

    /// Whether the output overlaps the input in any other way.
    pub(crate) fn needs_a_copy(&self) -> bool {
        let input = self.data.as_ptr_range();
        let overlaps =
            |it: Segment| input.start < it.data.wrapping_add(it.len) && it.data.cast_const() < input.end;
        self.output.is_some_and(overlaps) && !self.is_in_place()
    }

    /// What only this rank can check. The coordinator checks the rest, so that all ranks get the error.
    pub(crate) fn check(&self, rank: usize) -> Result<()> {
        let Self { signature, data, output, on_gpu, .. } = self;
        let len = on_gpu.as_ref().and_then(|it| it.lock().ok()).map_or(data.len(), |it| it.input_len());
        // Without the zeros, so that no product of some dimensions overflows either.
        let room = signature
            .shape
            .iter()
            .try_fold(signature.dtype.size(), |len, &size| len.checked_mul(size.max(1)));
        let only_receives =
            matches!(signature.operation, Operation::Broadcast { root } if root != Some(rank as i64));
        let problem = if signature.name.len() > MAX_NAME {
            format!("a collective's name has {} bytes, and the limit is {MAX_NAME}", signature.name.len())
        } else if signature.shape.len() > MAX_DIMENSIONS {
            format!(
                "{:?} has {} dimensions, and the limit is {MAX_DIMENSIONS}",
                signature.name,
                signature.shape.len()
            )
        } else if room.is_none_or(|room| room > isize::MAX as usize) {
            format!("{:?}, {signature}, is too large", signature.name)
        } else if len != signature.len() && !only_receives {
            format!("{:?}, {signature}, has {len} bytes and not {}", signature.name, signature.len())
        } else if output.is_some_and(|it| {
            it.kind != MemoryKind::Host || signature.operation == Operation::Join || signature.is_on_gpu
        }) {
            format!("{:?}, {signature}, cannot put its result in that output", signature.name)
        } else {
            return Ok(());
        };
        Err(Code::InvalidArgument.because(problem))
    }
}

/// A collective that has been started, for [`Group::cancel`](crate::Group::cancel).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CollectiveId(pub u64);

/// The result of a collective.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The tensor, of the type that was given. Empty if it went [into the caller's
    /// memory](Collective::into_memory).
    pub data: Buffer,
    /// Its shape.
    pub shape: Vec<usize>,
    /// For each rank: after an all-gather or an all-to-all, the rows that came from it; after a join,
    /// the collectives that it has missed.
    pub counts: Vec<usize>,
}
