//! A System V segment of huge pages, which is the only host memory that a VE's DMA engine reaches.

use std::{io, ptr};

use tfwire_api::{ErrorKind, Result, Segment};

const HUGE_PAGE: usize = 2 << 20;

pub(crate) struct HugePages {
    id: i32,
    memory: Segment,
}

impl HugePages {
    /// Allocates at least `len` bytes. The kernel frees them when the last process that has them attached
    /// ends.
    pub(crate) fn new(len: usize) -> Result<Self> {
        let pages = len.div_ceil(HUGE_PAGE);
        let unusable = |cause: io::Error| {
            ErrorKind::Unusable.because(format!(
                "cannot get {pages} huge pages: {cause}; raise the sysctl vm.nr_hugepages by as many, with \
                 this user in the group vm.hugetlb_shm_group, or lower TF_DMA_BUF_SIZE"
            ))
        };
        let (len, flags) = (pages.saturating_mul(HUGE_PAGE), libc::SHM_HUGETLB | libc::IPC_CREAT | 0o600);
        // SAFETY: it takes no pointer.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, len, flags) };
        if id < 0 {
            return Err(unusable(io::Error::last_os_error()));
        }
        // SAFETY: the kernel picks the address.
        let data = unsafe { libc::shmat(id, ptr::null(), 0) };
        let attached = if data.addr() == usize::MAX { Err(io::Error::last_os_error()) } else { Ok(data) };
        // Marked for removal at once, so that a crash leaks nothing. Linux still lets the VE attach it.
        // SAFETY: this command takes no buffer.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        Ok(Self { id, memory: Segment::host(attached.map_err(unusable)?.cast(), len) })
    }

    pub(crate) fn id(&self) -> i32 {
        self.id
    }

    pub(crate) fn len(&self) -> usize {
        self.memory.len
    }

    /// A part of it, valid until this is dropped.
    pub(crate) fn slice(&self, offset: usize, len: usize) -> Segment {
        self.memory.slice(offset, len)
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        // SAFETY: `new` attached it here.
        unsafe { libc::shmdt(self.memory.data.cast()) };
    }
}
