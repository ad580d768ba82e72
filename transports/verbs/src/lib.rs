//! The verbs transport: reliable queue pairs on InfiniBand and RoCE, through libibverbs.
//!
//! A link has a *mailbox* for messages, and on each port a *rail* for reads and writes:
//!
//! ```text
//!  protection domain      here                      the peer
//!  the port's             mailbox    <── sends ──>  mailbox
//!  the port's             requester  ── RDMA ────>  responder
//!  this peer's alone      responder  <──── RDMA ──  requester
//! ```
//!
//! Three things follow from that split:
//! - A registration for our own use is made once and serves all peers, yet none of them can name
//!   it. A key opens the exposed bytes only, to one peer only, and needs no memory windows.
//! - A message never queues behind a tensor.
//! - A failed read stops its rail, not the link, and the mailbox carries the repair.
//!
//! The crate `tfwire` opens it as a plug-in, or links it in under its feature `verbs`. Where it cannot
//! run, it says why:
//!
//! ```
//! use tfwire_api::{ErrorKind, Provider};
//! use tfwire_conformance::Rig;
//! use tfwire_verbs::Verbs;
//!
//! let host = Rig::new(Verbs).setting("RDMA_DEVICE", "absent").host();
//! assert_eq!(Verbs.check(host).unwrap_err().kind, ErrorKind::Unusable);
//! ```

mod credits;
mod gpu;
mod ibv;
mod link;
mod mailbox;
mod pins;
mod port;
mod probe;
mod rail;
mod route;
mod select;
mod settings;
mod topology;
mod transfers;
mod wire;

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::{Allocation, Host, Level, Link, Provider, Result, Setting, Side, Transport, export_plugin};
use tfwire_cuda::Gpu;

use crate::gpu::GpuDirect;
use crate::link::VerbsLink;
use crate::pins::Pins;
use crate::port::Port;

/// The verbs transport.
#[derive(Default)]
pub struct Verbs;

export_plugin!(tfwire_plugin_verbs, Verbs);

impl Provider for Verbs {
    fn name(&self) -> &str {
        "verbs"
    }

    fn settings(&self) -> Vec<Setting> {
        settings::declared()
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let ports = Port::open_chosen(&*host, &[])?;
        Ok(Box::new(VerbsTransport { ports, pins: Arc::new(Pins::new(host, None)) }))
    }
}

/// The verbs transport on the card that is nearest to the GPUs, which reads their memory directly where it can.
#[derive(Default)]
pub struct Gdr;

export_plugin!(tfwire_plugin_gdr, Gdr);

impl Provider for Gdr {
    fn name(&self) -> &str {
        "gdr"
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        // A task without a GPU, as a parameter server often is, still talks to those that have one.
        let gpus =
            Gpu::in_use().and_then(|gpus| gpus.into_iter().map(Gpu::pci_address).collect::<Result<Vec<_>>>());
        let ports = Port::open_chosen(&*host, gpus.as_deref().unwrap_or_default())?;
        let port = &ports[0].choice.port;
        host.log(
            Level::Info,
            &match gpus {
                Ok(gpus) => format!("gdr uses {port}, for the GPUs at {}", gpus.join(", ")),
                Err(why) => format!("gdr uses {port}, for host memory only: {why}"),
            },
        );
        Ok(Box::new(VerbsTransport { ports, pins: Arc::new(Pins::new(host, Some(GpuDirect::default()))) }))
    }
}

struct VerbsTransport {
    ports: Vec<Arc<Port>>,
    pins: Arc<Pins>,
}

impl Transport for VerbsTransport {
    fn link(&self, side: Side, _waker: Waker) -> Result<Box<dyn Link>> {
        // Most drivers lock a link's queues in memory, which the cache may have used up.
        let attempt = || VerbsLink::new(side, &self.ports, &self.pins);
        Ok(Box::new(
            attempt().or_else(|error| if self.pins.release_idle() { attempt() } else { Err(error) })?,
        ))
    }

    fn forget(&self, allocation: Allocation) {
        self.pins.forget(allocation);
    }
}

impl Drop for VerbsTransport {
    fn drop(&mut self) {
        // Links may live on, but `forget` can no longer reach them.
        self.pins.stop_caching();
    }
}
