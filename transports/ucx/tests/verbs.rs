//! The suite over verbs. It needs an RDMA device, which `tests/guest/test.sh ucx` provides in a guest.

mod lanes;

use std::env;

use tfwire_conformance::{Rig, conformance};
use tfwire_ucx::Ucx;

fn verbs() -> Rig {
    let address = env::var("RDMA_ADDRESS").expect("RDMA_ADDRESS is the IP address of an RDMA device");
    Rig::new(Ucx).address(address.parse().unwrap()).setting("UCX_TLS", "rc_verbs").large(1 << 20)
}

conformance!(over_verbs, verbs());

#[test]
fn the_verbs_rig_uses_only_verbs() {
    assert_eq!(lanes::lanes(&verbs()), ["rc_verbs"]);
}
