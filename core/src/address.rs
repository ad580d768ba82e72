//! Names, addresses and ports: reading them, listening on them and dialing them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};
use std::{io, thread};

const LOOKUP_RETRY: Duration = Duration::from_millis(500);

/// Reads `HOST` or `HOST:PORT`. An IPv6 address needs its brackets only before a port.
pub fn parse_host_and_port(text: &str) -> Result<(String, Option<u16>), String> {
    let is_ipv6 =
        |host: &str| host.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok());
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !is_ipv6(text) && !text.ends_with(']') => {
            (host, Some(port.parse().map_err(|_| format!("{port:?} is not a port"))?))
        }
        _ => (text, None),
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if is_name || is_ipv6(host) {
        Ok((host.to_owned(), port))
    } else {
        Err(format!("{host:?} is not a host"))
    }
}

pub(crate) fn parse_host(text: &str) -> Result<String, String> {
    match parse_host_and_port(text)? {
        (host, None) => Ok(host),
        (_, Some(_)) => Err("expected a host without a port".into()),
    }
}

/// Writes what [`parse_host_and_port`] reads.
pub fn join(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Looks `address` up. Forks wait meanwhile, since a child would inherit the resolver's locks.
pub fn resolve(address: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    let _forks = tfwire_api::fork::postpone();
    Ok(address.to_socket_addrs()?.collect())
}

/// This machine's address on the way to `destination`. No packet is sent.
pub fn towards(destination: impl ToSocketAddrs) -> io::Result<IpAddr> {
    first_success(resolve(destination)?, |to| {
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(to)?;
        Ok(socket.local_addr()?.ip())
    })
}

/// Where a process listens that others know by `host`: there, or else on every interface.
///
/// That is for a name which does not resolve yet, as on Kubernetes, or which means loopback only on its own
/// machine, as Debian's 127.0.1.1 does.
pub fn interface_for(host: &str) -> &str {
    let is_literal = host.contains(':') || host.parse::<Ipv4Addr>().is_ok();
    let is_public = || resolve((host, 0)).is_ok_and(|all| !all.iter().any(|it| it.ip().is_loopback()));
    if is_literal || host.to_lowercase().contains("localhost") || is_public() {
        return host;
    }
    // IPv6's wildcard takes IPv4 too.
    if UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok() { "::" } else { "0.0.0.0" }
}

/// Listens on the first address of `host` that is this machine's, at the first free port.
/// The listener does not block.
pub(crate) fn listen(host: &str, ports: RangeInclusive<u16>) -> io::Result<TcpListener> {
    let listener = first_success(resolve((host, 0))?, |mut address| {
        first_success(ports.clone(), |port| {
            address.set_port(port);
            TcpListener::bind(address)
        })
    })?;
    // A whole cluster may connect at once; the kernel caps this at its own limit.
    rustix::net::listen(&listener, i32::MAX)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Connects to the first of `addresses` that answers. It blocks, also while a name is not known yet.
pub(crate) fn dial(addresses: impl ToSocketAddrs, timeout: Duration) -> io::Result<TcpStream> {
    let connect = |address: SocketAddr| {
        let socket = TcpStream::connect_timeout(&address, timeout)?;
        // Where nobody listens, the kernel may pick that very port to dial from, and join it to itself.
        if socket.local_addr()? == address {
            Err(io::ErrorKind::ConnectionRefused.into())
        } else {
            Ok(socket)
        }
    };
    let deadline = Instant::now() + timeout;
    loop {
        match resolve(&addresses) {
            Err(_) if Instant::now() + LOOKUP_RETRY < deadline => thread::sleep(LOOKUP_RETRY),
            resolved => return first_success(resolved?, connect),
        }
    }
}

fn first_success<I, T>(
    inputs: impl IntoIterator<Item = I>,
    mut attempt: impl FnMut(I) -> io::Result<T>,
) -> io::Result<T> {
    let mut first_error = None;
    for input in inputs {
        match attempt(input) {
            Ok(value) => return Ok(value),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| io::Error::other("the name has no address")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_read_with_and_without_ports() {
        for (text, host, port) in [
            ("worker-0.svc", "worker-0.svc", None),
            ("127.0.0.1:80", "127.0.0.1", Some(80)),
            ("::1", "::1", None),
            ("[::1]", "::1", None),
            ("[fe80::1%lo]:80", "fe80::1%lo", Some(80)),
        ] {
            assert_eq!(parse_host_and_port(text), Ok((host.to_owned(), port)));
        }
        for text in ["", ":80", "host:", "host:http", "a/b", "[::1", "tcp://host:80"] {
            assert!(parse_host_and_port(text).is_err(), "{text}");
        }
    }
}
