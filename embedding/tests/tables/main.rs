//! Tables on ranks that are threads of one process.

mod allocator;
mod dumps;
mod dynamic;
mod harness;
mod loads;
mod lookups;
