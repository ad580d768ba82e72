//! Real endpoints on the loopback address.

mod calls;
mod connecting;
mod failures;
mod harness;
mod paths;
mod plugins;
mod ranking;
mod transfers;
