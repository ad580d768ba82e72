//! Which thread runs the engine: its own, or one of the application's that is waiting anyway.
//!
//! A wake-up costs more than a small message does. So a thread that waits for messages may [`Driver::poll`]
//! the engine itself, while the engine's thread stands by where no arrival wakes it.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use tfwire_api::sync::{Mutex, MutexGuard};

use super::{Engine, StreamHost};
use crate::mailbox::Mailbox;
use crate::peer::Command;

/// The engine's thread takes over once no driver has come for between one and two of these.
const STANDBY: Duration = Duration::from_millis(1);
const HANDOVER_TRIES: usize = 64;

thread_local! {
    /// The address of the engine whose callbacks this thread may be in.
    static RUNNING: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct SharedEngine {
    /// Gone once it has stopped.
    engine: Mutex<Option<Engine>>,
    mailbox: Arc<Mailbox<Command>>,
    /// Its registry can be read when a sleeping connection has something to do.
    host: Arc<StreamHost>,
    /// Whether a driver holds the engine, or waits for it.
    is_driven: AtomicBool,
    /// Whether a driver has finished since the engine's thread last looked.
    was_driven: AtomicBool,
    is_standing_by: AtomicBool,
}

impl SharedEngine {
    pub(crate) fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self {
            mailbox: engine.mailbox.clone(),
            host: engine.stream_host.clone(),
            engine: Mutex::new(Some(engine)),
            is_driven: AtomicBool::new(false),
            was_driven: AtomicBool::new(false),
            is_standing_by: AtomicBool::new(false),
        })
    }

    /// The work of the engine's own thread, until the engine stops.
    pub(crate) fn run(&self) {
        RUNNING.set(self.address());
        loop {
            self.stand_by();
            let mut guard = self.engine.lock();
            let engine = guard.as_mut().expect("only this thread takes it");
            let mut timeout = Some(Duration::ZERO);
            while timeout == Some(Duration::ZERO) && !self.is_driven.load(SeqCst) {
                let moved = engine.turn();
                if engine.has_stopped() {
                    return guard.take().expect("it is there").finish();
                }
                timeout = engine.timeout();
                if !moved && timeout == Some(Duration::ZERO) {
                    // The cores belong to the application: spin only on one that nothing else wants.
                    thread::yield_now();
                }
            }
            drop(guard);
            self.mailbox.sleep(Some(self.host.registry.as_fd()), timeout);
        }
    }

    /// Waits for as long as drivers keep coming, and none has left work behind.
    fn stand_by(&self) {
        self.is_standing_by.store(true, SeqCst);
        while self.is_driven.load(SeqCst) || (self.was_driven.swap(false, SeqCst) && self.mailbox.is_empty())
        {
            self.mailbox.sleep(None, Some(STANDBY));
        }
        self.is_standing_by.store(false, SeqCst);
    }

    /// Whether this thread is inside one of the engine's callbacks.
    pub(crate) fn is_running_here(&self) -> bool {
        RUNNING.get() == self.address()
    }

    pub(crate) fn drive(&self) -> Option<Driver<'_>> {
        if RUNNING.get() != 0 || self.mailbox.is_inherited() || self.is_driven.swap(true, SeqCst) {
            return None;
        }
        // The engine's thread lets go at the end of its turn. A callback may make that long.
        for _ in 0..HANDOVER_TRIES {
            if let Some(engine) = self.engine.try_lock() {
                self.mailbox.set_polled(true);
                return Some(Driver { shared: self, engine: Some(engine), has_work_left: true });
            }
            thread::yield_now();
        }
        self.is_driven.store(false, SeqCst);
        self.mailbox.wake();
        None
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// The right to run an endpoint's engine on this thread; see [`Endpoint::drive`](crate::Endpoint::drive).
///
/// Nothing moves on the endpoint but in [`poll`](Self::poll). Dropping it wakes the endpoint's own thread.
pub struct Driver<'a> {
    shared: &'a SharedEngine,
    /// Gone only while it is dropped.
    engine: Option<MutexGuard<'a, Option<Engine>>>,
    has_work_left: bool,
}

impl Driver<'_> {
    /// Takes one turn, which may run any of the endpoint's callbacks, and says whether anything moved.
    pub fn poll(&mut self) -> bool {
        let Some(engine) = self.engine.as_deref_mut().and_then(Option::as_mut) else { return false };
        RUNNING.set(self.shared.address());
        let moved = engine.turn();
        RUNNING.set(0);
        moved
    }

    /// Lets go without a wake-up, for a caller that has what it waited for and may soon be back.
    ///
    /// What peers send meanwhile waits for up to two milliseconds. What this process starts does not wait.
    pub fn finish(mut self) {
        self.has_work_left = false;
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        let SharedEngine { mailbox, is_driven, was_driven, is_standing_by, .. } = self.shared;
        let is_stopping =
            self.engine.take().is_some_and(|engine| engine.as_ref().is_some_and(Engine::is_stopping));
        let is_urgent = self.has_work_left || is_stopping;
        was_driven.store(!is_urgent, SeqCst);
        let has_commands = mailbox.set_polled(false);
        is_driven.store(false, SeqCst);
        if is_urgent || has_commands || !is_standing_by.load(SeqCst) {
            mailbox.wake();
        }
    }
}
