//! Where a network card is on PCI, and how far from a GPU. Behind one PCI switch they exchange data at full
//! speed; across CPU sockets, very slowly.

use std::fs;
use std::path::{Path, PathBuf};

use crate::ibv::PortInfo;

/// A device's place in the machine.
struct PciLocation {
    /// Its folder in sysfs, which lies inside that of the bridge above it.
    path: PathBuf,
    numa_node: String,
}

impl PciLocation {
    fn of(link: &Path) -> Option<Self> {
        let path = fs::canonicalize(link).ok()?;
        Some(Self { numa_node: fs::read_to_string(path.join("numa_node")).unwrap_or_default(), path })
    }

    /// The number of bridges between the two. Crossing CPU sockets counts for more than any number of
    /// bridges.
    fn distance(&self, other: &Self) -> usize {
        let shared = self.path.iter().zip(&other.path).take_while(|(ours, theirs)| ours == theirs).count();
        let bridges = self.path.iter().count() + other.path.iter().count() - 2 * shared;
        bridges + if self.numa_node == other.numa_node { 0 } else { 100 }
    }
}

fn card(port: &PortInfo, sysfs: &Path) -> Option<PciLocation> {
    PciLocation::of(&sysfs.join("class/infiniband").join(&port.device).join("device"))
}

/// Sorts by PCI address, which is the same on identical machines. The library's order and the names are not.
pub(crate) fn sort_by_address(ports: &mut [PortInfo], sysfs: &Path) {
    ports.sort_by_cached_key(|port| {
        let address = card(port, sysfs).and_then(|card| Some(card.path.file_name()?.to_owned()));
        (address.is_none(), address, port.device.clone(), port.number)
    });
}

/// Puts the ports that are nearest to the GPUs at those PCI addresses first. Equals keep their order.
pub(crate) fn sort_by_nearness(ports: &mut [PortInfo], gpus: &[String], sysfs: &Path) {
    let gpus: Vec<_> =
        gpus.iter().filter_map(|gpu| PciLocation::of(&sysfs.join("bus/pci/devices").join(gpu))).collect();
    if gpus.is_empty() {
        return;
    }
    ports.sort_by_cached_key(|port| {
        card(port, sysfs).map_or(usize::MAX, |card| gpus.iter().map(|gpu| card.distance(gpu)).sum())
    });
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::ports::select::tests::roce;

    #[test]
    fn a_shared_switch_beats_a_shared_socket_which_beats_the_rest() {
        let sysfs = std::env::temp_dir().join(format!("tfwire-sysfs-{}", std::process::id()));
        for (link, place, numa_node) in [
            ("bus/pci/devices/g0", "pci0/port/switch/down0/g0", "0"),
            ("bus/pci/devices/g1", "pci8/port/switch/down0/g1", "1"),
            ("class/infiniband/far/device", "pci9/0000:90:00.0", "1"),
            ("class/infiniband/socket/device", "pci1/port/switch/down0/0000:13:00.0", "0"),
            ("class/infiniband/switch/device", "pci0/port/switch/down1/0000:a4:00.0", "0"),
        ] {
            let (link, place) = (sysfs.join(link), sysfs.join("devices").join(place));
            [&place, link.parent().unwrap()].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
            fs::write(place.join("numa_node"), numa_node).unwrap();
            symlink(place, link).unwrap();
        }
        let order = |gpu: &str| {
            let mut ports = ["software", "far", "socket", "switch"].map(|name| roce(name, 1, &[]));
            sort_by_nearness(&mut ports, &[gpu.into()], &sysfs);
            ports.map(|port| port.device).join(" ")
        };
        let orders = ["g0", "g1", "unknown"].map(order);
        let mut ports = ["software", "far", "switch", "socket"].map(|name| roce(name, 1, &[]));
        sort_by_address(&mut ports, &sysfs);
        fs::remove_dir_all(&sysfs).unwrap();
        assert_eq!(ports.map(|port| port.device), ["socket", "far", "switch", "software"]);
        assert_eq!(
            orders,
            ["switch socket far software", "far socket switch software", "software far socket switch"]
        );
    }
}
