//! The formats on their own, and real streams on the loopback address.

mod delivery;
mod epochs;
mod failures;
mod harness;
mod limits;
mod properties;
mod signatures;
mod vectors;
