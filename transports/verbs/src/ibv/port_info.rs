//! What a device says about its ports.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

/// In order of preference: on a machine with InfiniBand, Ethernet is mostly there for management.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Fabric {
    InfiniBand,
    Roce,
}

/// An address of a port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub is_roce_v2: bool,
}

/// The most that a port and its device can do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PortLimits {
    pub mtu: u16,
    pub partition_keys: u16,
    /// Bytes in one work request.
    pub message: usize,
    pub queue_depth: u32,
    /// Reads in flight on one queue pair, as the requester.
    pub reads_issued: u8,
    /// The same, as the responder.
    pub reads_served: u8,
}

/// A port, as its device describes it.
#[derive(Clone, Debug)]
pub(crate) struct PortInfo {
    pub device: String,
    pub number: u8,
    pub is_active: bool,
    pub fabric: Fabric,
    /// In Mb/s.
    pub speed: u32,
    pub lid: u16,
    /// Whether packets need GIDs even on InfiniBand, as those of a virtual function do.
    pub needs_grh: bool,
    pub gids: Vec<Gid>,
    pub limits: PortLimits,
}

impl Display for PortInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}
