//! Which ports and GIDs to use. It works on descriptions, so its tests need no device.

use std::cmp::Reverse;
use std::fmt::Display;
use std::net::IpAddr;

use tfwire_api::{Error, ErrorKind, Result};

use crate::ibv::{Fabric, Gid, PortInfo};
use crate::settings::{Devices, MAX_RAILS, Settings};

/// A port that suits the settings.
#[derive(Clone, Debug)]
pub(crate) struct SelectedPort {
    pub port: PortInfo,
    pub gid: Gid,
    pub mtu: u16,
}

/// The ports that may be used, best first and at least one. Equals keep their order. `own_address` is the
/// endpoint's own address.
pub(crate) fn choose(
    ports: &[PortInfo],
    settings: &Settings,
    own_address: IpAddr,
) -> Result<Vec<SelectedPort>> {
    // Every suitable port with this device and number, or why there is none.
    let suitable = |device: Option<&str>, number: Option<u8>| {
        let (mut chosen, mut reasons) = (Vec::new(), Vec::new());
        for port in ports {
            if device.is_none_or(|it| it == port.device) && number.is_none_or(|it| it == port.number) {
                match check_port(port, settings, own_address) {
                    Ok(selected) => chosen.push(selected),
                    Err(reason) => reasons.push(format!("{port} {reason}")),
                }
            }
        }
        chosen.sort_by_key(|SelectedPort { port, gid, .. }| {
            (port.fabric, rank(gid, own_address) >= LINK_LOCAL, Reverse(port.speed))
        });
        if chosen.is_empty() { Err(no_usable_port(ports, settings, &reasons)) } else { Ok(chosen) }
    };
    let number = settings.port.as_ref().map(|given| given.value);
    match settings.devices.as_ref().map(|given| &given.value) {
        None | Some(Devices::All) => Ok(suitable(None, number)?.into_iter().take(MAX_RAILS).collect()),
        Some(Devices::Listed(listed)) => listed
            .iter()
            .map(|(name, port)| Ok(suitable(Some(name), port.or(number))?.swap_remove(0)))
            .collect(),
    }
}

fn no_usable_port(ports: &[PortInfo], settings: &Settings, reasons: &[String]) -> Error {
    let asked =
        [settings.devices.as_ref().map(ToString::to_string), settings.port.as_ref().map(ToString::to_string)];
    let asked: String = asked.iter().flatten().map(|words| format!(" for {words}")).collect();
    let why = match reasons {
        [] => format!("this machine has only {}", listed(ports)),
        _ => reasons.join("; "),
    };
    ErrorKind::Unusable.because(format!("no usable RDMA port{asked}: {why}"))
}

fn listed(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn check_port(
    port: &PortInfo,
    settings: &Settings,
    own_address: IpAddr,
) -> std::result::Result<SelectedPort, String> {
    if !port.is_active {
        return Err(match port.fabric {
            Fabric::InfiniBand => "is not active (check its cable and the subnet manager)".into(),
            Fabric::Roce => "is not active (check its cable and bring its interface up)".into(),
        });
    }
    let Some(best) = port.gids.iter().min_by_key(|gid| (rank(gid, own_address), gid.index)) else {
        return Err("has no GID (give its interface an address in this network namespace)".into());
    };
    let gid = match &settings.gid_index {
        None => best,
        Some(given) => port.gids.iter().find(|gid| gid.index == given.value).ok_or_else(|| {
            format!("has no GID for {given}, only {}", listed(port.gids.iter().map(|gid| gid.index)))
        })?,
    };
    if settings.partition.value >= port.limits.partition_keys {
        return Err(format!("has too few partition keys for {}", settings.partition));
    }
    let mtu = match &settings.mtu {
        None => port.limits.mtu,
        Some(given) if given.value <= port.limits.mtu => given.value,
        Some(given) => return Err(format!("has an MTU of {}, less than {given}", port.limits.mtu)),
    };
    Ok(SelectedPort { port: port.clone(), gid: *gid, mtu })
}

/// GIDs of this rank or worse cannot be routed.
const LINK_LOCAL: u8 = 3;

/// Orders GIDs by how likely a peer is to reach them.
fn rank(gid: &Gid, own_address: IpAddr) -> u8 {
    match gid.address.to_canonical() {
        _ if !gid.is_roce_v2 => 4,
        IpAddr::V4(address) if address.is_link_local() => LINK_LOCAL,
        IpAddr::V6(address) if address.is_unicast_link_local() => LINK_LOCAL,
        address if address == own_address.to_canonical() => 0,
        IpAddr::V4(_) => 1,
        IpAddr::V6(_) => 2,
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::ibv::PortLimits;
    use crate::settings::tests::read;
    use std::net::Ipv6Addr;

    /// An active RoCE port. As on real cards, each address has a v1 GID and then a v2 one.
    pub(crate) fn roce(device: &str, number: u8, addresses: &[&str]) -> PortInfo {
        let twice = addresses.iter().flat_map(|address| [address.parse().unwrap(); 2]);
        let gids =
            (0..).zip(twice).map(|(index, address)| Gid { index, address, is_roce_v2: index % 2 == 1 });
        PortInfo {
            device: device.into(),
            number,
            is_active: true,
            fabric: Fabric::Roce,
            speed: 25_000,
            lid: 0,
            needs_grh: false,
            gids: gids.collect(),
            limits: PortLimits {
                mtu: 1024,
                partition_keys: 1,
                message: 1 << 30,
                queue_depth: 8192,
                reads_issued: 16,
                reads_served: 16,
            },
        }
    }

    pub(crate) fn infiniband(lid: u16) -> PortInfo {
        let gid = |index| Gid {
            index,
            address: Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, index.into(), lid),
            is_roce_v2: false,
        };
        PortInfo { fabric: Fabric::InfiniBand, lid, gids: vec![gid(0), gid(1)], ..roce("ib", 1, &[]) }
    }

    fn machine() -> [PortInfo; 4] {
        let up = |device, number| roce(device, number, &["fe80::1", "::ffff:192.0.2.1"]);
        [PortInfo { is_active: false, ..up("a", 1) }, up("a", 2), up("b", 1), roce("c", 1, &[])]
    }

    fn chosen(ports: &[PortInfo], words: &str) -> Result<String> {
        let choices = choose(ports, &read(words)?, [192, 0, 2, 9].into())?;
        Ok(listed(choices.iter().map(|selected| format!("{} gid {}", selected.port, selected.gid.index))))
    }

    #[test]
    fn ports_follow_the_settings() {
        for (words, expected) in [
            ("", "a:2 gid 3, b:1 gid 3"),
            ("RDMA_DEVICE=b", "b:1 gid 3"),
            ("RDMA_DEVICE_PORT=1", "b:1 gid 3"),
            ("RDMA_DEVICE=all", "a:2 gid 3, b:1 gid 3"),
            ("RDMA_DEVICE=b,a:2 RDMA_DEVICE_PORT=1", "b:1 gid 3, a:2 gid 3"),
            ("RDMA_GID_INDEX=0 RDMA_MTU=1024", "a:2 gid 0, b:1 gid 0"),
        ] {
            assert_eq!(chosen(&machine(), words).unwrap(), expected, "{words}");
        }
    }

    #[test]
    fn infiniband_comes_first_and_then_the_fastest_port_with_an_address() {
        let ethernet = |name, address, speed| PortInfo { speed, ..roce(name, 1, &[address]) };
        let ports = [
            ethernet("bare", "fe80::1", 400_000),
            ethernet("slow", "::ffff:192.0.2.9", 10_000),
            ethernet("fast", "::ffff:192.0.2.1", 100_000),
            infiniband(1),
        ];
        assert_eq!(chosen(&ports, "").unwrap(), "ib:1 gid 0, fast:1 gid 1, slow:1 gid 1, bare:1 gid 1");
    }

    #[test]
    fn the_gid_that_reaches_farthest_wins() {
        let worst_first = ["fe80::1", "2001:db8::1", "::ffff:192.0.2.1", "::ffff:192.0.2.9"];
        for count in 1..=worst_first.len() {
            let port = roce("a", 1, &[&worst_first[..count], &["::ffff:169.254.0.1"]].concat());
            assert_eq!(chosen(&[port], "").unwrap(), format!("a:1 gid {}", 2 * count - 1));
        }
        assert_eq!(chosen(&[infiniband(7)], "").unwrap(), "ib:1 gid 0");
    }

    #[test]
    fn a_refusal_names_the_setting_and_the_port() {
        for (words, expected) in [
            ("RDMA_DEVICE=a,z", "for RDMA_DEVICE=a,z: this machine has only a:1, a:2, b:1, c:1"),
            ("RDMA_DEVICE_PORT=3", "for RDMA_DEVICE_PORT=3: this machine has only"),
            ("RDMA_DEVICE=a:1", "a:1 is not active"),
            ("RDMA_DEVICE=c", "c:1 has no GID"),
            ("RDMA_GID_INDEX=4", "b:1 has no GID for RDMA_GID_INDEX=4, only 0, 1, 2, 3"),
            ("RDMA_QP_MTU=2048", "b:1 has an MTU of 1024, less than RDMA_QP_MTU=2048"),
            ("RDMA_PKEY=1", "b:1 has too few partition keys for RDMA_PKEY=1"),
        ] {
            let error = chosen(&machine(), words).unwrap_err();
            assert!(error.kind == ErrorKind::Unusable && error.message.contains(expected), "{error}");
        }
    }
}
