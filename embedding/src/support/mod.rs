//! Helpers that know nothing of tables.

pub(crate) mod codec;
pub(crate) mod hash;
pub(crate) mod memory;
pub(crate) mod prefetch;
pub(crate) mod raw_array;
pub(crate) mod workers;

pub(crate) fn invalid(problem: impl Into<String>) -> tfwire::Error {
    tfwire::Code::InvalidArgument.because(problem)
}
