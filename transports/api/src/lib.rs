//! What a tfwire transport implements, and what it gets from its host.
//!
//! A transport only moves bytes. Matching, chunking, batching, credits, deadlines, counters and the
//! failed state are written once, in the core, which also owns every thread.
//!
//! A [`Provider`] opens a [`Transport`], which makes a [`Link`] for each peer. Copies of this crate
//! share no state, so a plug-in may carry its own; see [`plugin`].
//!
//! A transport starts as a provider that says why it cannot run. Built as a `cdylib`, this is a plug-in:
//!
//! ```
//! use std::sync::Arc;
//! use tfwire_api::{ErrorKind, Host, Provider, Result, Transport, export_plugin};
//!
//! #[derive(Default)]
//! struct Photon;
//!
//! impl Provider for Photon {
//!     fn name(&self) -> &str {
//!         "photon"
//!     }
//!
//!     fn open(&self, _host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
//!         Err(ErrorKind::Unusable.because("there is no /dev/photon; load its driver"))
//!     }
//! }
//!
//! export_plugin!(tfwire_plugin_photon, Photon);
//! assert!(!tfwire_plugin_photon().is_null());
//! ```

pub mod device;
mod error;
pub mod fork;
mod host;
pub mod interfaces;
mod link;
mod memory;
pub mod plugin;
pub mod stream;
pub mod sync;

use std::sync::Arc;
use std::task::Waker;

pub use error::{Context, Error, ErrorKind, Result};
pub use host::{Allocation, Host, Level, Setting, Staging};
pub use link::{Access, Capabilities, Completion, Exposed, Link, MAX_KEY, MAX_OFFER, Op, OpId, Wait};
pub use memory::{MAX_SEGMENTS, MemoryKind, MemoryKinds, Segment, Segments};

/// A kind of transport, before anything of it is opened.
pub trait Provider: Send + Sync {
    /// The name in protocols, settings and counters, such as `tcp`.
    fn name(&self) -> &str;

    /// The settings that it reads through [`Host::setting`], for `tfwire info`.
    fn settings(&self) -> Vec<Setting> {
        Vec::new()
    }

    /// The memory that its links reach, if their peer is a [device] and not another endpoint. The core
    /// stages that kind of memory through them. A plug-in cannot be one.
    fn device(&self) -> Option<MemoryKind> {
        None
    }

    /// Opens the transport for one endpoint.
    ///
    /// If it cannot run here, the error says why in words that a user can act on.
    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>>;

    /// Says whether [`open`](Self::open) would succeed. Override it if opening leaves a trace.
    fn check(&self, host: Arc<dyn Host>) -> Result<()> {
        self.open(host).map(drop)
    }
}

/// One endpoint's instance of a transport. Its links may outlive it.
pub trait Transport: Send + Sync {
    /// Makes this side's end of a link, which is not connected yet.
    ///
    /// `waker` has the core call [`Link::progress`] soon. Any thread may use it.
    fn link(&self, side: Side, waker: Waker) -> Result<Box<dyn Link>>;

    /// Whether [`Link::connect`] is to be given a TCP socket to the peer.
    ///
    /// The core dials it to the endpoint's own port, so the user has no further port to open.
    fn needs_socket(&self) -> bool {
        false
    }

    /// Whether further links to a peer add bandwidth, as further sockets do. If so, the core makes some for
    /// bulk data, and may drive them on helper threads. A plug-in cannot ask for that.
    fn allows_streams(&self) -> bool {
        false
    }

    /// For a [device's](Provider::device) transport: pins the pool allocation that holds `memory`, for
    /// copies that others make, and says whether it is pinned.
    fn pin(&self, _memory: Segment) -> bool {
        false
    }

    /// Reports that a pool allocation is about to be unmapped: drop what is cached for it.
    fn forget(&self, _allocation: Allocation) {}
}

/// Which end of a link this is. A connected link is symmetric; this only breaks ties before that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The endpoint that asked for the link.
    Dialer,
    /// The endpoint that was asked.
    Listener,
}
