//! The shared-memory transport, between processes of one host and network namespace.
//!
//! Messages go through a pair of rings. A large tensor is copied once, by reading the sender's
//! memory on several threads. Where ptrace rules forbid that, it goes through the ring too, with the
//! sender's copy overlapping the receiver's. From GPU to GPU, it is read with CUDA's IPC.
//!
//! The rings are in a `memfd` and the socket that passes it has an abstract name. Neither is in any
//! file system, so nothing outlives the processes and the size of `/dev/shm` does not matter.
//!
//! The crate `tfwire` has it built in. Here the test rig drives the two ends of a link by itself:
//!
//! ```
//! use tfwire_conformance::Rig;
//!
//! let rig = Rig::new(tfwire_shm::Shm);
//! rig.run(|dialer| dialer.send_now(b"tensor"), |listener| assert_eq!(listener.recv_now(6), b"tensor"));
//! ```

mod channel;
#[doc(hidden)]
pub mod descriptors;
mod handshake;
mod link;
mod reader;
mod region;
mod remote;
mod ring;
mod yama;

/// The primitives of the ring. Its tests substitute loom's.
mod sync {
    pub(crate) use std::ptr::copy_nonoverlapping;
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::{Context, ErrorKind, Host, Level, Link, Provider, Result, Setting, Side, Transport};

use crate::handshake::Handshake;
use crate::link::ShmLink;

const READS: Setting = Setting::new(
    "TFWIRE_SHM_READS",
    "1",
    "Read large tensors straight from the sender's memory, where the kernel allows it.",
);

const LAUNCHER: Setting = Setting::new(
    "TFWIRE_LAUNCHER_PID",
    "",
    "The ancestor whose descendants may read this process under Yama. `tfwire run` sets it.",
);

/// The shared-memory transport.
#[derive(Default)]
pub struct Shm;

impl Provider for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn settings(&self) -> Vec<Setting> {
        vec![READS, LAUNCHER]
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        // A sandbox may forbid either.
        region::create().context(ErrorKind::Unusable, "cannot create shared memory")?;
        Handshake::new(Side::Dialer).context(ErrorKind::Unusable, "cannot listen on a Unix socket")?;
        Ok(Box::new(ShmTransport { reads: READS.is_on(&*host)?, launcher: LAUNCHER.get(&*host)?, host }))
    }
}

struct ShmTransport {
    host: Arc<dyn Host>,
    reads: bool,
    launcher: Option<u32>,
}

impl Transport for ShmTransport {
    fn link(&self, side: Side, waker: Waker) -> Result<Box<dyn Link>> {
        if self.reads
            && let Err(error) = yama::admit_job(self.launcher)
        {
            self.host.log(Level::Debug, &format!("shm cannot let the job's tasks read this one: {error}"));
        }
        let handshake =
            Handshake::new(side).context(ErrorKind::Unreachable, "cannot listen on a Unix socket")?;
        Ok(Box::new(ShmLink::new(self.host.clone(), waker, handshake, self.reads)))
    }
}
