use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use tfwire::api::Segment;

/// Whole pages, which start as zeros.
pub(super) struct Mapping(pub(super) Segment);

impl Mapping {
    pub(super) fn shared(file: &OwnedFd, len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_SHARED, file.as_raw_fd())
    }

    pub(super) fn private(len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    /// Through the C library, where UCX and MPI see it.
    fn new(len: usize, flags: i32, descriptor: i32) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address.
        match unsafe { libc::mmap(ptr::null_mut(), len, access, flags, descriptor, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(Segment::host(start.cast(), len))),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whatever points into it holds a reference to it.
        unsafe { libc::munmap(self.0.data.cast(), self.0.len) };
    }
}
