//! The GPU memory that a caller gives a collective.

use std::{fmt, ptr};

use tfwire::api::{MemoryKind, Segment};
use tfwire::{Code, Result};
use tfwire_cuda::{Allocation, ForeignStream, Gpu, GpuEvent};

use crate::Operation;
use crate::collective::Signature;

const NOTHING: Segment = Segment { data: ptr::null_mut(), len: 0, kind: MemoryKind::Cuda };

/// A collective's memory on one NVIDIA GPU, for [`Collective::gpu_tensor`](crate::Collective::gpu_tensor).
pub struct GpuTensors {
    /// It is only read, and a broadcast needs only the root's.
    pub input: Segment,
    /// Where the result goes.
    pub output: GpuOutput,
    /// The work that is on it by now ends before either is touched.
    pub stream: ForeignStream,
    /// It is dropped when the input is no longer read.
    pub owner: Option<Box<dyn Send>>,
}

/// Where a result on a GPU goes.
pub enum GpuOutput {
    /// It may be the input. Any other size than the result's is an error at this rank.
    Memory(Segment),
    /// Called once with the result's shape, on tfwire's thread, when the ranks have been matched. It gives
    /// the address of that much memory, or null. The work that is on the stream by then ends before that is
    /// touched.
    Allocated(Allocate),
}

type Allocate = Box<dyn FnOnce(&[usize]) -> *mut u8 + Send>;

/// [`GpuTensors`] that have been checked.
pub(crate) struct CheckedTensors {
    pub(super) input: Segment,
    pub(super) output: Segment,
    /// There is none while neither has a byte.
    pub(super) gpu: Option<Gpu>,
    /// Behind the caller's work on both.
    pub(super) ready: Option<GpuEvent>,
    allocate: Option<Allocate>,
    stream: ForeignStream,
    _owner: Option<Box<dyn Send>>,
}

impl fmt::Debug for CheckedTensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} to {:?}", self.input, self.output)
    }
}

impl CheckedTensors {
    pub(crate) fn new(
        signature: &Signature,
        GpuTensors { input, output, stream, owner }: GpuTensors,
    ) -> Result<Self> {
        let (output, allocate) = match output {
            GpuOutput::Memory(memory) => (memory, None),
            GpuOutput::Allocated(allocate) => (NOTHING, Some(allocate)),
        };
        let mut placed = Self { input, output, gpu: None, ready: None, allocate, stream, _owner: owner };
        let checked = match signature.operation {
            Operation::Barrier | Operation::Join => Err("it has no tensor to keep on a GPU".into()),
            Operation::AllReduce(_) | Operation::Broadcast { .. } if placed.overlaps() && input != output => {
                Err("its output overlaps its input, and is not the same".into())
            }
            _ => placed.locate(signature),
        };
        checked.map_err(|why| {
            Code::InvalidArgument.because(format!("{:?}, {signature}: {why}", signature.name))
        })?;
        Ok(placed)
    }

    pub(crate) fn input_len(&self) -> usize {
        self.input.len
    }

    pub(super) fn overlaps(&self) -> bool {
        let (input, output) = (self.input.data.addr(), self.output.data.addr());
        input.max(output) < input.saturating_add(self.input.len).min(output.saturating_add(self.output.len))
    }

    /// Makes sure that the output holds a result of this shape.
    pub(super) fn fit(&mut self, signature: &Signature, shape: &[usize], len: usize) -> Result<()> {
        let refuse = |code: Code, why| code.because(format!("{:?}, {signature}: {why}", signature.name));
        let result = || format!("its result, {}{shape:?},", signature.dtype);
        let Some(allocate) = self.allocate.take() else {
            if self.output.len == len {
                return Ok(());
            }
            let why = format!("{} has {len} bytes, and the output given has {}", result(), self.output.len);
            return Err(refuse(Code::InvalidArgument, why));
        };
        self.output = Segment { data: allocate(shape), len, kind: MemoryKind::Cuda };
        if self.output.data.is_null() && len > 0 {
            return Err(refuse(Code::ResourceExhausted, format!("{} does not fit on the GPU", result())));
        }
        self.locate(signature).map_err(|why| refuse(Code::InvalidArgument, why))
    }

    /// Finds the GPU, and marks the stream.
    fn locate(&mut self, signature: &Signature) -> std::result::Result<(), String> {
        for (role, memory) in [("input", self.input), ("output", self.output)] {
            if memory.len == 0 {
                continue;
            }
            let gpu = Allocation::of(memory).map_err(|cause| format!("its {role}: {cause}"))?.gpu;
            if *self.gpu.get_or_insert(gpu) != gpu {
                return Err("its input and its output are on different GPUs".into());
            }
            // A kernel that faults would end the context.
            if !memory.data.addr().is_multiple_of(signature.dtype.size().min(8)) {
                return Err(format!("its {role} is not aligned"));
            }
        }
        if let Some(gpu) = self.gpu {
            self.ready = Some(self.stream.mark(gpu).map_err(|cause| cause.message)?);
        }
        Ok(())
    }
}
