//! The ZeroMQ transport: a PAIR socket for each link, which sends from the tensor's own memory.
//!
//! By default ZeroMQ hides a lost connection and queues without limit. Here it never reconnects, and
//! both of its queues are bounded. It chooses where a message lands, so receiving takes one copy.
//!
//! The crate `tfwire` opens it as a plug-in, or links it in under its feature `zmq`. Here the test
//! rig drives the two ends of a link by itself:
//!
//! ```
//! use tfwire_conformance::Rig;
//!
//! let rig = Rig::new(tfwire_zmq::Zmq);
//! rig.run(|dialer| dialer.send_now(b"tensor"), |listener| assert_eq!(listener.recv_now(6), b"tensor"));
//! ```

mod auth;
mod context;
mod link;
mod monitor;
mod ports;
mod queue;
mod zero_copy;

use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;

use tfwire_api::{Host, Link, Provider, Result, Setting, Side, Transport, export_plugin};

use crate::context::Context;
use crate::link::ZmqLink;
use crate::ports::Ports;

export_plugin!(tfwire_plugin_zmq, Zmq);

const PORTS: Setting = Setting::new(
    "TFWIRE_ZMQ_PORTS",
    "",
    "The ports to listen on, one for each peer, as 7000-7063; any, if unset.",
);
const THREADS: Setting =
    Setting::new("TFWIRE_ZMQ_THREADS", "2", "The number of ZeroMQ's I/O threads in a process.");

/// The ZeroMQ transport.
#[derive(Default)]
pub struct Zmq;

impl Provider for Zmq {
    fn name(&self) -> &str {
        "zmq"
    }

    fn settings(&self) -> Vec<Setting> {
        vec![PORTS, THREADS]
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let (address, ports) = (host.address().to_canonical(), PORTS.get(&*host)?);
        Ok(Box::new(ZmqTransport { context: Context::get(THREADS.get(&*host)?)?, address, ports }))
    }

    /// The library is built in, so only a setting can be wrong; opening would start its threads.
    fn check(&self, host: Arc<dyn Host>) -> Result<()> {
        PORTS.get::<Ports>(&*host)?;
        THREADS.get::<context::Threads>(&*host).map(drop)
    }
}

struct ZmqTransport {
    context: &'static Context,
    address: IpAddr,
    ports: Option<Ports>,
}

impl Transport for ZmqTransport {
    fn link(&self, side: Side, waker: Waker) -> Result<Box<dyn Link>> {
        let mut link = ZmqLink::new(self.context, waker)?;
        match side {
            Side::Listener => link.listen(self.address, self.ports)?,
            Side::Dialer => link.monitor(self.context)?,
        }
        Ok(Box::new(link))
    }

    /// Only to learn the peer's address, which an endpoint that listens on all interfaces cannot put in its
    /// offer.
    fn needs_socket(&self) -> bool {
        true
    }
}
