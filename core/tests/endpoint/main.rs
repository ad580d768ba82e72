//! Real endpoints on the loopback address.

mod authentication;
mod bounds;
mod calls;
mod connecting;
mod descriptors;
mod failures;
mod filters;
mod forks;
mod harness;
mod messages;
mod panics;
mod paths;
mod plugins;
mod ranking;
mod streams;
mod transfers;
mod wiretap;
