use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use tfwire_api::sync::Mutex;
use tfwire_api::{Allocation, ErrorKind, Host, Level, Result, Segment};

use super::helpers::Helpers;
use crate::{Buffer, Pool, Runtime, Settings};

/// The part of a runtime that transports keep. They cannot keep all of it, since it keeps some of them.
pub(crate) struct Services {
    pub(crate) settings: Settings,
    pub(crate) pool: Pool,
    pub(crate) helpers: Helpers,
}

/// The runtime, as one endpoint's transports see it.
pub(crate) struct EndpointHost {
    services: Arc<Services>,
    address: IpAddr,
    /// By address.
    lent: Mutex<HashMap<usize, Buffer>>,
}

impl EndpointHost {
    pub(crate) fn shared(runtime: &Runtime, address: IpAddr) -> Arc<dyn Host> {
        Arc::new(Self { services: runtime.services().clone(), address, lent: Mutex::default() })
    }

    /// For a transport that no peer will dial.
    pub(crate) fn local(runtime: &Runtime) -> Arc<dyn Host> {
        Self::shared(runtime, Ipv4Addr::LOCALHOST.into())
    }
}

impl Host for EndpointHost {
    fn address(&self) -> IpAddr {
        self.address
    }

    fn setting(&self, name: &str) -> Option<String> {
        self.services.settings.variable(name).map(str::to_owned)
    }

    fn log(&self, level: Level, message: &str) {
        match level {
            Level::Warn => tracing::warn!("{message}"),
            Level::Info => tracing::info!("{message}"),
            Level::Debug => tracing::debug!("{message}"),
        }
    }

    fn helpers(&self) -> usize {
        self.services.helpers.limit()
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        self.services.helpers.spawn(job);
    }

    fn allocate(&self, len: usize) -> Result<Segment> {
        let buffer =
            self.services.pool.stage(len).map_err(|error| ErrorKind::Refused.because(error.message))?;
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
        self.services.pool.allocation(memory)
    }
}
