//! A runtime's transports to accelerators. None is opened until its memory is seen.
//!
//! Endpoints share them because they share the pool, and a driver pins a page only once.

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::fork::PerProcess;
use tfwire_api::sync::Mutex;
use tfwire_api::{Link, MemoryKind, Segment, Side, Transport};

use super::host::EndpointHost;
use crate::proto::check_device_memory;
use crate::{Code, Result, Runtime};

#[derive(Default)]
pub(crate) struct Devices(PerProcess<Mutex<Vec<Device>>>);

type Device = (MemoryKind, Arc<dyn Transport>);

impl Runtime {
    /// Succeeds if tensors can leave from and land in `memory`, and otherwise says why not.
    pub fn reaches(&self, memory: Segment) -> Result<()> {
        if memory.kind == MemoryKind::Host {
            return Ok(());
        }
        let mut link = self.link_to(memory.kind, Waker::noop().clone())?;
        let checked = check_device_memory(&mut *link, memory);
        // Nothing was posted, so it is quiet at once.
        link.close();
        checked
    }

    /// Pins pool memory where it lies, so that the application's own copy of it to a device of that
    /// `kind` needs no other before it. It stays pinned until the pool frees it.
    ///
    /// Says whether it is pinned now. Only buffers of 128 KiB and more can be.
    pub fn pin(&self, memory: Segment, kind: MemoryKind) -> bool {
        self.pool().allocation(memory).is_some() && self.device(kind).is_ok_and(|device| device.pin(memory))
    }

    pub(crate) fn link_to(&self, kind: MemoryKind, waker: Waker) -> Result<Box<dyn Link>> {
        let link = self.device(kind).and_then(|it| it.link(Side::Dialer, waker).map_err(|it| it.message));
        link.map_err(|why| Code::FailedPrecondition.because(format!("{kind} memory is out of reach: {why}")))
    }

    fn device(&self, kind: MemoryKind) -> std::result::Result<Arc<dyn Transport>, String> {
        let mut opened = self.devices().0.get().lock();
        if let Some((_, transport)) = opened.iter().find(|&&(of, _)| of == kind) {
            return Ok(transport.clone());
        }
        let provider = self.catalog().device(kind).ok_or("no transport is linked in for it")?;
        let transport = provider.open(EndpointHost::local(self)).map_err(|error| error.message)?.into();
        self.pool().watch(&transport);
        opened.push((kind, transport.clone()));
        Ok(transport)
    }
}
