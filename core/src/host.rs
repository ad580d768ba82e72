use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tfwire_api::{Allocation, ErrorKind, Host, Level, Result, Segment};

use crate::{Buffer, Runtime};

/// The runtime, as one endpoint's transports see it.
pub(crate) struct EndpointHost {
    runtime: Runtime,
    address: IpAddr,
    /// By address.
    lent: Mutex<HashMap<usize, Buffer>>,
}

impl EndpointHost {
    pub(crate) fn shared(runtime: &Runtime, address: IpAddr) -> Arc<dyn Host> {
        Arc::new(Self { runtime: runtime.clone(), address, lent: Mutex::default() })
    }
}

impl Host for EndpointHost {
    fn address(&self) -> IpAddr {
        self.address
    }

    fn setting(&self, name: &str) -> Option<String> {
        self.runtime.settings().variable(name).map(str::to_owned)
    }

    fn log(&self, level: Level, message: &str) {
        match level {
            Level::Warn => tracing::warn!("{message}"),
            Level::Info => tracing::info!("{message}"),
            Level::Debug => tracing::debug!("{message}"),
        }
    }

    fn helpers(&self) -> usize {
        self.runtime.helpers().limit()
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        self.runtime.helpers().spawn(job);
    }

    fn allocate(&self, len: usize) -> Result<Segment> {
        let buffer =
            self.runtime.pool().stage(len).map_err(|error| ErrorKind::Refused.because(error.message))?;
        let memory = buffer.segment();
        self.lent.lock().insert(memory.data.addr(), buffer);
        Ok(memory)
    }

    unsafe fn free(&self, memory: Segment) {
        let buffer = self.lent.lock().remove(&memory.data.addr());
        // Outside the lock: the pool may call back into the transport.
        drop(buffer);
    }

    fn allocation(&self, memory: Segment) -> Option<Allocation> {
        self.runtime.pool().allocation(memory)
    }
}
