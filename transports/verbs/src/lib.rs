//! The verbs transport: reliable queue pairs on InfiniBand and RoCE, through libibverbs.
//!
//! A link has an *eager channel* for messages, and on each port a *rail* for reads and writes:
//!
//! ```text
//!  protection domain      here                         the peer
//!  this peer's alone      channel    <── ring to ring ──>  channel
//!  the port's             requester  ─────── RDMA ──────>  responder
//!  this peer's alone      responder  <────── RDMA ───────  requester
//! ```
//!
//! Three things follow from that split:
//! - Memory that only this side names is registered once for all peers, and no peer can access it. A remote
//!   key covers only the exposed bytes, works for one peer only, and needs no memory windows.
//! - A message never queues behind a tensor that is being read.
//! - A failed read stops its rail, not the link, and the channel carries the repair.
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

mod ibv;
mod link;
mod memory;
mod ports;
mod settings;

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::{Allocation, Host, Level, Link, Provider, Result, Setting, Side, Transport, export_plugin};
use tfwire_cuda::Gpu;

use crate::link::VerbsLink;
use crate::memory::gpu::GpuDirect;
use crate::memory::registration::Registrar;
use crate::ports::port::Port;
use crate::settings::Settings;

/// Registering and deregistering this much takes about as long as copying it twice.
const COPY_LIMIT: usize = 1 << 20;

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
        Ok(Box::new(VerbsTransport::open(host, &[], None)?))
    }
}

/// The verbs transport on the card that is nearest to the GPUs, which reads their memory directly where it
/// can.
#[derive(Default)]
pub struct Gdr;

export_plugin!(tfwire_plugin_gdr, Gdr);

impl Provider for Gdr {
    fn name(&self) -> &str {
        "gdr"
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        // A task without a GPU, such as most parameter servers, must still reach the tasks that have one.
        let gpus =
            Gpu::in_use().and_then(|gpus| gpus.into_iter().map(Gpu::pci_address).collect::<Result<Vec<_>>>());
        let gpu = tfwire_cuda::may_move_directly(&*host).then(GpuDirect::default);
        let transport = VerbsTransport::open(host.clone(), gpus.as_deref().unwrap_or_default(), gpu)?;
        let port = &transport.ports[0].selected.port;
        host.log(
            Level::Info,
            &match gpus {
                Ok(gpus) => format!("gdr uses {port}, for the GPUs at {}", gpus.join(", ")),
                Err(why) => format!("gdr uses {port}, for host memory only: {why}"),
            },
        );
        Ok(Box::new(transport))
    }
}

struct VerbsTransport {
    ports: Vec<Arc<Port>>,
    registrar: Arc<Registrar>,
}

impl VerbsTransport {
    fn open(host: Arc<dyn Host>, gpus: &[String], gpu: Option<GpuDirect>) -> Result<Self> {
        let settings = Settings::read(&*host)?;
        let ports = Port::open_chosen(&host, &settings, gpus)?;
        let copy_limit = settings.copy_limit.or(ibv::children_inherit_regions().then_some(COPY_LIMIT));
        if copy_limit.is_none() {
            let notice = "verbs copies all tensors, since a forked child would lose those that are \
                          registered; a program that does not fork may set TFWIRE_VERBS_COPY_LIMIT=1MiB";
            host.log(Level::Info, notice);
        }
        Ok(Self { ports, registrar: Arc::new(Registrar::new(host, copy_limit, gpu)) })
    }
}

impl Transport for VerbsTransport {
    fn link(&self, side: Side, waker: Waker) -> Result<Box<dyn Link>> {
        Ok(Box::new(VerbsLink::new(side, &self.ports, &self.registrar, waker)?))
    }

    fn needs_socket(&self) -> bool {
        true
    }

    fn forget(&self, allocation: Allocation) {
        self.registrar.forget(allocation);
    }
}

impl Drop for VerbsTransport {
    fn drop(&mut self) {
        // Links may outlive the transport, but then nothing reports freed allocations, so nothing may stay
        // cached.
        self.registrar.stop_caching();
    }
}
