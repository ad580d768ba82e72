//! The suite, over both versions of IP and over TLS.

use std::net::Ipv6Addr;

use tfwire_conformance::{Rig, conformance};
use tfwire_tcp::Tcp;

conformance!(direct, Rig::new(Tcp));
conformance!(ipv6, Rig::new(Tcp).address(Ipv6Addr::LOCALHOST.into()));
conformance!(through_the_table, Rig::through_table::<Tcp>());
conformance!(tls, Rig::new(Tcp).setting("TFWIRE_TCP_TLS", "1").setting("TFWIRE_SECRET", "set"));
