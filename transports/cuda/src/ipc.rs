//! GPU-to-GPU copies between the processes of one host, which bypass host memory.
//!
//! Memory from `cuMemAlloc` is opened by an IPC handle in its key. Memory from `cuMemCreate` has no such
//! handle, and is opened by a file descriptor. The link sends the descriptor ahead of the key, which refers
//! to it by its sequence number.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::{process, ptr};

use cudarc::driver::sys::{self, CUipcMem_flags, CUipcMemHandle};
use tfwire_api::{Completion, Context, ErrorKind, MemoryKind, OpId, Result, Segment, Wait};

use crate::allocation::address;
use crate::driver::check;
use crate::stream::CopyStreams;
use crate::{Allocation, Gpu, GpuMemory, memory};

/// Opening an allocation takes milliseconds, so some are cached. Not many, since its owner cannot free one
/// that is open here.
const MAX_OPEN: usize = 16;

/// The length of every [`key`].
pub const KEY_LEN: usize = Key::WORDS * size_of::<u64>() + size_of::<CUipcMemHandle>();

/// In a key's length, it says that the handle is a descriptor's number and its mapping's size.
const BY_DESCRIPTOR: u64 = 1 << 63;

/// Names memory from `cuMemAlloc` to a [`Reader`]. The driver's handle in it opens the whole allocation.
pub fn key(memory: Segment) -> Result<Vec<u8>> {
    let allocation = Allocation::of(memory)?;
    let (_entered, mut handle) = (allocation.gpu.enter()?, CUipcMemHandle { reserved: [0; 64] });
    let start = address(allocation.memory);
    // SAFETY: the output pointer is valid.
    let made = unsafe { sys::cuIpcGetMemHandle(&mut handle, start) };
    check(made, ErrorKind::Refused, "sharing GPU memory")?;
    encode(allocation.id, start, memory, MemoryHandle::Driver(handle))
}

/// Names either kind of GPU memory to one peer's [`Reader`].
#[derive(Default)]
pub struct Exporter {
    /// The allocations and mappings of the descriptors that the reader still has, oldest first.
    shared: VecDeque<(u64, Segment)>,
    sent: u64,
}

impl Exporter {
    /// As [`key`]. It may first have `send` pass a descriptor to the peer's [`Reader::take_descriptor`].
    pub fn key(&mut self, part: Segment, send: impl FnOnce(OwnedFd) -> Result<()>) -> Result<Vec<u8>> {
        let allocation = Allocation::of(part)?;
        let is_shared = self.shared.iter().any(|&(id, _)| id == allocation.id);
        if !is_shared && let Ok(key) = key(part) {
            return Ok(key);
        }
        let mapping = memory::mapping_of(&allocation, part)?;
        let age = self.shared.iter().rev().position(|&it| it == (allocation.id, mapping));
        if age.is_none() {
            send(memory::export(allocation.gpu, mapping)?)?;
            self.sent += 1;
            push_bounded(&mut self.shared, (allocation.id, mapping));
        }
        let number = self.sent - age.unwrap_or(0) as u64;
        encode(
            allocation.id,
            address(mapping),
            part,
            MemoryHandle::Descriptor { number, len: mapping.len as u64 },
        )
    }
}

/// Both sides drop old descriptors by this rule, and so agree on which are kept.
fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MAX_OPEN {
        queue.pop_front();
    }
    queue.push_back(item);
}

fn encode(allocation: u64, start: u64, memory: Segment, handle: MemoryHandle) -> Result<Vec<u8>> {
    let (flag, mut tail) = match handle {
        MemoryHandle::Driver(handle) => (0, handle.reserved.map(|it| it as u8).to_vec()),
        MemoryHandle::Descriptor { number, len } => {
            (BY_DESCRIPTOR, [number, len].map(u64::to_le_bytes).concat())
        }
    };
    tail.resize(size_of::<CUipcMemHandle>(), 0);
    let words = [this_process()?, allocation, start, address(memory) - start, memory.len as u64 | flag];
    Ok(words.into_iter().flat_map(u64::to_le_bytes).chain(tail).collect())
}

/// Identifies this process. A process id alone could repeat in another pid namespace.
fn this_process() -> Result<u64> {
    static RANDOM: OnceLock<Result<u64>> = OnceLock::new();
    let random = RANDOM.get_or_init(|| getrandom::u64().context(ErrorKind::Refused, "naming this process"));
    Ok(random.clone()? ^ u64::from(process::id()))
}

struct Key {
    process: u64,
    allocation: u64,
    /// Of the allocation, in its owner's address space.
    start: u64,
    offset: u64,
    len: u64,
    handle: MemoryHandle,
}

#[derive(Clone, Copy)]
enum MemoryHandle {
    Driver(CUipcMemHandle),
    /// Numbers count from 1.
    Descriptor {
        number: u64,
        len: u64,
    },
}

impl Key {
    const WORDS: usize = 5;

    fn decode(key: &[u8]) -> Option<Self> {
        let (words, handle) = key.split_last_chunk::<64>().filter(|_| key.len() == KEY_LEN)?;
        let words: [[u8; 8]; Self::WORDS] = words.as_chunks().0.try_into().ok()?;
        let [process, allocation, start, offset, len] = words.map(u64::from_le_bytes);
        let word = |index: usize| u64::from_le_bytes(handle.as_chunks().0[index]);
        let handle = match len & BY_DESCRIPTOR {
            0 => MemoryHandle::Driver(CUipcMemHandle { reserved: handle.map(|it| it as _) }),
            _ => MemoryHandle::Descriptor { number: word(0), len: word(1) },
        };
        Some(Self { process, allocation, start, offset, len: len & !BY_DESCRIPTOR, handle })
    }
}

/// A peer's allocation in one GPU's context.
enum Mapping {
    Opened { gpu: Gpu, start: u64 },
    Imported(GpuMemory),
}

struct CacheEntry {
    gpu: Gpu,
    allocation: u64,
    owners_start: u64,
    /// A failure is cached too, since these two GPUs will not reach each other next time either.
    mapping: Result<Arc<Mapping>>,
}

/// Reads one peer's GPU memory into this process's. It does not call the driver until the first read.
pub struct Reader {
    streams: CopyStreams<Option<Arc<Mapping>>>,
    /// A cache, with the most recently used last.
    opened: VecDeque<CacheEntry>,
    /// The latest descriptors from the peer, oldest first. `received` counts all that it has sent.
    descriptors: VecDeque<Option<OwnedFd>>,
    received: u64,
}

impl Reader {
    /// A reader that wakes `waker` when it has been armed and a read ends.
    pub fn new(waker: Waker) -> Self {
        Self {
            streams: CopyStreams::new(waker),
            opened: VecDeque::new(),
            descriptors: VecDeque::new(),
            received: 0,
        }
    }

    /// Takes the next descriptor from the peer's [`Exporter`], or notes that it was lost on the way.
    pub fn take_descriptor(&mut self, descriptor: Option<OwnedFd>) {
        self.received += 1;
        push_bounded(&mut self.descriptors, descriptor);
    }

    /// Whether `key` names a descriptor that has not been taken yet.
    pub fn lacks_descriptor(&self, key: &[u8]) -> bool {
        let handle = Key::decode(key).map(|key| key.handle);
        matches!(handle, Some(MemoryHandle::Descriptor { number, .. }) if number > self.received)
    }

    /// Starts an [`Op::Read`](tfwire_api::Op::Read). Unless both sides are on GPUs, it is refused.
    ///
    /// # Safety
    /// `into` stays valid until the read completes or [`close`](Self::close) returns true.
    pub unsafe fn post(&mut self, id: OpId, into: Segment, key: &[u8], offset: u64) -> Result<()> {
        match self.source(into, key, offset) {
            // SAFETY: by the caller, and the mapping holds the source.
            Ok((gpu, from, mapping)) => return unsafe { self.streams.copy(id, gpu, from, into, mapping) },
            Err(why) => self.streams.refuse(id, why),
        }
        Ok(())
    }

    /// As [`Link::progress`](tfwire_api::Link::progress).
    pub fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        self.streams.progress(completions)
    }

    /// Returns whether the link may sleep. If so, its waker is woken when a read ends.
    pub fn arm(&mut self) -> Result<bool> {
        Ok(self.streams.arm()? == Wait::Waker)
    }

    /// As [`Link::close`](tfwire_api::Link::close).
    pub fn close(&mut self) -> bool {
        self.opened.clear();
        self.descriptors.clear();
        self.streams.close()
    }

    fn source(
        &mut self,
        into: Segment,
        key: &[u8],
        offset: u64,
    ) -> Result<(Gpu, Segment, Option<Arc<Mapping>>)> {
        // A read into host memory is refused: a task without a GPU would need a context, of hundreds of
        // megabytes.
        let key = Key::decode(key).filter(|_| into.kind == MemoryKind::Cuda);
        let key = key.ok_or_else(|| ErrorKind::Refused.because("only one of the two tensors is on a GPU"))?;
        if key.len.checked_sub(offset).is_none_or(|room| room < into.len as u64) {
            return Err(ErrorKind::Refused.because("the peer's key does not cover a read"));
        }
        let gpu = Allocation::of(into)?.gpu;
        // The driver lets no process open its own handle.
        let mapping = if key.process == this_process()? { None } else { Some(self.open(gpu, &key)?) };
        let offset = key.offset.wrapping_add(offset) as usize;
        // Check the bounds, since a copy from outside an allocation would kill the context, which TensorFlow
        // shares.
        let start = match mapping.as_deref() {
            Some(Mapping::Imported(memory)) => {
                let whole = memory.segment();
                if whole.len.checked_sub(offset).is_none_or(|room| room < into.len) {
                    return Err(ErrorKind::Refused.because("the peer's mapping does not cover a read"));
                }
                return Ok((gpu, whole.slice(offset, into.len), mapping));
            }
            Some(&Mapping::Opened { start, .. }) => start,
            None => key.start,
        };
        let from =
            Segment { data: ptr::with_exposed_provenance_mut(offset.wrapping_add(start as usize)), ..into };
        Allocation::of(from).map(|_| (gpu, from, mapping))
    }

    fn open(&mut self, gpu: Gpu, key: &Key) -> Result<Arc<Mapping>> {
        let is_it =
            |it: &CacheEntry| (it.gpu, it.allocation, it.owners_start) == (gpu, key.allocation, key.start);
        let opened = match self.opened.iter().position(is_it).and_then(|index| self.opened.remove(index)) {
            Some(opened) => opened,
            None => {
                // An older allocation at that address has been freed, and must be closed before the driver
                // opens the new one.
                self.opened.retain(|it| it.owners_start != key.start || it.allocation == key.allocation);
                self.opened.drain(..(self.opened.len() + 1).saturating_sub(MAX_OPEN));
                let mapping = match key.handle {
                    MemoryHandle::Driver(handle) => self.open_handle(gpu, handle),
                    MemoryHandle::Descriptor { number, len } => {
                        GpuMemory::import(gpu, self.descriptor(number)?.as_fd(), len as usize)
                            .map(Mapping::Imported)
                    }
                };
                CacheEntry {
                    gpu,
                    allocation: key.allocation,
                    owners_start: key.start,
                    mapping: mapping.map(Arc::new),
                }
            }
        };
        let mapping = opened.mapping.clone();
        self.opened.push_back(opened);
        mapping
    }

    fn open_handle(&mut self, gpu: Gpu, handle: CUipcMemHandle) -> Result<Mapping> {
        let mapping = Mapping::open(gpu, handle);
        if mapping.is_ok() || self.opened.iter().all(|it| it.mapping.is_err()) {
            return mapping;
        }
        // It may overlap a stale mapping with another start address, so close them all and try again.
        self.opened.retain(|it| it.mapping.is_err());
        Mapping::open(gpu, handle)
    }

    fn descriptor(&self, number: u64) -> Result<&OwnedFd> {
        let kept =
            self.received.checked_sub(number).and_then(|age| self.descriptors.iter().nth_back(age as usize));
        match kept {
            Some(Some(descriptor)) => Ok(descriptor),
            Some(None) => Err(ErrorKind::Refused.because("this process has no file descriptor to spare")),
            None => {
                Err(ErrorKind::Refused.because(format!("over {MAX_OPEN} allocations are shared at once")))
            }
        }
    }
}

impl Mapping {
    fn open(gpu: Gpu, handle: CUipcMemHandle) -> Result<Self> {
        let (_entered, mut start) = (gpu.enter()?, 0);
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the output pointer is valid, and the driver checks the handle.
        let opened = unsafe { sys::cuIpcOpenMemHandle_v2(&mut start, handle, flags) };
        check(opened, ErrorKind::Refused, "opening the peer's GPU memory")
            .map(|()| Self::Opened { gpu, start })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Self::Opened { gpu, start } = *self
            && let Ok(_entered) = gpu.enter()
        {
            // SAFETY: `open` opened it, and each copy holds its mapping.
            unsafe { sys::cuIpcCloseMemHandle(start) };
        }
    }
}
