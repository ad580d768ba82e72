//! Reused buffers to receive into, because faulting in fresh pages costs more than filling them.

mod block;
mod buffer;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tfwire_api::fork::PerProcess;
use tfwire_api::sync::{Mutex, MutexGuard};
use tfwire_api::{Allocation, Segment, Transport};

use self::block::Block;
pub use self::buffer::Buffer;
use crate::{Code, Result};

/// The alignment of every [`Buffer`]. TensorFlow aborts on less.
pub const ALIGNMENT: usize = 64;

/// A cache of buffers, shared by its clones.
///
/// The cap covers idle and staging buffers, and only idle ones give way to it: refusing a tensor or
/// a batch could deadlock a program that keeps what it has received.
///
/// In a forked child it starts empty. The parent's buffers may be registered with its network card.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    cap: usize,
    state: PerProcess<Mutex<State>>,
}

/// Where a pool's memory is, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolStats {
    /// The limit for `idle` and `staging` together.
    pub cap: usize,
    /// Kept for reuse.
    pub idle: usize,
    /// Held by links.
    pub staging: usize,
    /// In tensors that were asked for and are still in use.
    pub tensors: usize,
}

#[derive(Clone, Copy)]
enum Purpose {
    Tensor,
    Staging,
}

#[derive(Default)]
struct State {
    stats: PoolStats,
    /// By size, oldest first.
    idle: BTreeMap<usize, VecDeque<(Instant, Block)>>,
    /// By address.
    mappings: BTreeMap<usize, Allocation>,
    mappings_made: u64,
    watchers: Vec<Weak<dyn Transport>>,
}

impl Pool {
    /// An empty pool.
    pub fn new(cap: usize) -> Self {
        Self(Arc::new(Shared { cap, state: PerProcess::new() }))
    }

    /// A buffer for a tensor. It holds whatever it held last.
    pub fn take(&self, len: usize) -> Result<Buffer> {
        self.lend(len, len, Purpose::Tensor)
    }

    /// A buffer for a link's own use.
    pub(crate) fn stage(&self, len: usize) -> Result<Buffer> {
        self.lend(len, len, Purpose::Staging)
    }

    /// The same for a chunk of a tensor of `whole` bytes. However small the chunk, it can be pinned if the
    /// whole could.
    pub(crate) fn stage_chunk(&self, len: usize, whole: usize) -> Result<Buffer> {
        self.lend(len, len.max(whole.min(block::MAPPED_FROM)), Purpose::Staging)
    }

    /// The figures now.
    pub fn stats(&self) -> PoolStats {
        self.lock().stats
    }

    /// Frees the buffers that have been idle for `age`.
    pub fn trim(&self, age: Duration) {
        let now = Instant::now();
        evict(self.lock(), |_, since| now.saturating_duration_since(since) >= age);
    }

    /// Has `transport` told before any mapping is freed.
    pub(crate) fn watch(&self, transport: &Arc<dyn Transport>) {
        let watchers = &mut self.lock().watchers;
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(transport));
    }

    /// The mapping that `part` lies in.
    pub(crate) fn allocation(&self, part: Segment) -> Option<Allocation> {
        let state = self.lock();
        let (start, allocation) = state.mappings.range(..=part.data.addr()).next_back()?;
        let whole = allocation.memory;
        (part.kind == whole.kind && part.data.addr() - start + part.len <= whole.len).then_some(*allocation)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let stats = PoolStats { cap: self.0.cap, ..PoolStats::default() };
        self.0.state.get_or_init(|| Mutex::new(State { stats, ..State::default() })).lock()
    }

    fn lend(&self, len: usize, capacity: usize, purpose: Purpose) -> Result<Buffer> {
        if len == 0 {
            return Ok(Buffer::default());
        }
        let no_memory = || Code::ResourceExhausted.because(format!("no memory for {len} bytes"));
        let size = size_class(capacity).ok_or_else(no_memory)?;
        let mut state = self.lock();
        let block = if let Some((_, block)) = state.idle.get_mut(&size).and_then(VecDeque::pop_back) {
            state.stats.idle -= size;
            block
        } else {
            let retry = || {
                self.trim(Duration::ZERO);
                Block::new(size)
            };
            let block =
                MutexGuard::unlocked(&mut state, || Block::new(size).or_else(retry)).ok_or_else(no_memory)?;
            state.record(&block);
            block
        };
        *state.held_for(purpose) += size;
        keep_to_cap(state);
        Ok(Buffer::new(self.clone(), block, purpose, len))
    }

    fn give_back(&self, block: Block, purpose: Purpose) {
        let (size, mut state) = (block.memory().len, self.lock());
        *state.held_for(purpose) -= size;
        if size + state.stats.staging > state.stats.cap {
            // It would push out all the others, and then itself.
            return free(state, vec![block]);
        }
        state.stats.idle += size;
        state.idle.entry(size).or_default().push_back((Instant::now(), block));
        keep_to_cap(state);
    }
}

impl State {
    fn held_for(&mut self, purpose: Purpose) -> &mut usize {
        match purpose {
            Purpose::Tensor => &mut self.stats.tensors,
            Purpose::Staging => &mut self.stats.staging,
        }
    }

    fn record(&mut self, block: &Block) {
        if block.is_mapped() {
            self.mappings_made += 1;
            let memory = block.memory();
            self.mappings.insert(memory.data.addr(), Allocation { id: self.mappings_made, memory });
        }
    }
}

/// Four sizes to each power of two, so that a shape that changes a little finds its old buffer.
fn size_class(len: usize) -> Option<usize> {
    len.checked_next_multiple_of((1 << len.ilog2() >> 2).max(ALIGNMENT))
}

fn keep_to_cap(state: MutexGuard<'_, State>) {
    let is_over = |stats: PoolStats| stats.idle + stats.staging > stats.cap;
    if is_over(state.stats) {
        evict(state, |stats, _| is_over(stats));
    }
}

/// Frees the oldest idle block for as long as `should_go` says so.
fn evict(mut state: MutexGuard<'_, State>, should_go: impl Fn(PoolStats, Instant) -> bool) {
    let (State { stats, idle, .. }, mut evicted) = (&mut *state, Vec::new());
    while let Some(blocks) =
        idle.values_mut().filter(|blocks| !blocks.is_empty()).min_by_key(|blocks| blocks[0].0)
        && should_go(*stats, blocks[0].0)
        && let Some((_, block)) = blocks.pop_front()
    {
        stats.idle -= block.memory().len;
        evicted.push(block);
    }
    free(state, evicted);
}

/// Tells the watchers and unmaps, both outside the lock.
fn free(mut state: MutexGuard<'_, State>, blocks: Vec<Block>) {
    let ended: Vec<_> =
        blocks.iter().filter_map(|block| state.mappings.remove(&block.memory().data.addr())).collect();
    let watchers = if ended.is_empty() { Vec::new() } else { state.watchers.clone() };
    drop(state);
    for transport in watchers.iter().filter_map(Weak::upgrade) {
        ended.iter().for_each(|&allocation| transport.forget(allocation));
    }
}

#[cfg(test)]
mod tests;
