//! The tests that need RDMA devices: rxe0 and rxe1, in the guest that test.sh starts.

mod cards;
mod keys;
mod ports;
mod registration;
mod rig;

use std::thread;
use std::time::Duration;

use tfwire_conformance::{Memory, Rig, conformance};
use tfwire_verbs::Verbs;

/// The emulated device moves some 30 MB/s.
fn one_sided(rig: Rig) -> Rig {
    rig.setting("TFWIRE_VERBS_COPY_LIMIT", "0").reads().writes().large(3 << 20)
}

conformance!(direct, one_sided(Rig::new(Verbs)));
conformance!(through_the_table, one_sided(Rig::through_table::<Verbs>()));
conformance!(striped, one_sided(Rig::new(Verbs)).setting("RDMA_DEVICE", "rxe0,rxe1"));
conformance!(shallow_queues, one_sided(Rig::new(Verbs)).setting("RDMA_QUEUE_DEPTH", "4"));

#[test]
fn messages_that_arrived_outlive_a_failed_queue_pair() {
    let (mut leaving, mut staying) = Rig::new(Verbs).setting("RDMA_TIMEOUT", "14").pair();
    (0..3).for_each(|index| leaving.send_now(&[index]));
    drop(leaving);
    let unanswered = staying.send(&[&Memory::zeroed(8)]);
    staying.idle();
    // The device gives up on that send after half a second.
    thread::sleep(Duration::from_secs(2));
    (0..3).for_each(|index| assert_eq!(staying.recv_now(1), [index]));
    assert!(staying.wait(unanswered).is_err());
}
