//! State that survives `fork`.
//!
//! A child has its parent's memory and none of its other threads, so a lock that one of those held
//! stays held for ever. State that a child needs is therefore either [made anew](PerProcess) there, or
//! changed only while [forks wait](postpone). Nothing here takes a lock.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::time::{Duration, Instant};
use std::{ptr, thread};

/// A fork waits no longer than this. A thread that takes longer is blocked, as on a name server, and holds no
/// lock.
const LONGEST_POSTPONEMENT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_micros(100);

static GENERATION: AtomicU32 = AtomicU32::new(0);
static POSTPONING: AtomicU32 = AtomicU32::new(0);
static FORKING: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made it from the children that inherit it, with no system call.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        // Not a `Once`, in which a child could be stuck. Installing the handlers twice is harmless.
        static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
        if !IS_INSTALLED.load(Acquire) {
            // SAFETY: the child's handler only stores to atomics.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
            IS_INSTALLED.store(true, SeqCst);
        }
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this process is a forked descendant of that one.
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// A value that each process makes for itself, when it first needs it.
///
/// A child neither reads nor drops its parent's, which another thread may have left half changed.
pub struct PerProcess<T> {
    current: AtomicPtr<(Origin, T)>,
    _owns: PhantomData<T>,
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerProcess<T> {
    /// One without a value yet.
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), _owns: PhantomData }
    }
}

impl<T: Send + Sync> PerProcess<T> {
    /// This process's value. If threads race for the first, each calls `make` and one result is kept.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let seen = self.current.load(Acquire);
        // SAFETY: it is null or a box, and only `drop` frees one that was published.
        if let Some((origin, value)) = unsafe { seen.as_ref() }
            && !origin.is_inherited()
        {
            return value;
        }
        let made = Box::into_raw(Box::new((Origin::here(), make())));
        // SAFETY: as above. The loser's box was never published.
        unsafe {
            match self.current.compare_exchange(seen, made, AcqRel, Acquire) {
                Ok(_) => &(*made).1,
                Err(winner) => {
                    drop(Box::from_raw(made));
                    &(*winner).1
                }
            }
        }
    }

    /// This process's value, which starts as the default.
    pub fn get(&self) -> &T
    where
        T: Default,
    {
        self.get_or_init(T::default)
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: it is null or a box, which nothing borrows any more.
        unsafe {
            if current.as_ref().is_some_and(|(origin, _)| !origin.is_inherited()) {
                drop(Box::from_raw(current));
            }
        }
    }
}

/// While this lives, a `fork` on another thread waits, for a second at most.
#[must_use = "forks wait only while it lives"]
pub struct Postponed(Origin);

/// Has forks wait while this thread holds a lock that a child will need: its own, or a library's.
///
/// Calls must not nest.
pub fn postpone() -> Postponed {
    let origin = Origin::here();
    loop {
        POSTPONING.fetch_add(1, SeqCst);
        if FORKING.load(SeqCst) == 0 {
            return Postponed(origin);
        }
        POSTPONING.fetch_sub(1, SeqCst);
        while FORKING.load(SeqCst) > 0 {
            thread::sleep(POLL);
        }
    }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            POSTPONING.fetch_sub(1, SeqCst);
        }
    }
}

extern "C" fn before_fork() {
    FORKING.fetch_add(1, SeqCst);
    let start = Instant::now();
    while POSTPONING.load(SeqCst) > 0 && start.elapsed() < LONGEST_POSTPONEMENT {
        thread::sleep(POLL);
    }
}

extern "C" fn in_parent() {
    // An old C library runs this for a fork that began before the handlers were installed.
    let _ = FORKING.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    FORKING.store(0, SeqCst);
    POSTPONING.store(0, SeqCst);
}
