//! The MPI transport: tagged messages on a communicator that each pair of ranks has to itself.
//!
//! MPI has no descriptor to sleep on, so the socket that the core provides serves as a doorbell. Nor can it
//! cancel a send, so a closed link goes on discarding what its peer has sent.
//!
//! The crate `tfwire` opens it as a plug-in, or links it in under its feature `mpi`. It runs only in
//! a process that a launcher started:
//!
//! ```
//! use tfwire_api::Provider;
//! use tfwire_conformance::Rig;
//! use tfwire_mpi::Mpi;
//!
//! let refusal = Mpi.check(Rig::new(Mpi).host()).unwrap_err();
//! assert!(refusal.message.contains("mpirun"));
//! ```

mod doorbell;
mod drain;
mod handshake;
mod launcher;
mod link;
mod queue;
mod request;
mod runtime;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tfwire_api::{Host, Link, Provider, Result, Setting, Side, Transport, export_plugin};
use tfwire_cuda::Trial;

use crate::launcher::Job;
use crate::link::MpiLink;
use crate::runtime::Runtime;

export_plugin!(tfwire_plugin_mpi, Mpi);

const DISABLED: Setting =
    Setting::new("MPI_DISABLED", "0", "Has grpc+mpi carry its tensors over plain gRPC.");
const OPTIMAL_PATH: Setting = Setting::new(
    "MPI_OPTIMAL_PATH",
    "0",
    "Accepted for old job scripts; tensors always travel as raw buffers.",
);
const INIT_TIMEOUT: Setting = Setting::new(
    "TFWIRE_MPI_INIT_TIMEOUT",
    "120",
    "The seconds to wait for the other ranks to initialise MPI.",
);

/// The MPI transport.
#[derive(Default)]
pub struct Mpi;

impl Provider for Mpi {
    fn name(&self) -> &str {
        "mpi"
    }

    fn settings(&self) -> Vec<Setting> {
        vec![DISABLED, OPTIMAL_PATH, INIT_TIMEOUT]
    }

    /// Initialises MPI unless the program has. That waits for every rank to do the same.
    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let timeout = Duration::from_secs(INIT_TIMEOUT.get(&*host)?.unwrap_or_default());
        Ok(Box::new(MpiTransport { runtime: Runtime::get(Job::of_this_process()?, timeout)?, host }))
    }

    fn check(&self, host: Arc<dyn Host>) -> Result<()> {
        INIT_TIMEOUT.get::<u64>(&*host)?;
        Job::of_this_process()?;
        runtime::check_program()
    }
}

struct MpiTransport {
    runtime: &'static Runtime,
    host: Arc<dyn Host>,
}

impl Transport for MpiTransport {
    fn link(&self, side: Side, _waker: Waker) -> Result<Box<dyn Link>> {
        static TRIAL: Trial = Trial::new();
        let make = |_, takes| -> Result<Box<dyn Link>> { Ok(Box::new(MpiLink::new(self.runtime, takes)?)) };
        make(side, TRIAL.kinds(&*self.host, ("MPI", self.runtime.knows_cuda), &make))
    }

    fn needs_socket(&self) -> bool {
        true
    }
}
