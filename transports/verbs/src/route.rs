//! Which of our ports to try with which of the peer's, and the way from one to the other.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use tfwire_api::{ErrorKind, Result};

use crate::select::{Choice, Fabric};
use crate::settings::Settings;
use crate::wire::{Offer, Plan};

/// Reads under way on one queue pair. More would not fill a wire that these leave idle.
const MAX_READS: u8 = 16;
/// A plan that fails takes two seconds, and all must fit the core's timeout. One network must not take them all.
const MAX_PLANS: usize = 5;
const MAX_PLANS_ON_A_NETWORK: usize = 3;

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
    /// Packets pass only between ports that agree in this.
    fn network(&self) -> (Fabric, bool) {
        (self.fabric, self.gid.to_canonical().is_ipv4())
    }
}

/// What the dialer tries, in order. There is at least one, if only to give an error.
pub(crate) fn plans(dialer: &Offer, listener: &Offer) -> Vec<Plan> {
    let mut plans = Vec::new();
    if dialer.is_striped && listener.is_striped {
        // The first rail carries the messages, so each plan leaves out those that could not.
        let rails = dialer.ports.len().min(listener.ports.len()) as u8;
        plans.extend((0..rails).map(|first| (first..rails).map(|rail| [rail; 2]).collect()));
    } else {
        for network in dialer.ports.iter().map(Address::network) {
            let [ours, theirs] = [dialer, listener].map(|offer| {
                let like = (0..).zip(&offer.ports).filter(|(_, port)| port.network() == network);
                like.map(|(index, _)| index).collect::<Vec<u8>>()
            });
            for rank in 0..MAX_PLANS_ON_A_NETWORK {
                let pick = |ports: &[u8]| ports.get(rank).or(ports.last()).copied();
                let plan = pick(&ours).zip(pick(&theirs)).map(|pair| vec![pair.into()]);
                plans.extend(plan.filter(|plan| !plans.contains(plan)));
            }
        }
    }
    plans.truncate(MAX_PLANS);
    if plans.is_empty() { vec![vec![[0, 0]]] } else { plans }
}

impl From<&Choice> for Address {
    fn from(Choice { port, gid, mtu }: &Choice) -> Self {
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

/// What connects a queue pair, but for the numbers of its peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub lid: u16,
    pub global: Option<GlobalRoute>,
    pub mtu: u16,
    pub service_level: u8,
    pub timeout: u8,
    pub retries: u8,
    pub reads_issued: u8,
    pub reads_served: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GlobalRoute {
    pub source_index: u8,
    pub destination: Ipv6Addr,
    pub traffic_class: u8,
}

impl Route {
    /// Fails where no packet could pass. Whether one does, only a probe can tell.
    pub(crate) fn new(from: &Choice, to: &Address, settings: &Settings) -> Result<Self> {
        let here = Address::from(from);
        if here.network() != to.network() {
            return Err(ErrorKind::Unreachable.because(format!(
                "{} is on {here} and the peer on {to}; match them with RDMA_DEVICE and RDMA_GID_INDEX",
                from.port
            )));
        }
        Ok(Self {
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::tests::{infiniband, roce};
    use crate::select::{PortInfo, choose};
    use crate::settings::tests::read;

    fn route(from: PortInfo, to: PortInfo) -> Result<Route> {
        let settings = read("RDMA_TRAFFIC_CLASS=104")?;
        let choice = |port| choose(&[port], &settings, Ipv6Addr::LOCALHOST.into()).unwrap().remove(0);
        Route::new(&choice(from), &Address::from(&choice(to)), &settings)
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
    fn plans_pair_like_networks_and_then_go_down_the_ranks() {
        let address = |letter| {
            let port = if letter == 'i' { infiniband(1) } else { roce("a", 1, &["::ffff:192.0.2.1"]) };
            Address::from(&choose(&[port], &read("").unwrap(), Ipv6Addr::LOCALHOST.into()).unwrap()[0])
        };
        let offer = |ports: &str| Offer {
            is_striped: ports.starts_with('+'),
            ports: ports.trim_start_matches('+').chars().map(address).collect(),
        };
        for (dialer, listener, expected) in [
            ("ir", "r", "[[[1, 0]]]"),
            ("rr", "r", "[[[0, 0]], [[1, 0]]]"),
            ("iiiir", "iiiir", "[[[0, 0]], [[1, 1]], [[2, 2]], [[4, 4]]]"),
            ("+rr", "+rrr", "[[[0, 0], [1, 1]], [[1, 1]]]"),
            ("i", "r", "[[[0, 0]]]"),
        ] {
            assert_eq!(format!("{:?}", plans(&offer(dialer), &offer(listener))), expected);
        }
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
