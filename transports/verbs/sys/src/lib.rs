//! Bindings to the installed libibverbs, as far as tfwire uses it. Its manual pages are the documentation.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
