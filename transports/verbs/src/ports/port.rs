//! The ports that a transport has opened, which all its links share.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use tfwire_api::{Context, Error, ErrorKind, Host, Level, Result};

use super::events::Monitor;
use super::namespace::Namespace;
use super::route::{Address, route};
use super::select::{SelectedPort, choose};
use super::topology::{sort_by_address, sort_by_nearness};
use crate::ibv::{CompletionQueue, Device, Domain, PairRole, QueuePair, Route};
use crate::memory::registration::explain;
use crate::settings::Settings;

pub(crate) struct Port {
    pub selected: SelectedPort,
    /// The protection domain for memory that only this side names. Nothing in it grants a peer access.
    pub domain: Arc<Domain>,
    pub monitor: Arc<Monitor>,
    pub settings: Settings,
}

impl Port {
    /// Opens the ports that the settings choose, best first, and at least one. Among equals, the one nearest
    /// to `gpus`, which are PCI addresses, is best.
    pub(crate) fn open_chosen(
        host: &Arc<dyn Host>,
        settings: &Settings,
        gpus: &[String],
    ) -> Result<Vec<Arc<Self>>> {
        let (mut devices, mut ports, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        for device in Device::open_all().map_err(cannot_list)? {
            match device.map(|device| (device.ports(), device)) {
                Ok((Ok(found), device)) => {
                    ports.extend(found);
                    devices.push(Arc::new(Monitor::new(device, host.clone())));
                }
                Ok((Err(cause), device)) => {
                    problems.push(format!("{} cannot be queried: {cause}", device.name()))
                }
                Err(problem) => problems.push(problem.to_string()),
            }
        }
        if ports.is_empty() {
            return Err(no_device(&if problems.is_empty() {
                "none is listed".into()
            } else {
                problems.join("; ")
            }));
        }
        let namespace =
            Namespace::current().context(ErrorKind::Unusable, "listing the network interfaces")?;
        for port in &mut ports {
            namespace.drop_foreign_gids(port);
        }
        sort_by_address(&mut ports, "/sys".as_ref());
        if settings.devices.is_none() {
            sort_by_nearness(&mut ports, gpus, "/sys".as_ref());
        }
        let chosen = choose(&ports, settings, host.address()).map_err(|error| {
            error.kind.because([&[error.message], problems.as_slice()].concat().join("; "))
        })?;
        let open = |selected: SelectedPort| {
            let SelectedPort { port, gid, mtu } = &selected;
            let address = Address::from(&selected);
            host.log(
                Level::Debug,
                &format!("verbs may use {port}: {address}, GID index {}, MTU {mtu}", gid.index),
            );
            let monitor =
                devices.iter().find(|it| it.device.name() == port.device).expect("a port has its device");
            let domain = Domain::new(&monitor.device, settings.is_relaxed);
            let domain = domain.context(ErrorKind::Unusable, &format!("opening {port}"))?;
            Ok(Arc::new(Self { selected, domain, monitor: monitor.clone(), settings: settings.clone() }))
        };
        chosen.into_iter().map(open).collect()
    }

    pub(crate) fn down_since(&self) -> Option<Instant> {
        self.monitor.down_since(self.selected.port.number)
    }

    pub(crate) fn queue_depth(&self) -> u32 {
        self.settings.queue_depth.min(self.selected.port.limits.queue_depth)
    }

    pub(crate) fn route_to(&self, address: &Address) -> Result<Route> {
        route(&self.selected, address, &self.settings)
    }

    pub(crate) fn new_domain(&self) -> Result<Arc<Domain>> {
        self.explain_creation(
            "a protection domain",
            Domain::new(self.domain.device(), self.settings.is_relaxed),
        )
    }

    pub(crate) fn new_completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        self.explain_creation("a completion queue", CompletionQueue::new(self.domain.device(), capacity))
    }

    pub(crate) fn new_queue_pair(
        &self,
        domain: &Arc<Domain>,
        queue: &CompletionQueue,
        role: PairRole,
    ) -> Result<QueuePair> {
        let (port, partition) = (self.selected.port.number, self.settings.partition.value);
        self.explain_creation("a queue pair", QueuePair::new(domain, queue, role, port, partition))
    }

    fn explain_creation<T>(&self, what: &str, result: io::Result<T>) -> Result<T> {
        result.map_err(|cause| {
            let (port, cause) = (&self.selected.port, explain(&cause));
            ErrorKind::Unusable.because(format!("creating {what} on {port}: {cause}"))
        })
    }
}

fn cannot_list(cause: io::Error) -> Error {
    // libibverbs gives ENOSYS, "Function not implemented", when the kernel has no RDMA subsystem.
    match cause.kind() {
        io::ErrorKind::Unsupported => no_device("the kernel has no RDMA support loaded"),
        _ => no_device(&cause.to_string()),
    }
}

fn no_device(cause: &str) -> Error {
    ErrorKind::Unusable.because(format!(
        "no RDMA device ({cause}); verbs needs an InfiniBand or RoCE card, its driver from \
         ibverbs-providers, the kernel module ib_uverbs and, in a container, /dev/infiniband"
    ))
}
