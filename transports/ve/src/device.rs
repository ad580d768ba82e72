//! The one VE process of this host process, for any thread to use.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use tfwire_api::fork::Origin;
use tfwire_api::sync::Mutex;
use tfwire_api::{Context, Error, ErrorKind, MemoryKind, Result, Segment};

use crate::aveo::{VeProcess, address, ve_memory};
use crate::driver::{Callback, Card, Command, CopyRequest, Driver, Health, stopped};
use crate::settings::Settings;

/// How long an exiting process waits for a card that does not respond.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

static DEVICE: OnceLock<Device> = OnceLock::new();

/// A process on a Vector Engine, which lasts until the host's exits.
///
/// After a fault of the card, every copy and allocation fails with that first cause.
pub struct Device {
    commands: Sender<Command>,
    health: Arc<Health>,
    /// The allocations, by the address that was handed out.
    allocations: Mutex<BTreeMap<u64, Allocation>>,
    /// The process that has the driver's thread.
    origin: Origin,
    /// The driver's thread sends the result of opening the card. The channel closes when that thread ends.
    opened: Mutex<Receiver<Result<Option<Error>>>>,
}

struct Allocation {
    /// The unaligned address from the VE's `malloc`.
    base: u64,
    len: usize,
}

impl Device {
    /// What [`allocate`](Self::allocate) aligns to.
    pub const ALIGNMENT: usize = 256;

    /// Starts the VE process, unless it is running: only the first `settings` that work take effect.
    ///
    /// If DMA is unavailable, `advise` is called with the reason and a remedy.
    pub fn open(settings: &Settings, advise: impl FnOnce(&str)) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _opening = OPENING.lock();
        if let Some(device) = Self::get() {
            device.status()?;
            return Ok(device);
        }
        let device = Self::spawn(settings.clone())?;
        if let Some(why) = device.opened.lock().recv().map_err(|_| stopped())?? {
            advise(&format!("copies to and from the Vector Engine go without DMA: {why}"));
        }
        // SAFETY: the handler is a function that stays loaded for as long as it is registered.
        unsafe { libc::atexit(stop_at_exit) };
        Ok(DEVICE.get_or_init(|| device))
    }

    /// The device, if it has been opened.
    pub fn get() -> Option<&'static Self> {
        DEVICE.get()
    }

    /// Fails with the reason if the device can no longer be used.
    pub fn status(&self) -> Result<()> {
        if self.origin.is_inherited() {
            return Err(ErrorKind::Unusable.because("a forked process cannot use its parent's Vector Engine"));
        }
        self.health.status()
    }

    /// Allocates `len` uninitialised bytes on the VE. `None` if the card is full.
    pub fn allocate(&self, len: usize) -> Result<Option<Segment>> {
        let Some(padded) = len.checked_add(Self::ALIGNMENT) else { return Ok(None) };
        let Some(base) = self.call(move |process| process.allocate(padded))? else { return Ok(None) };
        let start = base.next_multiple_of(Self::ALIGNMENT as u64);
        self.allocations.lock().insert(start, Allocation { base, len });
        Ok(Some(ve_memory(start, len)))
    }

    /// Frees the allocation that starts at `data`. No copy may still be using it.
    pub fn free(&self, data: *mut u8) -> Result<()> {
        let allocation = self.allocations.lock().remove(&(data.addr() as u64));
        let unknown = || ErrorKind::Refused.because(format!("no allocation on the VE starts at {data:p}"));
        let Allocation { base, .. } = allocation.ok_or_else(unknown)?;
        self.call(move |process| process.free(base))
    }

    /// Refuses `memory` unless it lies in one allocation. A stray address would end the VE process.
    pub(crate) fn admit(&self, memory: Segment) -> Result<()> {
        let allocations = self.allocations.lock();
        let room = allocations
            .range(..=address(memory))
            .next_back()
            .and_then(|(start, allocation)| allocation.len.checked_sub((address(memory) - start) as usize));
        if memory.kind == MemoryKind::Ve && room.is_some_and(|room| memory.len <= room) {
            return Ok(());
        }
        let Segment { data, len, .. } = memory;
        Err(ErrorKind::Refused.because(format!("the {len} bytes at {data:p} are not allocated on the VE")))
    }

    /// Queues a copy, in no order with any other.
    ///
    /// # Safety
    /// Its segments are equally long and not empty. At least one was [admitted](Self::admit), and one that
    /// was not is host memory. Both are valid until the copy's callback has run.
    pub(crate) unsafe fn submit(&self, copy: CopyRequest) {
        match self.status() {
            // If the driver has stopped, dropping the command calls the callback with an error.
            Ok(()) => _ = self.commands.send(Command::Copy(copy)),
            fault => copy.callback.call(fault),
        }
    }

    /// Copies, and waits for that.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    pub(crate) unsafe fn copy(&self, from: Segment, to: Segment) -> Result<()> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let callback = Callback::new(move |result| _ = sender.send(result));
        // SAFETY: by the caller, who is blocked here until the callback has run.
        unsafe { self.submit(CopyRequest { from, to, abandoned: None, callback }) };
        receiver.recv().map_err(|_| stopped())?
    }

    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&VeProcess) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.status()?;
        let (sender, receiver) = mpsc::sync_channel(1);
        let _ = self.commands.send(Command::Run(Box::new(move |card| _ = sender.send(call(card.process())))));
        self.health.watch(receiver.recv().map_err(|_| stopped())?)
    }

    fn spawn(settings: Settings) -> Result<Self> {
        let ((commands, inbox), (send_opened, opened)) = (mpsc::channel(), mpsc::channel());
        let health = Arc::new(Health::default());
        let shared = health.clone();
        let drive = move || match Card::open(&settings) {
            Ok((card, why)) => {
                let _ = send_opened.send(Ok(why));
                Driver::new(card, shared).run(&inbox);
            }
            Err(error) => _ = send_opened.send(Err(error)),
        };
        let spawned = thread::Builder::new().name("tfwire-ve".into()).spawn(drive);
        spawned.context(ErrorKind::Unusable, "cannot start a thread for the Vector Engine")?;
        Ok(Self {
            commands,
            health,
            allocations: Mutex::default(),
            origin: Origin::here(),
            opened: Mutex::new(opened),
        })
    }
}

/// Stops the driver's thread, since libveo's destructors would otherwise run while that thread still calls
/// it.
extern "C" fn stop_at_exit() {
    if let Some(device) = Device::get().filter(|device| !device.origin.is_inherited()) {
        let _ = device.commands.send(Command::Stop);
        let _ = device.opened.lock().recv_timeout(EXIT_TIMEOUT);
    }
}
