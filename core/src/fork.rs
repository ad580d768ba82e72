//! Keeps a forked child away from its parent's connections.
//!
//! A child that held on to the data port and the control sockets would keep the port taken, and hide its
//! parent's death from the peers. A fork can happen inside any lock, so there is none here.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use tfwire_api::fork::Origin;

const BITS: usize = u64::BITS as usize;
const WORDS: usize = (1 << 20) / BITS;

/// A bit for each descriptor, up to the kernel's usual ceiling.
static MARKED: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];

/// While this lives, a child finds `/dev/null` in the descriptor's place. Drop it before the descriptor.
pub(crate) struct CloseOnFork(RawFd, Origin);

impl CloseOnFork {
    pub(crate) fn new(descriptor: &impl AsRawFd) -> Self {
        // Not a `Once`, in which a child could be stuck. The handler bears being installed twice.
        static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
        if !IS_INSTALLED.load(Acquire) {
            // SAFETY: the handler makes only calls that are allowed between fork and exec.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            IS_INSTALLED.store(true, Release);
        }
        let guard = Self(descriptor.as_raw_fd(), Origin::here());
        if let Some((word, bit)) = guard.bit() {
            word.fetch_or(bit, Relaxed);
        }
        guard
    }

    fn bit(&self) -> Option<(&AtomicU64, u64)> {
        Some((MARKED.get(self.0 as usize / BITS)?, 1 << (self.0 as usize % BITS)))
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.bit()
            && !self.1.is_inherited()
        {
            word.fetch_and(!bit, Relaxed);
        }
    }
}

extern "C" fn in_child() {
    // SAFETY: the path is a C string.
    let null = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC) };
    for (index, word) in MARKED.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..BITS).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the number stays taken, so whoever owns it may still close it.
            unsafe { libc::dup3(null, (index * BITS + bit) as RawFd, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: it was opened above. If that failed, so does this.
    unsafe { libc::close(null) };
}
