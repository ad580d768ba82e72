//! `TFWIRE_TCP_INTERFACES`: the addresses at which streams are accepted, and from which they are dialed.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tfwire_api::interfaces;

use super::Candidate;
use crate::{Code, Result, address};

#[derive(Default)]
pub(crate) struct Interfaces {
    pub(super) addresses: Vec<SocketAddr>,
    /// For those at which the data port does not listen already.
    pub(super) listeners: Vec<TcpListener>,
}

impl Interfaces {
    /// Has the data port, which listens at `main`, listen on the `named` interfaces too.
    pub(crate) fn open(
        named: &[String],
        candidates: &[Candidate],
        main: SocketAddr,
        ports: &RangeInclusive<u16>,
    ) -> Result<Self> {
        let mut opened = Self::default();
        if candidates.iter().any(Candidate::allows_streams) {
            for name in named {
                opened.add(name, main, ports).map_err(|cause| {
                    Code::FailedPrecondition.because(format!("TFWIRE_TCP_INTERFACES names {name}: {cause}"))
                })?;
            }
        }
        Ok(opened)
    }

    fn add(&mut self, name: &str, main: SocketAddr, ports: &RangeInclusive<u16>) -> io::Result<()> {
        let mut address = SocketAddr::new(find(name, main.ip())?, main.port());
        let is_covered = main.ip().is_unspecified() && (main.is_ipv6() || address.is_ipv4());
        if !is_covered && address != main && !self.addresses.contains(&address) {
            let host = address.ip().to_string();
            let listener = address::listen(&host, main.port()..=main.port())
                .or_else(|_| address::listen(&host, ports.clone()))?;
            address = listener.local_addr()?;
            self.listeners.push(listener);
        }
        self.addresses.push(address);
        Ok(())
    }
}

/// An address itself, or else one of that interface's, if possible of the same version of IP as `main`.
fn find(name: &str, main: IpAddr) -> io::Result<IpAddr> {
    if let Ok(address) = name.parse() {
        return Ok(address);
    }
    let mut known = interfaces::addresses()?;
    known.retain(|(_, address)| !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()));
    let own = known.iter().filter(|(other, _)| other.eq_ignore_ascii_case(name));
    match own.min_by_key(|(_, address)| address.is_ipv4() != main.is_ipv4()) {
        Some(&(_, address)) => Ok(address),
        None => {
            let mut names: Vec<_> = known.into_iter().map(|(name, _)| name).collect();
            names.sort();
            names.dedup();
            Err(io::Error::other(format!("no such interface has an address; there are {}", names.join(", "))))
        }
    }
}

/// Connects from one of this machine's addresses. It blocks.
pub(super) fn dial_from(source: IpAddr, target: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let family = if source.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::new(source, 0))?;
    // It bounds `connect` too.
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(timeout))?;
    match net::connect(&socket, &target) {
        Ok(()) => Ok(socket.into()),
        Err(Errno::INPROGRESS) => Err(io::ErrorKind::TimedOut.into()),
        Err(errno) => Err(errno.into()),
    }
}
