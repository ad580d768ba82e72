//! The suite, with cross-process reads and without.

use tfwire_conformance::{Rig, conformance};
use tfwire_shm::Shm;

conformance!(direct, Rig::new(Shm).reads());
conformance!(rings_only, Rig::new(Shm).setting("TFWIRE_SHM_READS", "0"));
conformance!(through_the_table, Rig::through_table::<Shm>().reads());
