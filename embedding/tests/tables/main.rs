//! Tables on ranks that are threads of one process.

mod dumps;
mod dynamic;
mod harness;
mod lookups;
