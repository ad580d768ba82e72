//! Chooses, opens and watches the ports that all links of a transport share.

mod events;
mod namespace;
pub(crate) mod port;
pub(crate) mod route;
pub(crate) mod select;
mod topology;
