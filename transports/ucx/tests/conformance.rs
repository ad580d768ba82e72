//! The suite over each kind of lane that a machine without RDMA has.

mod lanes;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tfwire_conformance::{Memory, Rig, conformance};
use tfwire_ucx::Ucx;

use crate::lanes::lanes;

fn on_loopback(rig: Rig) -> Rig {
    rig.setting("UCX_NET_DEVICES", "lo")
}

fn tcp() -> Rig {
    on_loopback(Rig::new(Ucx)).setting("UCX_TLS", "tcp")
}

fn shm() -> Rig {
    on_loopback(Rig::new(Ucx))
}

/// As where cross-process reads are forbidden.
fn shm_without_cma() -> Rig {
    shm().setting("UCX_TLS", "^cma")
}

conformance!(over_tcp, tcp());
conformance!(over_shm, shm());
conformance!(through_the_table, on_loopback(Rig::through_table::<Ucx>()));

#[test]
fn the_tcp_rig_uses_only_tcp() {
    assert_eq!(lanes(&tcp()), ["tcp"]);
}

#[test]
fn the_shm_rig_uses_only_shared_memory() {
    assert_eq!(lanes(&shm()), ["cma", "sysv"]);
}

#[test]
fn shared_memory_works_without_cma() {
    assert!(lanes(&shm_without_cma()).contains(&"sysv".to_owned()));
    tfwire_conformance::cases::messages_of_every_size_arrive_whole(&shm_without_cma());
}

#[test]
fn endpoints_that_listen_everywhere_reach_each_other() {
    // The rig makes the sockets, on either loopback address; the transport's own host has the wildcard.
    for loopback in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        let transport = tcp().address(Ipv6Addr::UNSPECIFIED.into()).open();
        let (mut dialer, mut listener) = tcp().address(loopback).join(&*transport, &*transport);
        dialer.send(&[&Memory::new(b"hello".to_vec())]);
        dialer.idle();
        assert_eq!(listener.recv_now(5), b"hello");
    }
}
