//! The one VE process of this host process, for any thread to use.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{process, thread};

use tfwire_api::sync::Mutex;
use tfwire_api::{Context, Error, ErrorKind, MemoryKind, Result, Segment};

use crate::Settings;
use crate::aveo::Process;
use crate::card::{Card, address, ve_memory};
use crate::driver::{Copy, Driver, Health, Order, Report, stopped};

/// How long an exiting process waits for a card that does not answer.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

static DEVICE: OnceLock<Device> = OnceLock::new();

/// A process on a Vector Engine, which lasts until the host's exits.
///
/// After a fault of the card, every copy and allocation fails with that first cause.
pub struct Device {
    orders: Sender<Order>,
    health: Arc<Health>,
    /// By the address that was handed out.
    blocks: Mutex<BTreeMap<u64, Block>>,
    /// The host process that has the driver's thread.
    owner: u32,
    /// What that thread says once it has opened the card. It hangs up when it ends.
    news: Mutex<Receiver<Result<Option<Error>>>>,
}

struct Block {
    /// The VE's `malloc` gave this.
    base: u64,
    len: usize,
}

impl Device {
    /// What [`allocate`](Self::allocate) aligns to.
    pub const ALIGNMENT: usize = 256;

    /// Starts the VE process, unless it runs: the first `settings` that work are the ones that count.
    ///
    /// If it has to do without DMA, `advise` is told why, and what to do about it.
    pub fn open(settings: &Settings, advise: impl FnOnce(&str)) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _opening = OPENING.lock();
        if let Some(device) = Self::get() {
            return device.status().map(|()| device);
        }
        let device = Self::spawn(settings.clone())?;
        if let Some(obstacle) = device.news.lock().recv().map_err(|_| stopped())?? {
            advise(&format!("copies to and from the Vector Engine go without DMA: {obstacle}"));
        }
        // SAFETY: the handler is a function that stays loaded for as long as it is registered.
        unsafe { libc::atexit(stop_at_exit) };
        Ok(DEVICE.get_or_init(|| device))
    }

    /// The device, if it has been opened.
    pub fn get() -> Option<&'static Self> {
        DEVICE.get()
    }

    /// Why it is out of use, if it is.
    pub fn status(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(ErrorKind::Unusable.because("a forked process cannot use its parent's Vector Engine"));
        }
        self.health.status()
    }

    /// `len` bytes on the VE, which hold anything; or nothing, if the card is full.
    pub fn allocate(&self, len: usize) -> Result<Option<Segment>> {
        let Some(padded) = len.checked_add(Self::ALIGNMENT) else { return Ok(None) };
        let Some(base) = self.call(move |process| process.allocate(padded))? else { return Ok(None) };
        let start = base.next_multiple_of(Self::ALIGNMENT as u64);
        self.blocks.lock().insert(start, Block { base, len });
        Ok(Some(ve_memory(start, len)))
    }

    /// Frees the allocation that starts at `data`. No copy may still be using it.
    pub fn free(&self, data: *mut u8) -> Result<()> {
        let block = self.blocks.lock().remove(&(data.addr() as u64));
        let unknown = || ErrorKind::Refused.because(format!("no memory of the VE's starts at {data:p}"));
        let Block { base, .. } = block.ok_or_else(unknown)?;
        self.call(move |process| process.free(base))
    }

    /// Refuses `memory` unless it lies in one allocation. A stray address would end the VE process.
    pub(crate) fn admit(&self, memory: Segment) -> Result<()> {
        let blocks = self.blocks.lock();
        let room = blocks
            .range(..=address(memory))
            .next_back()
            .and_then(|(start, block)| block.len.checked_sub((address(memory) - start) as usize));
        if memory.kind == MemoryKind::Ve && room.is_some_and(|room| memory.len <= room) {
            return Ok(());
        }
        let Segment { data, len, .. } = memory;
        Err(ErrorKind::Refused.because(format!("the {len} bytes at {data:p} are not allocated on the VE")))
    }

    /// Queues a copy, in no order with any other.
    ///
    /// # Safety
    /// Its segments are equally long and not empty. One at least was [admitted](Self::admit), and one
    /// that was not is the host's. Both are valid until it is reported.
    pub(crate) unsafe fn submit(&self, copy: Copy) {
        match self.status() {
            // If the driver has stopped, dropping the order reports that.
            Ok(()) => _ = self.orders.send(Order::Copy(copy)),
            fault => copy.report.send(fault),
        }
    }

    /// Copies, and waits for that.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    pub(crate) unsafe fn copy(&self, from: Segment, to: Segment) -> Result<()> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let report = Report::new(move |result| _ = sender.send(result));
        // SAFETY: by the caller, who is kept here until the report.
        unsafe { self.submit(Copy { from, to, abandoned: None, report }) };
        receiver.recv().map_err(|_| stopped())?
    }

    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Process) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.status()?;
        let (sender, receiver) = mpsc::sync_channel(1);
        let _ = self.orders.send(Order::Run(Box::new(move |card| _ = sender.send(call(card.process())))));
        self.health.watch(receiver.recv().map_err(|_| stopped())?)
    }

    fn is_inherited(&self) -> bool {
        process::id() != self.owner
    }

    fn spawn(settings: Settings) -> Result<Self> {
        let ((orders, inbox), (tell, news)) = (mpsc::channel(), mpsc::channel());
        let health = Arc::new(Health::default());
        let shared = health.clone();
        let drive = move || match Card::open(&settings) {
            Ok((card, obstacle)) => {
                let _ = tell.send(Ok(obstacle));
                Driver::new(card, shared).run(&inbox);
            }
            Err(error) => _ = tell.send(Err(error)),
        };
        let spawned = thread::Builder::new().name("tfwire-ve".into()).spawn(drive);
        spawned.context(ErrorKind::Unusable, "cannot start a thread for the Vector Engine")?;
        Ok(Self { orders, health, blocks: Mutex::default(), owner: process::id(), news: Mutex::new(news) })
    }
}

/// libveo's own destructors would otherwise run under a thread that is still calling it.
extern "C" fn stop_at_exit() {
    if let Some(device) = Device::get().filter(|device| !device.is_inherited()) {
        let _ = device.orders.send(Order::Stop);
        let _ = device.news.lock().recv_timeout(EXIT_PATIENCE);
    }
}
