//! What stays registered, and life under a limit on locked memory.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use tfwire_api::{Access, ErrorKind, Host};

use crate::rig::{MIB, Node, Pages, Pair};

/// The bytes that the kernel counts against the limit.
fn pinned() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split("VmPin:").nth(1).unwrap().split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() << 10
}

/// A limit on locked memory, until this is dropped.
struct Limit(Rlimit);

impl Limit {
    fn new(bytes: usize) -> Self {
        let before = getrlimit(Resource::Memlock);
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes as u64), ..before }).unwrap();
        Self(before)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        setrlimit(Resource::Memlock, self.0).unwrap();
    }
}

#[test]
fn borrowed_memory_is_never_cached() {
    let mut pair = Pair::with(&[]);
    let (source, target, before) = (Pages::borrowed(MIB), Pages::borrowed(MIB), pinned());
    for seed in 0..3 {
        pair.pull(source.filled(seed), target);
        assert_eq!(pinned(), before);
        source.replace();
        target.replace();
    }
}

#[test]
fn pool_memory_is_registered_once_for_all_peers_until_it_is_forgotten() {
    let user = Node::new(&[]);
    let mut pairs = [(); 2].map(|()| Pair::new(&user, &Node::new(&[])));
    let (target, before) = (user.pooled(MIB), pinned());
    for round in 0..2 {
        for (peer, pair) in (0..).zip(&mut pairs) {
            pair.pull(Pages::borrowed(MIB).filled(2 * round + peer), target);
            assert_eq!(pinned(), before + MIB);
        }
        user.transport.forget(user.host.allocation(target.0).unwrap());
        assert_eq!(pinned(), before);
        target.replace();
    }
}

#[test]
fn a_link_that_outlives_its_transport_caches_nothing() {
    let user = Node::new(&[]);
    let (mut pair, target) = (Pair::new(&user, &Node::new(&[])), user.pooled(MIB));
    pair.pull(Pages::borrowed(MIB).filled(1), target);
    drop(user);
    for seed in 2..4 {
        target.replace();
        pair.pull(Pages::borrowed(MIB).filled(seed), target);
    }
}

#[test]
fn a_read_crosses_the_limit_of_the_device_and_the_blocks_of_the_cache() {
    // rxe takes 8 MiB in one request, and a block has 16.
    let node = Node::new(&[]);
    let target = node.pooled(18 * MIB).part(7 * MIB + 3, 10 * MIB);
    Pair::new(&node, &node).pull(Pages::borrowed(10 * MIB).filled(1), target);
}

#[test]
fn a_low_limit_leaves_messages_and_one_warning() {
    let (user, owner) = (Node::new(&[]), Node::new(&[]));
    // 64 KiB, the old default, for each end.
    let _limit = Limit::new(128 << 10);
    let mut pair = Pair::new(&user, &owner);
    for _ in 0..2 {
        assert_eq!(pair.expose(Pages::borrowed(MIB), Access::Read).unwrap_err().kind, ErrorKind::Refused);
        pair.assert_messages_work(MIB);
    }
    let [warning] = &owner.logged("memlock")[..] else { panic!("not one warning") };
    assert!(warning.contains("1048576 bytes") && warning.contains("131072 bytes"), "{warning}");
}

#[test]
fn a_reader_works_within_its_limit_or_refuses() {
    let user = Node::new(&[]);
    let (mut pair, source) = (Pair::new(&user, &Node::new(&[])), Pages::borrowed(4 * MIB).filled(1));
    let key = pair.expose(source, Access::Read).unwrap().key;
    // By the end of this, all of the source is pinned.
    assert_eq!(pair.read(Pages::borrowed(4 * MIB), &key), Ok(4 * MIB));
    for target in [Pages::borrowed(4 * MIB), user.pooled(4 * MIB)] {
        let too_low = Limit::new(pinned() + MIB / 2);
        assert_eq!(pair.read(target, &key).unwrap_err().kind, ErrorKind::Refused);
        drop(too_low);

        let _one_chunk = Limit::new(pinned() + MIB);
        assert_eq!(pair.read(target, &key), Ok(4 * MIB));
        assert!(target.bytes() == source.bytes());
    }
    assert_eq!(user.logged("memlock").len(), 1);
}

#[test]
fn the_cache_makes_way_at_the_limit() {
    let node = Node::new(&[]);
    let mut pair = Pair::new(&node, &node);
    let _limit = Limit::new(pinned() + 2 * MIB);
    for seed in 0..4 {
        pair.pull(Pages::borrowed(MIB).filled(seed), node.pooled(MIB));
    }
    assert!(node.logged("memlock").is_empty());
}

#[test]
fn a_limit_too_low_for_a_link_is_named_with_the_size() {
    let (node, _limit) = (Node::new(&[]), Limit::new(16 << 10));
    let error = Pair::try_new(&node, &node).err().unwrap();
    assert!(
        error.message.contains("register 16384 bytes") && error.message.contains("limit is 16384 bytes"),
        "{error}"
    );
    assert_eq!(pinned(), 0);
}
