//! Locks that a forked child can use, and that a panic does not poison.
//!
//! These are the standard library's, which sleep on a futex of their own. `parking_lot` queues every
//! waiter in one table of the process. A child inherits that table with its parent's threads still in
//! it, so even a lock that the child made itself can hang.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{self, PoisonError, TryLockError, TryLockResult};
pub use std::sync::{RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

/// A lock for one thread at a time.
#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

/// Holds a [`Mutex`] until it is dropped.
pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// `None` only during a wait, or [`unlocked`](Self::unlocked).
    held: Option<sync::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    /// An unlocked one.
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    /// Waits for the lock.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { mutex: self, held: Some(self.0.lock().unwrap_or_else(PoisonError::into_inner)) }
    }

    /// As [`lock`](Self::lock), unless that would wait.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard { mutex: self, held: Some(unless_blocked(self.0.try_lock())?) })
    }
}

impl<T> MutexGuard<'_, T> {
    /// Releases the lock while `action` runs.
    pub fn unlocked<R>(guard: &mut Self, action: impl FnOnce() -> R) -> R {
        guard.held = None;
        let result = action();
        *guard = guard.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect("the lock is held")
    }
}

/// A condition variable. Notifying it makes no system call unless a thread waits.
#[derive(Debug, Default)]
pub struct Condvar {
    inner: sync::Condvar,
    /// Changes under the mutex, so a thread that has changed the condition under it sees the right count.
    waiters: AtomicUsize,
}

impl Condvar {
    /// One that nobody waits on.
    pub const fn new() -> Self {
        Self { inner: sync::Condvar::new(), waiters: AtomicUsize::new(0) }
    }

    /// Wakes one waiter.
    pub fn notify_one(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_one();
        }
    }

    /// Wakes all waiters.
    pub fn notify_all(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_all();
        }
    }

    /// Sleeps until it is notified. It may also wake for no reason.
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.sleep(guard, None);
    }

    /// As [`wait`](Self::wait), but not past `deadline`.
    pub fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, deadline: Instant) {
        self.sleep(guard, Some(deadline.saturating_duration_since(Instant::now())));
    }

    /// Sleeps for as long as `condition` holds.
    pub fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, mut condition: impl FnMut(&mut T) -> bool) {
        while condition(guard) {
            self.wait(guard);
        }
    }

    /// As [`wait_while`](Self::wait_while), but not past `deadline`.
    pub fn wait_while_until<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut condition: impl FnMut(&mut T) -> bool,
        deadline: Instant,
    ) {
        while condition(guard) && Instant::now() < deadline {
            self.wait_until(guard, deadline);
        }
    }

    /// As [`wait_while`](Self::wait_while), for at most `timeout`.
    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        condition: impl FnMut(&mut T) -> bool,
        timeout: Duration,
    ) {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.wait_while_until(guard, condition, deadline),
            None => self.wait_while(guard, condition),
        }
    }

    fn sleep<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Option<Duration>) {
        let held = guard.held.take().expect("the lock is held");
        self.waiters.fetch_add(1, Relaxed);
        guard.held = Some(match timeout {
            Some(timeout) => self.inner.wait_timeout(held, timeout).unwrap_or_else(PoisonError::into_inner).0,
            None => self.inner.wait(held).unwrap_or_else(PoisonError::into_inner),
        });
        self.waiters.fetch_sub(1, Relaxed);
    }
}

/// A lock for many readers or one writer.
#[derive(Debug, Default)]
pub struct RwLock<T>(sync::RwLock<T>);

impl<T> RwLock<T> {
    /// An unlocked one.
    pub const fn new(value: T) -> Self {
        Self(sync::RwLock::new(value))
    }

    /// Waits until no writer holds the lock.
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`read`](Self::read), unless that would wait.
    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        unless_blocked(self.0.try_read())
    }

    /// As [`write`](Self::write), unless that would wait.
    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, T>> {
        unless_blocked(self.0.try_write())
    }

    /// Waits until nobody holds the lock.
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unless_blocked<G>(attempt: TryLockResult<G>) -> Option<G> {
    match attempt {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
