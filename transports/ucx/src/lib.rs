//! The UCX transport: tagged messages over whichever lanes UCX finds best, in peer-failure mode.
//!
//! Each link has a UCP worker to itself. So links share no lock, each has its own descriptor, and
//! destroying the worker ends UCX's use of the link's memory, whatever state the peer is in.
//!
//! The crate `tfwire` opens it as a plug-in, or links it in under its feature `ucx`. Here the test
//! rig drives the two ends of a link by itself:
//!
//! ```
//! use tfwire_conformance::Rig;
//!
//! let rig = Rig::new(tfwire_ucx::Ucx).setting("UCX_NET_DEVICES", "lo");
//! rig.run(|dialer| dialer.send_now(b"tensor"), |listener| assert_eq!(listener.recv_now(6), b"tensor"));
//! ```

mod config;
mod connection;
mod context;
mod link;
mod peer_process;
mod queue;
mod sideband;
mod signals;
mod worker;

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::{Host, Link, Provider, Result, Setting, Side, Transport, export_plugin};
use tfwire_cuda::Trial;

use crate::context::Context;
use crate::link::UcxLink;

export_plugin!(tfwire_plugin_ucx, Ucx);

/// The UCX transport.
#[derive(Default)]
pub struct Ucx;

impl Provider for Ucx {
    fn name(&self) -> &str {
        "ucx"
    }

    fn settings(&self) -> Vec<Setting> {
        config::SETTINGS.to_vec()
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let context = Arc::new(Context::new(&config::overrides(&*host)?)?);
        Ok(Box::new(UcxTransport { host, context }))
    }
}

struct UcxTransport {
    host: Arc<dyn Host>,
    context: Arc<Context>,
}

impl Transport for UcxTransport {
    fn link(&self, side: Side, _waker: Waker) -> Result<Box<dyn Link>> {
        static TRIAL: Trial = Trial::new();
        let make = |side, takes| -> Result<Box<dyn Link>> {
            Ok(Box::new(UcxLink::new(self.host.clone(), self.context.clone(), side, takes)?))
        };
        make(side, TRIAL.kinds(&*self.host, ("UCX", self.context.knows_cuda()), &make))
    }

    fn needs_socket(&self) -> bool {
        true
    }
}
