//! The TCP transport: vectored I/O between the kernel and the tensor's own memory.
//!
//! The core dials the socket, to the port that the endpoint already listens on, so names, IPv6,
//! NAT and authentication are settled before a link exists.
//!
//! The crate `tfwire` has it built in. Here the test rig drives the two ends of a link by itself:
//!
//! ```
//! use tfwire_conformance::Rig;
//!
//! let rig = Rig::new(tfwire_tcp::Tcp);
//! rig.run(|dialer| dialer.send_now(b"tensor"), |listener| assert_eq!(listener.recv_now(6), b"tensor"));
//! ```

mod identity;
mod link;
mod socket;
mod tls;

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::{Context, ErrorKind, Host, Link, Provider, Result, Setting, Side, Transport};

use crate::identity::Identity;
use crate::link::TcpLink;

const TLS: Setting = Setting::new(
    "TFWIRE_TCP_TLS",
    "0",
    "Encrypt what tcp carries, with TLS 1.3. Both sides need it, and TFWIRE_SECRET.",
);

/// The TCP transport.
#[derive(Default)]
pub struct Tcp;

impl Provider for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn settings(&self) -> Vec<Setting> {
        vec![TLS]
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let encrypts = TLS.is_on(&*host)?;
        if encrypts && host.setting("TFWIRE_SECRET").is_none() {
            return Err(ErrorKind::Unusable
                .because("TFWIRE_TCP_TLS needs TFWIRE_SECRET, or anyone could be the peer"));
        }
        let identity = encrypts.then(Identity::generate).transpose();
        Ok(Box::new(TcpTransport(identity.context(ErrorKind::Unusable, "cannot make a key for TLS")?)))
    }
}

/// It has an identity if it encrypts.
struct TcpTransport(Option<Identity>);

impl Transport for TcpTransport {
    fn link(&self, side: Side, _waker: Waker) -> Result<Box<dyn Link>> {
        Ok(Box::new(TcpLink::new(side, self.0.clone())))
    }

    fn needs_socket(&self) -> bool {
        true
    }

    fn allows_streams(&self) -> bool {
        true
    }
}
