//! The memory that a peer may read or write. Its registrations are never cached, since a key must stop
//! working when its exposure is withdrawn.
//!
//! Pinning a large tensor takes long, and the thread that exposes it serves every peer. So only its first
//! block is registered at once. A helper thread registers the others while the peer reads the earlier ones.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

use tfwire_api::sync::Mutex;
use tfwire_api::{Access, ErrorKind, Exposed, MemoryKind, Result, Segment};

use super::wire::{self, Key, RailKeys, Regions, Signal};
use crate::ibv::{Domain, Region, Rights};
use crate::memory::registration::Registrar;

/// Each block is as long as all before it together, within these bounds.
const FIRST_BLOCK: usize = 2 << 20;
const MAX_BLOCK: usize = 16 << 20;

pub(crate) struct Exposures {
    shared: Arc<Shared>,
    open: HashMap<u64, Arc<Exposure>>,
    /// Exposures with blocks left to register, if there is no helper thread to do that.
    unfinished: Vec<Arc<Exposure>>,
    last_id: u64,
}

struct Shared {
    registrar: Arc<Registrar>,
    /// The protection domain that is this peer's alone, on each rail.
    domains: Vec<Arc<Domain>>,
    signals: Mutex<Vec<Signal>>,
    waker: Waker,
}

struct Exposure {
    id: u64,
    memory: Segment,
    rights: Rights,
    is_in_blocks: bool,
    is_withdrawn: AtomicBool,
    /// The regions, and the bytes that they cover. It is held while a block is registered.
    registered: Mutex<(Vec<Region>, usize)>,
}

impl Exposures {
    pub(crate) fn new(registrar: Arc<Registrar>, domains: Vec<Arc<Domain>>, waker: Waker) -> Self {
        let shared = Arc::new(Shared { registrar, domains, signals: Mutex::default(), waker });
        Self { shared, open: HashMap::new(), unfinished: Vec::new(), last_id: 0 }
    }

    /// # Safety
    /// As for [`Link::expose`](tfwire_api::Link::expose). Dropping this withdraws everything.
    pub(crate) unsafe fn expose(&mut self, memory: Segment, access: Access) -> Result<Exposed> {
        let is_host = memory.kind == MemoryKind::Host;
        if memory.len == 0 || !self.shared.registrar.exposes(memory) {
            return Err(
                ErrorKind::Refused.because("verbs sends such memory as messages, and does not register it")
            );
        }
        self.last_id += 1;
        let exposure = Arc::new(Exposure {
            id: self.last_id,
            memory,
            rights: if access == Access::Read { Rights::RemoteRead } else { Rights::RemoteWrite },
            is_in_blocks: is_host && memory.len > FIRST_BLOCK,
            is_withdrawn: AtomicBool::new(false),
            registered: Mutex::default(),
        });
        let (address, id) = (memory.data.expose_provenance() as u64, exposure.id);
        let (end, keys) = exposure.register_next(&self.shared, &mut exposure.registered.lock())?;
        let regions = if exposure.is_in_blocks {
            self.shared.signals.lock().push(Signal::Registered { id, end, keys: Some(keys) });
            self.register_rest(exposure.clone());
            Regions::InBlocks(id)
        } else {
            Regions::Whole(keys)
        };
        self.open.insert(id, exposure);
        Ok(Exposed { id, key: wire::encode(&Key { address, len: memory.len as u64, regions }) })
    }

    /// Waits for at most one block's registration.
    pub(crate) fn withdraw(&mut self, id: u64) {
        let Some(exposure) = self.open.remove(&id) else { return };
        exposure.is_withdrawn.store(true, Relaxed);
        exposure.registered.lock().0.clear();
        if exposure.is_in_blocks {
            self.shared.signals.lock().push(Signal::Withdrawn { id });
        }
    }

    pub(crate) fn withdraw_all(&mut self) {
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.withdraw(id);
        }
    }

    /// Registers a block, if no helper thread does that, and returns the signals for the peer.
    pub(crate) fn progress(&mut self) -> Vec<Signal> {
        if let Some(exposure) = self.unfinished.first() {
            let has_more = exposure.advance(&self.shared);
            if !has_more {
                self.unfinished.remove(0);
            }
        }
        mem::take(&mut self.shared.signals.lock())
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.unfinished.is_empty() || !self.shared.signals.lock().is_empty()
    }

    fn register_rest(&mut self, exposure: Arc<Exposure>) {
        let (host, shared) = (&self.shared.registrar.host, self.shared.clone());
        if host.helpers() == 0 {
            return self.unfinished.push(exposure);
        }
        host.spawn(Box::new(move || while exposure.advance(&shared) {}));
    }
}

impl Drop for Exposures {
    fn drop(&mut self) {
        self.withdraw_all();
    }
}

impl Exposure {
    /// Registers a block and queues a signal for the peer. Returns whether more blocks are left.
    fn advance(&self, shared: &Shared) -> bool {
        let mut registered = self.registered.lock();
        if self.is_withdrawn.load(Relaxed) {
            return false;
        }
        let (end, keys) = match self.register_next(shared, &mut registered) {
            Ok((end, keys)) => (end, Some(keys)),
            Err(_) => (u64::MAX, None),
        };
        let has_more = keys.is_some() && registered.1 < self.memory.len;
        // Under the lock, so that it comes before any `Withdrawn`.
        shared.signals.lock().push(Signal::Registered { id: self.id, end, keys });
        drop(registered);
        shared.waker.wake_by_ref();
        has_more
    }

    /// Returns the address at which the block ends, and its keys.
    fn register_next(
        &self,
        shared: &Shared,
        (regions, done): &mut (Vec<Region>, usize),
    ) -> Result<(u64, RailKeys)> {
        let max_len = if self.is_in_blocks { (*done).clamp(FIRST_BLOCK, MAX_BLOCK) } else { usize::MAX };
        let block = self.memory.slice(*done, max_len.min(self.memory.len - *done));
        // SAFETY: `expose` was promised the memory until `withdraw`, which drops the regions.
        let register = |domain| unsafe { shared.registrar.register(domain, block, self.rights) };
        let made = shared.domains.iter().map(register).collect::<Result<Vec<_>>>();
        let made = made.inspect_err(|refusal| shared.registrar.warn_of_staging(block, refusal))?;
        let keys = made.iter().map(Region::remote_key).collect();
        regions.extend(made);
        *done += block.len;
        Ok((block.data.addr() as u64 + block.len as u64, keys))
    }
}

/// The blocks of the peer's exposures, as its signals have announced them.
#[derive(Default)]
pub(crate) struct RemoteBlocks {
    /// Each with the address at which it ends, in order.
    blocks: HashMap<u64, Vec<(u64, Option<RailKeys>)>>,
    /// The latest exposure announced. Exposures are announced in the order of their ids.
    newest_id: u64,
}

impl RemoteBlocks {
    pub(crate) fn add(&mut self, id: u64, end: u64, keys: Option<RailKeys>) {
        self.newest_id = self.newest_id.max(id);
        self.blocks.entry(id).or_default().push((end, keys));
    }

    pub(crate) fn remove(&mut self, id: u64) {
        self.blocks.remove(&id);
    }

    /// The keys for `address`, and how many bytes from there they cover. `None` if they have not been
    /// announced yet.
    pub(crate) fn find<'a>(
        &'a self,
        regions: &'a Regions,
        address: u64,
    ) -> Result<Option<(&'a RailKeys, u64)>> {
        let id = match regions {
            Regions::Whole(keys) => return Ok(Some((keys, u64::MAX))),
            &Regions::InBlocks(id) if id > self.newest_id => return Ok(None),
            Regions::InBlocks(id) => id,
        };
        let blocks =
            self.blocks.get(id).ok_or_else(|| ErrorKind::Refused.because("the key has been withdrawn"))?;
        match blocks.get(blocks.partition_point(|&(end, _)| end <= address)) {
            Some((end, Some(keys))) => Ok(Some((keys, end - address))),
            Some((_, None)) => Err(ErrorKind::Refused.because("the peer cannot register all of the tensor")),
            None => Ok(None),
        }
    }
}
