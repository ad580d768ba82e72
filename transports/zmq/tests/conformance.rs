//! The suite, over both versions of IP.

use std::net::Ipv6Addr;

use tfwire_conformance::{Rig, conformance};
use tfwire_zmq::Zmq;

conformance!(direct, Rig::new(Zmq));
conformance!(ipv6_through_the_table, Rig::through_table::<Zmq>().address(Ipv6Addr::LOCALHOST.into()));
