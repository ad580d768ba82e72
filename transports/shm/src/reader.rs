//! One-sided reads of the peer's memory, cut into chunks that the core's thread and its helpers share.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use bytes::{Buf, BufMut};
use tfwire_api::sync::{Mutex, MutexGuard};
use tfwire_api::{Completion, Context, ErrorKind, Host, OpId, Result, Segment};

use crate::remote::Process;

/// About 50 µs of copying: what a small message may have to wait for.
const CHUNK: usize = 256 << 10;

/// More helpers would only contend for the memory bus and the peer's page tables.
const MAX_HELPERS: usize = 3;

/// The key to exposed memory is its address and length.
pub(crate) fn key(memory: Segment) -> Vec<u8> {
    let mut key = Vec::new();
    key.put_u64_le(memory.data.expose_provenance() as u64);
    key.put_u64_le(memory.len as u64);
    key
}

/// The address of `len` bytes at `offset`, if the key covers them.
fn locate(mut key: &[u8], offset: u64, len: usize) -> Option<u64> {
    let (start, exposed) = (key.try_get_u64_le().ok()?, key.try_get_u64_le().ok()?);
    (offset.checked_add(len as u64)? <= exposed && start.checked_add(exposed).is_some())
        .then(|| start + offset)
}

pub(crate) struct HostReader {
    host: Arc<dyn Host>,
    shared: Arc<Shared>,
}

struct Shared {
    process: Process,
    waker: Waker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Chunk>,
    reads: HashMap<OpId, PendingRead>,
    finished: Vec<Completion>,
    /// Chunks that are being copied now.
    copying: usize,
    /// Jobs that were spawned and have not ended.
    helpers: usize,
}

struct Chunk {
    id: OpId,
    address: u64,
    into: Segment,
}

struct PendingRead {
    chunks_left: usize,
    result: Result<usize>,
}

impl HostReader {
    pub(crate) fn new(host: Arc<dyn Host>, process: Process, waker: Waker) -> Self {
        Self { host, shared: Arc::new(Shared { process, waker, state: Mutex::default() }) }
    }

    /// # Safety
    /// `into` is writable host memory until the read completes or `close` returns true.
    pub(crate) unsafe fn post(&self, id: OpId, into: Segment, key: &[u8], offset: u64) -> Result<()> {
        let address = locate(key, offset, into.len);
        let address =
            address.ok_or_else(|| ErrorKind::Broken.because("the peer's key does not cover a read"))?;
        let chunks = into.len.div_ceil(CHUNK).max(1);
        let mut state = self.shared.state.lock();
        state.reads.insert(id, PendingRead { chunks_left: chunks, result: Ok(into.len) });
        state.queue.extend((0..chunks).map(|index| {
            let at = index * CHUNK;
            Chunk { id, address: address + at as u64, into: into.slice(at, CHUNK.min(into.len - at)) }
        }));

        // Waking a helper costs about as much as copying a chunk.
        let wanted =
            self.host.helpers().min(MAX_HELPERS).min(state.queue.len() / 3).saturating_sub(state.helpers);
        state.helpers += wanted;
        drop(state);
        for _ in 0..wanted {
            let shared = self.shared.clone();
            self.host.spawn(Box::new(move || shared.help()));
        }
        Ok(())
    }

    /// Copies one chunk, and reports the reads that have ended.
    pub(crate) fn progress(&self, completions: &mut Vec<Completion>) -> bool {
        let mut state = self.shared.state.lock();
        let has_copied = self.shared.copy_chunk(&mut state).is_some();
        let moved = has_copied || !state.finished.is_empty();
        completions.append(&mut state.finished);
        moved
    }

    pub(crate) fn is_ready(&self) -> bool {
        let state = self.shared.state.lock();
        !state.queue.is_empty() || !state.finished.is_empty()
    }

    pub(crate) fn close(&self) -> bool {
        let mut state = self.shared.state.lock();
        state.queue.clear();
        state.copying == 0
    }
}

impl Shared {
    fn help(&self) {
        let mut state = self.state.lock();
        while let Some(finished_a_read) = self.copy_chunk(&mut state) {
            if finished_a_read {
                MutexGuard::unlocked(&mut state, || self.waker.wake_by_ref());
            }
        }
        state.helpers -= 1;
    }

    /// Copies the next chunk, if there is one, and returns whether it was the last of its read.
    fn copy_chunk(&self, state: &mut MutexGuard<'_, State>) -> Option<bool> {
        let Chunk { id, address, into } = state.queue.pop_front()?;
        state.copying += 1;
        // SAFETY: promised to `post`; `close` waits for `copying`.
        let copied = MutexGuard::unlocked(state, || unsafe { self.process.read(address, into) });
        state.copying -= 1;

        let read = state.reads.get_mut(&id).expect("a read outlives its chunks");
        read.chunks_left -= 1;
        if copied.is_err() {
            read.result = copied.map(|()| 0).context(ErrorKind::Refused, "cannot read the peer's memory");
        }
        let is_last = read.chunks_left == 0;
        if is_last && let Some(PendingRead { result, .. }) = state.reads.remove(&id) {
            state.finished.push(Completion { id, result });
        }
        Some(is_last)
    }
}
