//! Owning wrappers of libibverbs' objects. Each keeps alive what it was made from.

mod completion;
mod device;
mod memory;
mod port_info;
mod queue_pair;
mod route;
mod status;

pub(crate) use completion::{CompletionQueue, Fault, WorkCompletion};
pub(crate) use device::{Device, Event, children_inherit_regions};
pub(crate) use memory::{Domain, Region, Rights};
#[cfg(test)]
pub(crate) use port_info::PortLimits;
pub(crate) use port_info::{Fabric, Gid, PortInfo};
pub(crate) use queue_pair::{PairRole, QueuePair, SETUP_TRIES, WorkRequest};
pub(crate) use route::{GlobalRoute, Route};
