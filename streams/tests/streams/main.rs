//! The formats on their own, and real streams on the loopback address.

mod delivery;
mod epochs;
mod harness;
mod properties;
mod signatures;
mod vectors;
