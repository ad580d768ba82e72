//! What real cards and kernels do and Soft-RoCE does not. `tests/libibverbs/strict.c` plays their part.

use std::ffi::CStr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use tfwire_api::{Access, ErrorKind, MemoryKind, Op};

use crate::ports::packets_of_a_read;
use crate::rig::{MIB, Node, Pages, Pair};

fn variable(name: &CStr) -> &'static AtomicI64 {
    // SAFETY: each variable of that layer is an atomic of this size.
    let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<AtomicI64>().as_ref() };
    found.expect("tests/libibverbs/strict.c is preloaded")
}

/// Sets a variable until this is dropped.
struct Set(&'static AtomicI64);

fn set(name: &CStr, value: i64) -> Set {
    variable(name).store(value, Relaxed);
    Set(variable(name))
}

impl Drop for Set {
    fn drop(&mut self) {
        self.0.store(0, Relaxed);
    }
}

fn devices_used(user: &[&str], owner: &[&str]) -> [bool; 2] {
    packets_of_a_read(user, owner).map(|packets| packets >= 256)
}

#[test]
fn the_fastest_port_is_taken_with_a_gid_of_this_namespace() {
    let _fast = set(c"strict_fast_devices", 0b10);
    assert_eq!(devices_used(&[], &[]), [false, true]);
    assert_eq!(Node::new(&[]).logged("may use rxe1:1: RoCE 198.51.100.1, GID index 1").len(), 1);
}

#[test]
fn the_next_port_is_tried_when_a_probe_fails() {
    let _unplugged = set(c"strict_unplugged_devices", 0b01);
    assert_eq!(devices_used(&[], &[]), [false, true]);
    assert_eq!(devices_used(&["RDMA_DEVICE=all"], &["RDMA_DEVICE=all"]), [false, true]);
}

#[test]
fn a_peer_that_no_port_reaches_is_unreachable() {
    let (_unplugged, node) = (set(c"strict_unplugged_devices", 0b01), Node::new(&["RDMA_DEVICE=rxe0"]));
    let error = Pair::try_new(&node, &node).err().unwrap();
    assert_eq!(error.kind, ErrorKind::Unreachable);
    assert!(error.message.starts_with("rxe0:1 (RoCE 192.0.2.1) does not reach RoCE 192.0.2.1"), "{error}");
}

#[test]
fn connecting_outlasts_a_few_timeouts_and_names_endless_ones() {
    let node = Node::new(&["RDMA_DEVICE=rxe0"]);
    let timeouts = set(c"strict_timeouts", 3);
    Pair::new(&node, &node).assert_messages_work(100);
    assert_eq!(timeouts.0.swap(1000, Relaxed), 0);
    let error = Pair::try_new(&node, &node).err().unwrap();
    assert!(error.message.contains("connecting rxe0:1") && error.message.contains("timed out"), "{error}");
}

#[test]
fn every_region_has_relaxed_ordering_unless_that_is_switched_off() {
    for (setting, is_relaxed) in [("", true), ("Off", false)] {
        let (all, relaxed) = (set(c"strict_registrations", 0), set(c"strict_relaxed_registrations", 0));
        Pair::with(&[&format!("TFWIRE_VERBS_RELAXED_ORDERING={setting}")]).assert_reads_work(4096);
        let (all, relaxed) = (all.0.load(Relaxed), relaxed.0.load(Relaxed));
        assert!(all > 0 && relaxed == if is_relaxed { all } else { 0 }, "{relaxed} of {all}");
    }
}

#[test]
fn a_huge_tensor_is_pinned_beside_the_link_and_read_meanwhile() {
    let (mut pair, source) = (Pair::with(&[]), Pages::borrowed(64 * MIB));
    let (start, target) = (source.part(0, 3 * MIB).filled(1), Pages::borrowed(3 * MIB));
    // All of it would take three seconds.
    let page_time = Duration::from_micros(200).as_nanos() as i64;
    let (_slow, registrations) = (set(c"strict_page_time", page_time), set(c"strict_registrations", 0));
    let exposed = pair.expose(source, Access::Read).unwrap();
    assert!(registrations.0.load(Relaxed) <= 2, "it waited for the helper");
    pair.assert_messages_work(100);
    assert_eq!(pair.read(target, &exposed.key), Ok(3 * MIB));
    assert!(target.bytes() == start.bytes());

    let end = pair.post(Op::Read { into: target.0, key: &exposed.key, offset: 61 * MIB as u64 });
    pair.turn();
    pair.owner.withdraw(exposed.id);
    assert_eq!(pair.wait(end).unwrap_err().message, "the key has been withdrawn");
}

#[test]
fn on_an_old_kernel_a_forked_child_loses_nothing_of_the_programs() {
    let (_old, node) = (set(c"strict_old_kernel", 1), Node::new(&["TFWIRE_VERBS_COPY_LIMIT="]));
    let (mut pair, tensor) = (Pair::new(&node, &node), Pages::borrowed(2 * MIB).filled(1));
    assert!(!pair.user.capabilities().read.contains(MemoryKind::Host));
    assert_eq!(pair.expose(tensor, Access::Read).unwrap_err().kind, ErrorKind::Refused);
    pair.assert_messages_work(2 * MIB);
    assert_eq!(node.logged("verbs copies all tensors").len(), 1);

    let mut status = 0;
    // SAFETY: the child only reads memory and exits.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(tensor.is_zero().into()),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(status, 0);
}
