//! What a machine without the device is told.

use std::fs;

use tfwire_api::{ErrorKind, Provider};
use tfwire_conformance::Rig;
use tfwire_verbs::Verbs;

#[test]
fn a_missing_device_gives_a_reason_to_act_on() {
    let host = Rig::new(Verbs).setting("RDMA_DEVICE", "absent").host();
    let error = Verbs.check(host).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Unusable);

    let says = |words: [&str; 2]| words.iter().all(|it| error.message.contains(it));
    let has_others = fs::read_dir("/dev/infiniband").is_ok();
    assert!(
        says(["no RDMA device", "ibverbs-providers"])
            || has_others && says(["RDMA_DEVICE=absent", "has only"]),
        "{error}"
    );
    assert!(!error.message.contains("not implemented"), "{error}");
}
