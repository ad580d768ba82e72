//! The reader's side of shared memory: it maps the slots of one writer.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::{Buf, Bytes};

use tfwire::api::fork::Origin;
use tfwire::api::sync::Mutex;
use tfwire::{Code, Peer, Result, Settings, descriptors};

use super::address::SlotAddress;
use super::mapping::{FREE, Mapping, RETIRED, SENT};

static FORKS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct SlotReader {
    socket: UnixDatagram,
    slot_address: SlotAddress,
    /// By number.
    slots: Mutex<HashMap<u64, io::Result<Arc<Mapping>>>>,
}

/// Gives its slot back when it is dropped.
struct SlotGuard {
    mapping: Arc<Mapping>,
    len: usize,
    origin: Origin,
    forks: u64,
}

impl SlotReader {
    /// `None` unless the peer is on this host, or if checksums are on: shared memory would bypass them.
    pub(crate) fn for_peer(peer: &Peer, settings: &Settings) -> Option<Self> {
        if settings.checksum || peer.shared_memory_counters().is_none() {
            return None;
        }
        Self::open()
            .inspect_err(|cause| tracing::info!("tensors from {} are copied: {cause}", peer.name()))
            .ok()
    }

    pub(super) fn open() -> io::Result<Self> {
        count_forks();
        let slot_address = SlotAddress { name: getrandom::u64()?, token: getrandom::u64()? };
        let socket = UnixDatagram::bind_addr(&slot_address.socket_address()?)?;
        Ok(Self { socket, slot_address, slots: Mutex::default() })
    }

    pub(crate) fn slot_address(&self) -> SlotAddress {
        self.slot_address
    }

    /// The first `len` bytes of a slot that the writer has handed over.
    pub(crate) fn read_slot(&self, number: u64, len: usize) -> Result<Bytes> {
        let mut slots = self.slots.lock();
        if !slots.contains_key(&number) {
            slots.retain(|_, slot| !slot.as_ref().is_ok_and(|it| it.state().load(Acquire) == RETIRED));
            self.receive_all(&mut slots);
        }
        match slots.get(&number) {
            Some(Ok(mapping)) if len <= mapping.capacity() && mapping.state().load(Acquire) == SENT => {
                let (mapping, origin, forks) = (mapping.clone(), Origin::here(), FORKS.load(SeqCst));
                Ok(Bytes::from_owner(SlotGuard { mapping, len, origin, forks }))
            }
            Some(Err(cause)) => {
                Err(Code::ResourceExhausted.because(format!("cannot map an element: {cause}")))
            }
            _ => Err(Code::DataLoss
                .because("the sender referred to shared memory that it never passed to this process")),
        }
    }

    fn receive_all(&self, slots: &mut HashMap<u64, io::Result<Arc<Mapping>>>) {
        // If this fails, the missing descriptor is reported below.
        let _ = descriptors::make_room();
        loop {
            let mut header = [0; 16];
            let Ok((_, file)) = tfwire_shm::descriptors::receive(&self.socket, &mut header) else { return };
            let mut header = &header[..];
            if header.get_u64_le() == self.slot_address.token {
                let file =
                    file.ok_or_else(|| io::Error::other("the process is out of descriptors (ulimit -n)"));
                slots.insert(header.get_u64_le(), file.and_then(|file| Mapping::open(&file)).map(Arc::new));
            }
        }
    }
}

fn count_forks() {
    extern "C" fn count() {
        FORKS.fetch_add(1, SeqCst);
    }
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.swap(true, SeqCst) {
        // SAFETY: the handler only adds to an atomic.
        unsafe { libc::pthread_atfork(Some(count), None, None) };
    }
}

impl AsRef<[u8]> for SlotGuard {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the writer does not touch the bytes while the reader has the slot.
        unsafe { slice::from_raw_parts(self.mapping.bytes(self.len).data, self.len) }
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        // A child that was forked meanwhile has the tensor too, and cannot report when it is done with it. So
        // after a fork the slot is retired, not reused.
        if !self.origin.is_inherited() {
            self.mapping
                .state()
                .store(if FORKS.load(SeqCst) == self.forks { FREE } else { RETIRED }, Release);
        }
    }
}
