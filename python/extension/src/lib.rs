//! `tfwire._extension`: NumPy's arrays through libtfwire's collectives, where ctypes would take microseconds.
//!
//! It opens libtfwire and does not link the crates, so that it shares one world with the shim.

// `cargo test --lib` builds it despite `test = false`, and outside Python its symbols are missing.
#![cfg(not(test))]

mod abi;
mod array;
mod bindings;
mod dlpack;
mod group;
mod outcome;
mod request;

#[pyo3::pymodule]
mod _extension {
    #[pymodule_export]
    use crate::{group::Group, outcome::Outcome};
}
