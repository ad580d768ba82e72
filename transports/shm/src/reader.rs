//! One-sided reads, cut into pieces that the core's thread and its helpers take in turn.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use bytes::{Buf, BufMut};
use tfwire_api::sync::{Mutex, MutexGuard};
use tfwire_api::{Completion, Context, ErrorKind, Host, OpId, Result, Segment};

use crate::remote::Process;

/// About 50 µs of copying: what a small message may have to wait for.
const PIECE: usize = 256 << 10;

/// More threads than these and the core's would only contend for the memory bus and the peer's page tables.
const MOST_HELPERS: usize = 3;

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

pub(crate) struct Reader {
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
    queue: VecDeque<Piece>,
    reads: HashMap<OpId, Read>,
    finished: Vec<Completion>,
    /// Pieces that a thread is copying now.
    copying: usize,
    /// Jobs that were spawned and have not ended.
    helpers: usize,
}

struct Piece {
    id: OpId,
    address: u64,
    into: Segment,
}

struct Read {
    pieces_left: usize,
    result: Result<usize>,
}

impl Reader {
    pub(crate) fn new(host: Arc<dyn Host>, process: Process, waker: Waker) -> Self {
        Self { host, shared: Arc::new(Shared { process, waker, state: Mutex::default() }) }
    }

    /// # Safety
    /// `into` is writable host memory until the read completes or `close` returns true.
    pub(crate) unsafe fn post(&self, id: OpId, into: Segment, key: &[u8], offset: u64) -> Result<()> {
        let address = locate(key, offset, into.len);
        let address =
            address.ok_or_else(|| ErrorKind::Broken.because("the peer's key does not cover a read"))?;
        let pieces = into.len.div_ceil(PIECE).max(1);
        let mut state = self.shared.state.lock();
        state.reads.insert(id, Read { pieces_left: pieces, result: Ok(into.len) });
        state.queue.extend((0..pieces).map(|index| {
            let at = index * PIECE;
            Piece { id, address: address + at as u64, into: into.slice(at, PIECE.min(into.len - at)) }
        }));

        // Waking a helper costs about as much as a piece.
        let wanted =
            self.host.helpers().min(MOST_HELPERS).min(state.queue.len() / 3).saturating_sub(state.helpers);
        state.helpers += wanted;
        drop(state);
        for _ in 0..wanted {
            let shared = self.shared.clone();
            self.host.spawn(Box::new(move || shared.help()));
        }
        Ok(())
    }

    /// Copies one piece, and reports the reads that have ended.
    pub(crate) fn progress(&self, completions: &mut Vec<Completion>) -> bool {
        let mut state = self.shared.state.lock();
        let moved = self.shared.copy_piece(&mut state).is_some() || !state.finished.is_empty();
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
        while let Some(finished_a_read) = self.copy_piece(&mut state) {
            if finished_a_read {
                MutexGuard::unlocked(&mut state, || self.waker.wake_by_ref());
            }
        }
        state.helpers -= 1;
    }

    /// Copies the next piece, if there is one, and says whether it was the last of its read.
    fn copy_piece(&self, state: &mut MutexGuard<'_, State>) -> Option<bool> {
        let Piece { id, address, into } = state.queue.pop_front()?;
        state.copying += 1;
        // SAFETY: promised to `post`; `close` waits for `copying`.
        let copied = MutexGuard::unlocked(state, || unsafe { self.process.read(address, into) });
        state.copying -= 1;

        let read = state.reads.get_mut(&id).expect("a read outlives its pieces");
        read.pieces_left -= 1;
        if copied.is_err() {
            read.result = copied.map(|()| 0).context(ErrorKind::Refused, "cannot read the peer's memory");
        }
        let is_last = read.pieces_left == 0;
        if is_last && let Some(Read { result, .. }) = state.reads.remove(&id) {
            state.finished.push(Completion { id, result });
        }
        Some(is_last)
    }
}
