//! A communicator that never blocks, so that its one thread can always abort it.

use std::ffi::c_int;
use std::ptr;

use tfwire_api::{ErrorKind, Result, Segment};

use super::{Nccl, sys};
use crate::{Gpu, GpuStream};

/// The release whose `ncclConfig_t` ended with `blocking`.
const CONFIG_VERSION: u32 = 21400;

/// The types that NCCL reduces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
#[repr(u32)]
#[non_exhaustive]
pub enum Number {
    I8 = sys::ncclInt8,
    U8 = sys::ncclUint8,
    I32 = sys::ncclInt32,
    U32 = sys::ncclUint32,
    I64 = sys::ncclInt64,
    U64 = sys::ncclUint64,
    F16 = sys::ncclFloat16,
    BF16 = sys::ncclBfloat16,
    F32 = sys::ncclFloat32,
    F64 = sys::ncclFloat64,
}

/// How it reduces them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
#[repr(u32)]
#[non_exhaustive]
pub enum Operator {
    Sum = sys::ncclSum,
    Product = sys::ncclProd,
    Max = sys::ncclMax,
    Min = sys::ncclMin,
    Average = sys::ncclAvg,
}

/// A reduction of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic(pub Number, pub Operator);

impl Arithmetic {
    fn count(self, memory: Segment) -> usize {
        let size = match self.0 {
            Number::I8 | Number::U8 => 1,
            Number::F16 | Number::BF16 => 2,
            Number::I32 | Number::U32 | Number::F32 => 4,
            Number::I64 | Number::U64 | Number::F64 => 8,
        };
        memory.len / size
    }
}

/// One call of NCCL's. What does not reduce moves bytes.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is the function of that name")]
#[non_exhaustive]
pub enum Step {
    AllReduce { input: Segment, output: Segment, how: Arithmetic },
    ReduceScatter { input: Segment, output: Segment, how: Arithmetic },
    Reduce { input: Segment, output: Segment, how: Arithmetic, root: usize },
    Broadcast { input: Segment, output: Segment, root: usize },
    AllGather { input: Segment, output: Segment },
    Send { input: Segment, to: usize },
    Receive { output: Segment, from: usize },
}

/// One rank's handle, with the stream that its kernels run on. Dropping it aborts them, and waits for that.
pub struct Communicator {
    nccl: Nccl,
    handle: sys::ncclComm_t,
    stream: GpuStream,
}

impl Communicator {
    /// Starts to join the communicator `id`. Wait until it [is ready](Self::is_ready).
    pub fn join(nccl: Nccl, gpu: Gpu, id: &[u8], rank: usize, size: usize) -> Result<Self> {
        let internal =
            id.try_into().map_err(|_| ErrorKind::Broken.because("NCCL's id has the wrong size"))?;
        let mut config = sys::ncclConfig_t {
            size: size_of::<sys::ncclConfig_t>(),
            magic: sys::NCCL_API_MAGIC,
            version: CONFIG_VERSION,
            blocking: 0,
            cgaClusterSize: sys::NCCL_CONFIG_UNDEF_INT,
        };
        let mut this = Self { nccl, handle: ptr::null_mut(), stream: GpuStream::new(gpu)? };
        // NCCL takes the device of the current context.
        let (_entered, init) = (gpu.enter()?, this.nccl.functions.ncclCommInitRankConfig);
        let (id, rank, size) = (sys::ncclUniqueId { internal }, rank as c_int, size as c_int);
        // SAFETY: the output pointer is valid, and the configuration is as long as it says.
        let started = unsafe { init(&mut this.handle, size, id, rank, &mut config) };
        this.nccl.check(started, "starting")?;
        Ok(this)
    }

    /// The stream of its kernels.
    pub fn stream(&self) -> &GpuStream {
        &self.stream
    }

    /// Whether the host's part of the last call is complete. Fails if a kernel has lost its peer.
    pub fn is_ready(&self) -> Result<bool> {
        let (_entered, mut state) = (self.stream.gpu().enter()?, sys::ncclSuccess);
        // SAFETY: the handle is live, and the output pointer is valid.
        let asked = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(self.handle, &mut state) };
        self.nccl.check(asked, "reporting its state")?;
        self.nccl.check(state, "communicating")?;
        Ok(state == sys::ncclSuccess)
    }

    /// Launches `steps` as one group. They are on the stream only once it [is ready](Self::is_ready) again.
    ///
    /// # Safety
    /// It is ready. The memory is on its GPU and of the sizes that NCCL expects, and stays valid until the
    /// stream has run the steps or this is dropped.
    pub unsafe fn launch(&self, steps: &[Step]) -> Result<()> {
        let (_entered, functions) = (self.stream.gpu().enter()?, &self.nccl.functions);
        // SAFETY: by the caller. The group is ended whatever happens in it.
        unsafe {
            self.nccl.check((functions.ncclGroupStart)(), "starting a group")?;
            let added = steps.iter().try_for_each(|&step| self.nccl.check(self.add(step), "a collective"));
            added.and(self.nccl.check((functions.ncclGroupEnd)(), "launching"))
        }
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn add(&self, step: Step) -> sys::ncclResult_t {
        let (nccl, comm, stream) = (&self.nccl.functions, self.handle, self.stream.handle());
        let (at, bytes) = (|memory: Segment| memory.data.cast(), sys::ncclUint8);
        // SAFETY: by the caller.
        unsafe {
            match step {
                Step::AllReduce { input, output, how } => {
                    let (count, number, operator) = (how.count(input), how.0 as u32, how.1 as u32);
                    (nccl.ncclAllReduce)(at(input), at(output), count, number, operator, comm, stream)
                }
                Step::ReduceScatter { input, output, how } => {
                    let (count, number, operator) = (how.count(output), how.0 as u32, how.1 as u32);
                    (nccl.ncclReduceScatter)(at(input), at(output), count, number, operator, comm, stream)
                }
                Step::Reduce { input, output, how, root } => {
                    let (count, number, operator) = (how.count(input), how.0 as u32, how.1 as u32);
                    (nccl.ncclReduce)(
                        at(input),
                        at(output),
                        count,
                        number,
                        operator,
                        root as c_int,
                        comm,
                        stream,
                    )
                }
                Step::Broadcast { input, output, root } => (nccl.ncclBroadcast)(
                    at(input),
                    at(output),
                    output.len,
                    bytes,
                    root as c_int,
                    comm,
                    stream,
                ),
                Step::AllGather { input, output } => {
                    (nccl.ncclAllGather)(at(input), at(output), input.len, bytes, comm, stream)
                }
                Step::Send { input, to } => {
                    (nccl.ncclSend)(at(input), input.len, bytes, to as c_int, comm, stream)
                }
                Step::Receive { output, from } => {
                    (nccl.ncclRecv)(at(output), output.len, bytes, from as c_int, comm, stream)
                }
            }
        }
    }
}

impl Drop for Communicator {
    /// `ncclCommDestroy` would wait for the other ranks, which may be gone.
    fn drop(&mut self) {
        let _entered = self.stream.gpu().enter();
        if !self.handle.is_null() {
            // SAFETY: the handle is this one's own.
            unsafe { (self.nccl.functions.ncclCommAbort)(self.handle) };
        }
    }
}
