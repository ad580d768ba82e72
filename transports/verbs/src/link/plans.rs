//! Which of our ports to try with which of the peer's.

use super::wire::{Offer, Plan};
use crate::ports::route::Address;

/// A plan that fails takes two seconds, and all of them must fit in the core's connect timeout. No single
/// network may use up all the plans.
const MAX_PLANS: usize = 5;
const MAX_PLANS_ON_A_NETWORK: usize = 3;

/// The pairings of ports that the dialer tries, in order. There is always one, if only to yield an error.
pub(crate) fn plans(dialer: &Offer, listener: &Offer) -> Vec<Plan> {
    let mut plans = Vec::new();
    if dialer.is_striped && listener.is_striped {
        // The first rail carries the messages and must work, so each plan drops the first rail of the one
        // before.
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
                if let Some(plan) = plan
                    && !plans.contains(&plan)
                {
                    plans.push(plan);
                }
            }
        }
    }
    plans.truncate(MAX_PLANS);
    if plans.is_empty() { vec![vec![[0, 0]]] } else { plans }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::ports::select::choose;
    use crate::ports::select::tests::{infiniband, roce};
    use crate::settings::tests::read;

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
}
