//! The settings in which tfwire departs from UCX's defaults.

use std::net::{IpAddr, Ipv4Addr};
use std::{fs, iter};

use tfwire_api::{Host, Result, Setting, interfaces};

const TLS: Setting = Setting::new("UCX_TLS", "", "The lanes that UCX may use; all, if unset.");
const NET_DEVICES: Setting = Setting::new(
    "UCX_NET_DEVICES",
    "",
    "The devices that UCX may use; if unset, every RDMA port and the interface that tfwire listens on.",
);
pub(crate) const SETTINGS: [Setting; 2] = [TLS, NET_DEVICES];

/// The address to listen on. The transport uses only its version of IP, because UCX 1.13 corrupts its heap
/// when a connection of one version has a tcp lane of the other.
pub(crate) fn address(host: &dyn Host) -> IpAddr {
    if host.address().is_unspecified() { Ipv4Addr::UNSPECIFIED.into() } else { host.address().to_canonical() }
}

/// A value for `ucp_config_modify`.
pub(crate) struct Override {
    /// The lane's prefix, such as `TCP_`, which UCX 1.13 must not be given and later versions demand.
    pub(crate) prefix: &'static str,
    pub(crate) key: &'static str,
    pub(crate) value: String,
}

/// The user's own variables take precedence, except for the version of IP.
pub(crate) fn overrides(host: &dyn Host) -> Result<Vec<Override>> {
    let (address, lanes) = (address(host), TLS.get::<String>(host)?);
    let mut overrides = Vec::new();
    let mut set =
        |prefix, key, value: &str| overrides.push(Override { prefix, key, value: value.to_owned() });
    let is_unset = |variable| host.setting(variable).is_none();

    // A key is set only if its lane is enabled, since UCX warns of unused keys.
    let allows = |names: &[&str]| lanes.as_deref().is_none_or(|lanes| selects(lanes, names));
    if allows(&["sm", "shm", "mm", "posix", "sysv"]) && is_unset("UCX_MM_ERROR_HANDLING") {
        // Without this, peer-failure mode sends messages over TCP even within a host.
        set("", "MM_ERROR_HANDLING", "y");
    }
    if allows(&["sm", "shm", "cma"]) && is_unset("UCX_CMA_MEMORY_INVALIDATE") {
        // Without this, it does so for large messages. UCX then only pretends to revoke a reader's access,
        // which the sideband's retraction makes up for.
        set("CMA_", "MEMORY_INVALIDATE", "y");
    }
    if allows(&["tcp"]) {
        set("TCP_", "AF_PRIO", if address.is_ipv6() { "inet6" } else { "inet" });
    }
    if allows(&["tcp"]) && is_unset("UCX_TCP_PUT_ENABLE") {
        // UCX 1.13 aborts the process if a put is acknowledged after its endpoint has failed or closed.
        set("TCP_", "PUT_ENABLE", "n");
    }
    if let Some(lanes) = &lanes {
        set("", "TLS", lanes);
    }
    // The tcp lane listens on every interface that it may use.
    let nearby =
        || Some(iter::once(interface_of(address)?).chain(rdma_ports()).collect::<Vec<_>>().join(","));
    if let Some(devices) = NET_DEVICES.get(host)?.or_else(nearby) {
        set("", "NET_DEVICES", &devices);
    }
    Ok(overrides)
}

/// Whether a value of `UCX_TLS` enables the lane that has these `names`.
fn selects(list: &str, names: &[&str]) -> bool {
    let has = |list: &str| list.split(',').any(|name| name == "all" || names.contains(&name));
    list.strip_prefix('^').map_or_else(|| has(list), |excluded| !has(excluded))
}

/// The active RDMA ports, as UCX spells them.
fn rdma_ports() -> impl Iterator<Item = String> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    entries("/sys/class/infiniband".into()).flat_map(move |device| {
        entries(device.path().join("ports"))
            .filter(|port| fs::read_to_string(port.path().join("state")).is_ok_and(|it| it.starts_with("4:")))
            .map(move |port| format!("{}:{}", device.file_name().display(), port.file_name().display()))
    })
}

fn interface_of(address: IpAddr) -> Option<String> {
    let (name, _) = interfaces::addresses().ok()?.into_iter().find(|&(_, other)| other == address)?;
    Some(name)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn only_the_interface_of_the_hosts_address_is_found() {
        assert_eq!(interface_of([127, 0, 0, 1].into()).as_deref(), Some("lo"));
        assert_eq!(interface_of(Ipv6Addr::LOCALHOST.into()).as_deref(), Some("lo"));
        assert_eq!(interface_of([0, 0, 0, 0].into()), None);
    }

    #[test]
    fn a_list_of_lanes_includes_or_excludes() {
        for (list, expected) in
            [("all", true), ("rc,tcp", true), ("sm", false), ("^tcp", false), ("^sm", true)]
        {
            assert_eq!(selects(list, &["tcp"]), expected, "{list}");
        }
    }
}
