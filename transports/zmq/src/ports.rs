//! Where a link listens.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use tfwire_api::{Context, ErrorKind, Result};
use zmq::Socket;

/// A range of ports, written `7000` or `7000-7063`.
#[derive(Clone, Copy)]
pub(crate) struct Ports {
    first: u16,
    last: u16,
}

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.parse(), last.parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err("expected a port, or a range such as 7000-7063"),
        }
    }
}

/// Binds `socket` to the first free one of `ports`, or to any port, and returns it.
pub(crate) fn bind(socket: &Socket, address: IpAddr, ports: Option<Ports>) -> Result<u16> {
    let doing = format!("listening on {address} with ZeroMQ");
    socket.set_ipv6(address.is_ipv6()).context(ErrorKind::Unusable, &doing)?;
    let Ports { first, last } = ports.unwrap_or(Ports { first: 0, last: 0 });
    let mut attempts =
        (first..=last).map(|port| socket.bind(&format!("tcp://{}", SocketAddr::new(address, port))));
    let bound = attempts.find(|&bound| bound != Err(zmq::Error::EADDRINUSE)).ok_or_else(|| {
        ErrorKind::Unusable
            .because(format!("{doing}: ports {first} to {last} are taken; widen TFWIRE_ZMQ_PORTS"))
    })?;
    let endpoint = bound.and_then(|()| socket.get_last_endpoint()).context(ErrorKind::Unusable, &doing)?;
    let port = endpoint.unwrap_or_default().rsplit(':').next().unwrap_or_default().parse();
    port.context(ErrorKind::Unusable, &doing)
}
