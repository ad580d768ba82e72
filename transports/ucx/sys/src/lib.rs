//! Bindings to the UCP layer of the installed UCX. Its headers are the documentation.
#![allow(non_camel_case_types, non_upper_case_globals, unsafe_op_in_unsafe_fn, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
