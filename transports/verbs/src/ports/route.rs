//! The address of a port, and the route from one of our ports to one of the peer's.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use tfwire_api::{ErrorKind, Result};

use super::select::SelectedPort;
use crate::ibv::{Fabric, GlobalRoute, Route};
use crate::settings::Settings;

/// The most reads in flight on one queue pair. More would not use the wire any better.
const MAX_READS: u8 = 16;
/// What a peer needs to know of a port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub fabric: Fabric,
    pub lid: u16,
    pub gid: Ipv6Addr,
    pub needs_grh: bool,
    pub mtu: u16,
    pub reads_served: u8,
}

impl Address {
    /// Packets pass only between ports for which this is equal.
    pub(crate) fn network(&self) -> (Fabric, bool) {
        (self.fabric, self.gid.to_canonical().is_ipv4())
    }
}

impl From<&SelectedPort> for Address {
    fn from(SelectedPort { port, gid, mtu }: &SelectedPort) -> Self {
        Self {
            fabric: port.fabric,
            lid: port.lid,
            gid: gid.address,
            needs_grh: port.needs_grh || port.fabric == Fabric::Roce,
            mtu: *mtu,
            reads_served: port.limits.reads_served.min(MAX_READS),
        }
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fabric {
            Fabric::InfiniBand => write!(f, "InfiniBand LID {}", self.lid),
            Fabric::Roce => write!(f, "RoCE {}", self.gid.to_canonical()),
        }
    }
}

/// Fails if no packet could pass. Only a probe can tell whether one does.
pub(crate) fn route(from: &SelectedPort, to: &Address, settings: &Settings) -> Result<Route> {
    let here = Address::from(from);
    if here.network() != to.network() {
        return Err(ErrorKind::Unreachable.because(format!(
            "{} is on {here} and the peer on {to}; match them with RDMA_DEVICE and RDMA_GID_INDEX",
            from.port
        )));
    }
    Ok(Route {
        lid: to.lid,
        global: (here.needs_grh || to.needs_grh).then_some(GlobalRoute {
            source_index: from.gid.index,
            destination: to.gid,
            traffic_class: settings.traffic_class,
        }),
        mtu: here.mtu.min(to.mtu),
        service_level: settings.service_level,
        timeout: settings.timeout,
        retries: settings.retries,
        reads_issued: from.port.limits.reads_issued.min(to.reads_served),
        reads_served: here.reads_served,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ibv::PortInfo;
    use crate::ports::select::choose;
    use crate::ports::select::tests::{infiniband, roce};
    use crate::settings::tests::read;

    fn route(from: PortInfo, to: PortInfo) -> Result<Route> {
        let settings = read("RDMA_TRAFFIC_CLASS=104")?;
        let selected = |port| choose(&[port], &settings, Ipv6Addr::LOCALHOST.into()).unwrap().remove(0);
        super::route(&selected(from), &Address::from(&selected(to)), &settings)
    }

    #[test]
    fn roce_goes_by_gid_within_the_limits_of_both_ends() {
        let mut far = roce("b", 1, &["::ffff:192.0.2.2"]);
        (far.limits.mtu, far.limits.reads_served) = (512, 4);
        let destination = far.gids[1].address;
        let route = route(roce("a", 1, &["::ffff:192.0.2.1"]), far).unwrap();
        assert_eq!(route.global, Some(GlobalRoute { source_index: 1, destination, traffic_class: 104 }));
        assert_eq!((route.mtu, route.reads_issued, route.reads_served), (512, 4, 16));
    }

    #[test]
    fn infiniband_goes_by_lid_and_adds_gids_if_either_end_needs_them() {
        let plain = route(infiniband(1), infiniband(2)).unwrap();
        assert_eq!((plain.lid, plain.global), (2, None));
        assert!(
            route(infiniband(1), PortInfo { needs_grh: true, ..infiniband(2) }).unwrap().global.is_some()
        );
    }

    #[test]
    fn unlike_networks_are_out_of_reach() {
        for far in [infiniband(2), roce("b", 1, &["2001:db8::2"])] {
            let error = route(roce("a", 1, &["::ffff:192.0.2.1"]), far).unwrap_err();
            assert_eq!(error.kind, ErrorKind::Unreachable);
            assert!(error.message.starts_with("a:1 is on RoCE 192.0.2.1 and the peer on "), "{error}");
        }
    }
}
