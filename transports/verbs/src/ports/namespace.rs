//! Finds the GIDs of this network namespace. A card that containers share may list the GIDs of all of them.

use std::net::{IpAddr, Ipv6Addr};
use std::{fs, io};

use tfwire_api::interfaces;

use crate::ibv::{Fabric, PortInfo};

pub(crate) struct Namespace(Vec<IpAddr>);

impl Namespace {
    pub(crate) fn current() -> io::Result<Self> {
        let mut own: Vec<_> = interfaces::addresses()?.into_iter().map(|(_, address)| address).collect();
        for interface in fs::read_dir("/sys/class/net").into_iter().flatten().flatten() {
            let mac = fs::read_to_string(interface.path().join("address")).unwrap_or_default();
            own.extend(default_gid(&mac).map(IpAddr::V6));
        }
        Ok(Self(own))
    }

    /// Leaves InfiniBand ports alone, since their GIDs belong to no network interface.
    pub(crate) fn drop_foreign_gids(&self, port: &mut PortInfo) {
        if port.fabric == Fabric::Roce {
            port.gids.retain(|gid| self.0.contains(&gid.address.to_canonical()));
        }
    }
}

/// The link-local GID that the kernel makes of a MAC address, even where IPv6 is off.
fn default_gid(mac: &str) -> Option<Ipv6Addr> {
    let bytes: Option<Vec<_>> = mac.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
    let [a, b, c, d, e, f] = bytes?.try_into().ok()?;
    Some([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ports::select::tests::{infiniband, roce};

    #[test]
    fn only_the_gids_of_this_namespace_are_kept() {
        let own = [default_gid("0c:42:a1:00:00:01\n").unwrap().into(), [192, 0, 2, 7].into()];
        let addresses = ["fe80::1", "fe80::e42:a1ff:fe00:1", "::ffff:192.0.2.1", "::ffff:192.0.2.7"];
        let kept = [roce("a", 1, &addresses), infiniband(1)].map(|mut port| {
            Namespace(own.into()).drop_foreign_gids(&mut port);
            port.gids.iter().map(|gid| gid.index).collect::<Vec<_>>()
        });
        assert_eq!(kept, [vec![2, 3, 6, 7], vec![0, 1]]);
    }
}
