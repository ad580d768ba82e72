//! Groups of real endpoints, in one process.

mod failures;
mod harness;
mod registrations;
mod requests;
mod results;
mod rosters;
mod world;
