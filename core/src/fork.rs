//! Keeps a forked child away from its parent's connections.
//!
//! A child that held on to the data port and the control sockets would keep the port taken, and hide its
//! parent's death from the peers. A fork can happen inside any lock, so there is none here.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

const BITS: usize = u64::BITS as usize;
const WORDS: usize = (1 << 20) / BITS;

/// A bit for each descriptor, up to the kernel's usual ceiling.
static WITHHELD: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made it from the children that inherit it, with no system call.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that are allowed between fork and exec.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(GENERATION.load(Relaxed))
    }

    pub(crate) fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// While this lives, a child finds `/dev/null` in the descriptor's place. Drop it before the descriptor.
pub(crate) struct Withheld(RawFd, Origin);

impl Withheld {
    pub(crate) fn new(descriptor: &impl AsRawFd) -> Self {
        let withheld = Self(descriptor.as_raw_fd(), Origin::here());
        withheld.bit().map(|(word, bit)| word.fetch_or(bit, Relaxed));
        withheld
    }

    fn bit(&self) -> Option<(&AtomicU64, u64)> {
        Some((WITHHELD.get(self.0 as usize / BITS)?, 1 << (self.0 as usize % BITS)))
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        self.bit().filter(|_| !self.1.is_inherited()).map(|(word, bit)| word.fetch_and(!bit, Relaxed));
    }
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    // SAFETY: the path is a C string.
    let null = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC) };
    for (index, word) in WITHHELD.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..BITS).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the number stays taken, so whoever owns it may still close it.
            unsafe { libc::dup3(null, (index * BITS + bit) as RawFd, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: it was opened above. If that failed, so does this.
    unsafe { libc::close(null) };
}
