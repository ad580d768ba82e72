//! The C ABI. Every export has one shape: panic guard, checked pointers, safe call, outputs last.
#![expect(non_camel_case_types, reason = "these are the names in C")]
#![expect(clippy::missing_safety_doc, reason = "each function's text is its contract, written for C")]

mod call;
mod collective;
mod device;
mod elastic;
mod embedding;
mod endpoint;
mod group;
mod group_gpu;
mod group_request;
mod memory;
mod observe;
mod peer;
mod pointer;
mod report;
mod request;
mod rosters;
mod runtime;
mod status;
mod stream;
mod timer;
mod ve;
mod world;

pub use call::*;
pub use collective::*;
pub use device::*;
pub use elastic::*;
pub use embedding::*;
pub use endpoint::*;
pub use group::*;
pub use group_gpu::*;
pub use group_request::*;
pub use memory::*;
pub use observe::*;
pub use peer::*;
pub use pointer::tfwire_bytes;
pub use report::*;
pub use request::*;
pub use rosters::*;
pub use status::*;
pub use stream::*;
pub use timer::*;
pub use ve::*;
pub use world::*;
