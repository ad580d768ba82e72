//! The copier behind a link: it hands copies to the driver's thread, and is woken when they complete.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Waker;

use tfwire_api::device::Copier;
use tfwire_api::{Completion, ErrorKind, MemoryKind, OpId, Result, Segment, Wait};

use crate::device::Device;
use crate::driver::{Callback, CopyRequest};

pub(crate) struct VeCopier {
    waker: Waker,
    sender: Sender<Completion>,
    ended: Receiver<Completion>,
    outstanding: usize,
    is_closed: Arc<AtomicBool>,
}

impl VeCopier {
    pub(crate) fn new(waker: Waker) -> Self {
        let (sender, ended) = mpsc::channel();
        Self { waker, sender, ended, outstanding: 0, is_closed: Arc::default() }
    }
}

impl Copier for VeCopier {
    const KIND: MemoryKind = MemoryKind::Ve;

    fn admit(&mut self, memory: Segment) -> Result<()> {
        device()?.status()?;
        device()?.admit(memory)
    }

    unsafe fn start(&mut self, id: OpId, from: Segment, to: Segment) -> Result<()> {
        let (device, sender, waker) = (device()?, self.sender.clone(), self.waker.clone());
        let callback = Callback::new(move |result| {
            let _ = sender.send(Completion { id, result: result.map(|()| from.len) });
            waker.wake();
        });
        self.outstanding += 1;
        // SAFETY: by the caller, since the link neither completes the copy nor closes before the callback.
        unsafe { device.submit(CopyRequest { from, to, abandoned: Some(self.is_closed.clone()), callback }) };
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let before = self.outstanding;
        // A fault fails each copy and not the link, so that the host's tensors still move.
        for completion in self.ended.try_iter() {
            self.outstanding -= 1;
            completions.push(completion);
        }
        Ok(self.outstanding < before)
    }

    fn arm(&mut self) -> Result<Wait> {
        Ok(Wait::Waker)
    }

    fn close(&mut self) -> bool {
        self.is_closed.store(true, Ordering::Relaxed);
        self.outstanding -= self.ended.try_iter().count();
        self.outstanding == 0
    }
}

fn device() -> Result<&'static Device> {
    Device::get().ok_or_else(|| ErrorKind::Refused.because("this process has no memory on a Vector Engine"))
}
