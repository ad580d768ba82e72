//! The suite, between two endpoints of one rank. `test.sh` launches it.

use tfwire_conformance::{Rig, conformance};
use tfwire_mpi::Mpi;

conformance!(direct, Rig::new(Mpi).without_separate_processes());
conformance!(through_the_table, Rig::through_table::<Mpi>().without_separate_processes());
