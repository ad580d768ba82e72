//! One slot, as either side has it mapped.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::{io, ptr};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use tfwire::ALIGNMENT;
use tfwire::api::Segment;

pub(super) const FREE: u32 = 0;
pub(super) const SENT: u32 = 1;
pub(super) const RETIRED: u32 = 2;

/// A state word, padded to [`ALIGNMENT`], and then the bytes.
pub(super) struct Mapping(Segment);

impl Mapping {
    /// Returns the file too, for the reader.
    pub(super) fn create(capacity: usize) -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create("tfwire-slot", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // Allocated now, so that a lack of memory is an error here and not SIGBUS at the first write.
        fs::fallocate(&file, FallocateFlags::empty(), 0, (ALIGNMENT + capacity) as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, libc::MAP_POPULATE)?, file))
    }

    pub(super) fn open(file: &OwnedFd) -> io::Result<Self> {
        // Shrinking it would kill this process by SIGBUS.
        if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("its size is not sealed"));
        }
        Self::map(file, 0)
    }

    /// Maps through the C library, whose `mmap` UCX and MPI intercept to keep their registration caches
    /// valid.
    fn map(file: &OwnedFd, flags: i32) -> io::Result<Self> {
        let len = fs::fstat(file)?.st_size as usize;
        if len < ALIGNMENT {
            return Err(io::Error::other("it is too short"));
        }
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | flags);
        // SAFETY: the kernel picks the address.
        match unsafe { libc::mmap(ptr::null_mut(), len, access, flags, file.as_raw_fd(), 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(Segment::host(start.cast(), len))),
        }
    }

    pub(super) fn state(&self) -> &AtomicU32 {
        // SAFETY: the mapping starts with it, and both sides use those bytes in no other way.
        unsafe { &*self.0.data.cast() }
    }

    pub(super) fn capacity(&self) -> usize {
        self.0.len - ALIGNMENT
    }

    /// The first `len` bytes. The state says who may touch them.
    pub(super) fn bytes(&self, len: usize) -> Segment {
        self.0.slice(ALIGNMENT, len)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whatever points into it holds a reference to it.
        unsafe { libc::munmap(self.0.data.cast(), self.0.len) };
    }
}
