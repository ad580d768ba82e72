//! The cases. Each is named after what it claims.
#![expect(missing_docs, reason = "the names say it")]

mod device;
mod device_memory;
mod lifecycle;
mod messages;
mod one_sided;

pub use device::*;
pub use device_memory::*;
pub use lifecycle::*;
pub use messages::*;
pub use one_sided::*;

use crate::{End, Rig};

/// The largest transfer to try on this link.
fn large(rig: &Rig, end: &End) -> usize {
    rig.large.min(end.link.capabilities().max_len)
}

/// Compares without printing megabytes.
#[track_caller]
fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{} bytes differ, first at {at:?}", found.len());
    }
}
