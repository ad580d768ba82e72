//! The C ABI. Every export has one shape: panic guard, checked pointers, safe call, outputs last.
#![expect(non_camel_case_types, reason = "these are the names in C")]
#![expect(clippy::missing_safety_doc, reason = "each function's text is its contract, written for C")]

// The modules are listed in layers: none uses a module of a later group.

mod runtime;
mod types;

mod endpoint;
mod memory;
mod observe;
mod report;
mod timer;
mod ve;

mod collectives;
mod stream;

mod embedding;

pub use collectives::*;
pub use embedding::*;
pub use endpoint::*;
pub use memory::*;
pub use observe::*;
pub use report::*;
pub use stream::*;
pub use timer::*;
pub use types::*;
pub use ve::*;
