//! The shared mapping: a page with the rings' indices, then a ring for each direction.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use rustix::fs::{self, MemfdFlags, SealFlags};
use tfwire_api::{Segment, Side};

use crate::ring::{Indices, RingEnd, RingRole};

const INDICES_LEN: usize = 4096;
const RING_LEN: usize = 1 << 20;
const LEN: usize = INDICES_LEN + 2 * RING_LEN;

/// Makes the memory for one link. It is sealed, since shrinking it would kill the peer by SIGBUS.
pub(crate) fn create() -> io::Result<OwnedFd> {
    let memory = fs::memfd_create("tfwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&memory, LEN as u64)?;
    fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}

/// One side's view of the mapping.
pub(crate) struct SharedRings {
    pub(crate) outgoing: RingEnd,
    pub(crate) incoming: RingEnd,
    mapping: Segment,
}

impl SharedRings {
    pub(crate) fn map(memory: &OwnedFd, side: Side) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(memory)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(memory)?.st_size != LEN as i64 {
            return Err(io::Error::other("the peer's shared memory is not sealed, or of another size"));
        }
        // Allocated now, so that a lack of memory is an error here and not SIGBUS at the first write.
        fs::fallocate(memory, fs::FallocateFlags::empty(), 0, LEN as u64)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), LEN, access, libc::MAP_SHARED, memory.as_raw_fd(), 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let mapping = Segment::host(start.cast(), LEN);
        let end = |role, ring: usize| {
            let indices = mapping.slice(ring * size_of::<Indices>(), size_of::<Indices>()).data.cast();
            // SAFETY: the mapping lives as long as the ends, and each side has one role on a ring.
            unsafe { RingEnd::new(role, indices, mapping.slice(INDICES_LEN + ring * RING_LEN, RING_LEN)) }
        };
        let ours = usize::from(side == Side::Dialer);
        Ok(Self {
            outgoing: end(RingRole::Producer, ours),
            incoming: end(RingRole::Consumer, 1 - ours),
            mapping,
        })
    }
}

impl Drop for SharedRings {
    fn drop(&mut self) {
        // SAFETY: only the rings' ends point into the mapping, and they are dropped with it.
        unsafe { libc::munmap(self.mapping.data.cast(), LEN) };
    }
}
