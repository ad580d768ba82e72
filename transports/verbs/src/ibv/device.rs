use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Once};
use std::{env, io, mem, slice};

use tfwire_verbs_sys::*;

use super::port_info::{Fabric, Gid, PortInfo, PortLimits};
use super::status::{checked, created};

/// The most GIDs in use on one device. The kernel's answer must stay under 64 KiB.
const MAX_GIDS: usize = 2000;

/// Work requests that are kept out of a queue's depth, for probes and credit.
const RESERVED_REQUESTS: i32 = 16;

/// An asynchronous event of a device.
pub(crate) enum Event {
    PortDown(u8),
    PortActive(u8),
    DeviceFailed,
    Other,
}

/// An open RDMA device. Its descriptor can be read when it has an event.
pub(crate) struct Device {
    context: NonNull<ibv_context>,
    name: String,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    /// Opens each device of this machine. A device that cannot be used gives an error that starts with its
    /// name.
    pub(crate) fn open_all() -> io::Result<Vec<io::Result<Arc<Self>>>> {
        let mut count = 0;
        // SAFETY: the list has `count` devices and is freed last; open devices outlive it.
        unsafe {
            let list = created(ibv_get_device_list(&mut count))?.as_ptr();
            let devices =
                slice::from_raw_parts(list, count as usize).iter().map(|&it| Self::open(it)).collect();
            ibv_free_device_list(list);
            Ok(devices)
        }
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(device: *mut ibv_device) -> io::Result<Arc<Self>> {
        // SAFETY: by the caller; the name ends in a NUL.
        let (name, transport) =
            unsafe { (CStr::from_ptr((*device).name.as_ptr()), (*device).transport_type) };
        let name = name.to_string_lossy().into_owned();
        if transport != ibv_transport_type::IBV_TRANSPORT_IB {
            return Err(io::Error::other(format!("{name} is neither InfiniBand nor RoCE")));
        }
        survive_forks();
        // SAFETY: by the caller.
        let opened = created(unsafe { ibv_open_device(device) }).and_then(|context| {
            let device = Self { context, name: name.clone() };
            rustix::io::ioctl_fionbio(&device, true)?;
            Ok(Arc::new(device))
        });
        opened.map_err(|cause| io::Error::other(format!("{name} cannot be opened: {cause}")))
    }

    /// Takes and acknowledges an event, if there is one.
    pub(crate) fn next_event(&self) -> Option<Event> {
        // SAFETY: zeros are valid in this plain struct, and the context is open. An event of a port has its
        // number in the union.
        unsafe {
            let mut raw: ibv_async_event = mem::zeroed();
            checked(ibv_get_async_event(self.context(), &mut raw)).ok()?;
            let event = match raw.event_type {
                ibv_event_type::IBV_EVENT_PORT_ERR => Event::PortDown(raw.element.port_num as u8),
                ibv_event_type::IBV_EVENT_PORT_ACTIVE => Event::PortActive(raw.element.port_num as u8),
                ibv_event_type::IBV_EVENT_DEVICE_FATAL => Event::DeviceFailed,
                _ => Event::Other,
            };
            ibv_ack_async_event(&mut raw);
            Some(event)
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn context(&self) -> *mut ibv_context {
        self.context.as_ptr()
    }

    /// Describes every port, active or not.
    pub(crate) fn ports(&self) -> io::Result<Vec<PortInfo>> {
        // SAFETY: zeros are valid in this plain struct, and the context is open.
        let device = unsafe {
            let mut device: ibv_device_attr = mem::zeroed();
            checked(ibv_query_device(self.context(), &mut device)).map(|()| device)?
        };
        let gids = self.gids()?;
        let describe = |number: u8| {
            // SAFETY: as above.
            let port = unsafe {
                let mut port: ibv_port_attr = mem::zeroed();
                checked(___ibv_query_port(self.context(), number, &mut port)).map(|()| port)?
            };
            Ok(PortInfo {
                device: self.name.clone(),
                number,
                is_active: port.state == ibv_port_state::IBV_PORT_ACTIVE,
                fabric: if u32::from(port.link_layer) == IBV_LINK_LAYER_ETHERNET {
                    Fabric::Roce
                } else {
                    Fabric::InfiniBand
                },
                speed: speed(port.active_speed, port.active_width),
                lid: port.lid,
                needs_grh: u32::from(port.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0,
                gids: gids
                    .iter()
                    .filter(|(port, _)| *port == u32::from(number))
                    .map(|(_, gid)| *gid)
                    .collect(),
                limits: PortLimits {
                    mtu: 128 << port.active_mtu.clamp(ibv_mtu::IBV_MTU_256, ibv_mtu::IBV_MTU_4096),
                    partition_keys: port.pkey_tbl_len,
                    message: port.max_msg_sz as usize,
                    // A completion queue serves two work queues at most.
                    queue_depth: (device.max_qp_wr.min(device.max_cqe / 2) - RESERVED_REQUESTS).max(4) as u32,
                    reads_issued: device.max_qp_init_rd_atom.try_into().unwrap_or(u8::MAX),
                    reads_served: device.max_qp_rd_atom.try_into().unwrap_or(u8::MAX),
                },
            })
        };
        (1..=device.phys_port_cnt).map(describe).collect()
    }

    /// The GIDs in use, each with the number of its port.
    fn gids(&self) -> io::Result<Vec<(u32, Gid)>> {
        let mut entries = Vec::<ibv_gid_entry>::with_capacity(MAX_GIDS);
        // SAFETY: there is room for `MAX_GIDS` entries, and the call says how many it has written.
        unsafe {
            let count = ibv_query_gid_table(self.context(), entries.as_mut_ptr(), MAX_GIDS, 0);
            entries.set_len(count.try_into().map_err(|_| io::Error::from_raw_os_error(-count as i32))?);
        }
        let describe = |entry: &ibv_gid_entry| {
            // A route has one byte for the index.
            let index = entry.gid_index.try_into().ok()?;
            // SAFETY: both fields of the union are the same 16 bytes.
            let address = Ipv6Addr::from(unsafe { entry.gid.raw });
            let is_roce_v2 = entry.gid_type == ibv_gid_type::IBV_GID_TYPE_ROCE_V2;
            Some((entry.port_num, Gid { index, address, is_roce_v2 }))
        };
        Ok(entries.iter().filter_map(describe).collect())
    }
}

/// In Mb/s. The library reports a lane's speed and the number of lanes, each as a bit.
fn speed(lane: u8, width: u8) -> u32 {
    let lookup = |table: &[u32], bit: u8| table.get(bit.trailing_zeros() as usize).copied().unwrap_or(0);
    lookup(&[2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000], lane)
        * lookup(&[1, 4, 8, 12, 2], width)
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps its descriptor open until `drop`.
        unsafe { BorrowedFd::borrow_raw(self.context.as_ref().async_fd) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made from the context held this device.
        unsafe { ibv_close_device(self.context()) };
    }
}

/// Whether a forked child gets the pages of registered memory. On an older kernel, or on the user's request,
/// libibverbs withholds them, together with any other data in those pages.
pub(crate) fn children_inherit_regions() -> bool {
    let is_asked_for = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| env::var_os(name).is_some());
    // SAFETY: it takes no arguments.
    !is_asked_for && unsafe { ibv_is_fork_initialized() } == IBV_FORK_UNNEEDED
}

/// Calls `ibv_fork_init` on kernels that do not copy pinned pages at a fork. Without it, the parent's next
/// store would move its data to a new page while the device keeps using the old one.
fn survive_forks() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: neither takes arguments. The second declines if memory is registered already.
        unsafe {
            if ibv_is_fork_initialized() == IBV_FORK_DISABLED {
                ibv_fork_init();
            }
        }
    });
}
