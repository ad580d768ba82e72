use std::collections::BTreeSet;

use tfwire_api::Provider;
use tfwire_conformance::Rig;
use tfwire_ucx::Ucx;

/// The kinds of lane on both ends of a link of this rig, as UCX itself describes its endpoints.
pub(crate) fn lanes(rig: &Rig) -> Vec<String> {
    let host = rig.host();
    let transport = Ucx.open(host.clone()).unwrap();
    let _pair = rig.join(&*transport, &*transport);
    let logged = host.logged();
    let lanes =
        logged.iter().filter_map(|line| line.strip_prefix("UCX lanes: ")).flat_map(str::split_whitespace);
    let kinds: BTreeSet<_> = lanes.map(|lane| lane.split('/').next().unwrap().to_owned()).collect();
    kinds.into_iter().collect()
}
