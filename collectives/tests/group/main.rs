//! Groups of real endpoints, in one process.

mod failures;
mod harness;
mod requests;
mod results;
mod rosters;
mod world;
