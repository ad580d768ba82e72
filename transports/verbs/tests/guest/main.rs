//! The tests that need RDMA devices: rxe0 and rxe1, in the guest that test.sh starts.

mod keys;
mod ports;
mod registration;
mod rig;

use tfwire_conformance::{Rig, conformance};
use tfwire_verbs::Verbs;

/// The emulated device moves some 30 MB/s.
fn one_sided(rig: Rig) -> Rig {
    rig.reads().writes().large(3 << 20)
}

conformance!(direct, one_sided(Rig::new(Verbs)));
conformance!(through_the_table, one_sided(Rig::through_table::<Verbs>()));
conformance!(striped, one_sided(Rig::new(Verbs)).setting("RDMA_DEVICE", "rxe0,rxe1"));
conformance!(shallow_queues, one_sided(Rig::new(Verbs)).setting("RDMA_QUEUE_DEPTH", "4"));
