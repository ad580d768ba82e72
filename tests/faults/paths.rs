//! The transports and networks that the run covers.

use std::env;

use Network::*;

/// Where the processes of a cluster are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Network {
    /// All on the loopback device.
    Loopback,
    /// Each in a network namespace of its own.
    Namespaces,
    /// The same, with a second cable each, which only streams take.
    TwoCables,
    /// All on the loopback device of the Soft-RoCE guest, and sharing its RDMA devices.
    Guest,
}

impl Network {
    /// How many each host has.
    pub(crate) fn cables(self) -> usize {
        match self {
            Loopback | Guest => 0,
            Namespaces => 1,
            TwoCables => 2,
        }
    }
}

pub(crate) fn is_guest() -> bool {
    env::var_os("TFWIRE_TEST_EMULATED").is_some()
}

/// How the processes of one cluster reach each other.
pub(crate) struct Path {
    pub(crate) name: &'static str,
    pub(crate) transport: &'static str,
    pub(crate) network: Network,
    pub(crate) variables: &'static [(&'static str, &'static str)],
}

#[rustfmt::skip]
pub(crate) const PATHS: &[Path] = &[
    Path { name: "loopback/shm", transport: "shm", network: Loopback, variables: &[] },
    Path { name: "loopback/shm-rings", transport: "shm", network: Loopback, variables: &[("TFWIRE_SHM_READS", "0")] },
    Path { name: "loopback/tcp", transport: "tcp", network: Loopback, variables: &[] },
    Path { name: "loopback/ucx", transport: "ucx", network: Loopback, variables: &[("UCX_NET_DEVICES", "lo")] },
    Path { name: "namespaces/tcp", transport: "tcp", network: Namespaces, variables: &[] },
    Path { name: "namespaces/tls", transport: "tcp", network: Namespaces, variables: &[("TFWIRE_TCP_TLS", "1")] },
    Path { name: "namespaces/streams", transport: "tcp", network: TwoCables, variables: &[("TFWIRE_TCP_STREAMS", "4"), ("TFWIRE_TCP_INTERFACES", "eth0,eth1")] },
    Path { name: "namespaces/zmq", transport: "zmq", network: Namespaces, variables: &[] },
    Path { name: "namespaces/ucx", transport: "ucx", network: Namespaces, variables: &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "eth0")] },
    Path { name: "guest/verbs", transport: "verbs", network: Guest, variables: &[("RDMA_DEVICE", "rxe0")] },
    Path { name: "guest/verbs-striped", transport: "verbs", network: Guest, variables: &[("RDMA_DEVICE", "all")] },
];
