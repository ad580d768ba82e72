//! Which devices carry the packets, and what happens when one carries none.

use std::process::Command;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tfwire_api::{Access, ErrorKind, Side};

use crate::rig::{MIB, Node, Pages, Pair, eventually};

/// The packets that rxe0 and rxe1 take in during a read of 4 MiB.
fn packets_of_a_read(user: &[&str], owner: &[&str]) -> [usize; 2] {
    let counted = |device| -> usize {
        let counters = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters");
        fs::write(format!("{counters}/lifespan"), "0").unwrap();
        fs::read_to_string(format!("{counters}/rcvd_pkts")).unwrap().trim().parse().unwrap()
    };
    let mut pair = Pair::new(&Node::new(user), &Node::new(owner));
    // By the end of this, every rail has passed its probe.
    pair.assert_reads_work(MIB);
    let before = [0, 1].map(counted);
    pair.assert_reads_work(4 * MIB);
    [0, 1].map(|device| counted(device) - before[device])
}

#[test]
fn the_chosen_devices_carry_the_bytes() {
    const PACKETS: usize = 4 * MIB / 4096;
    let used = |user, owner| packets_of_a_read(user, owner).map(|packets| packets >= PACKETS / 4);
    assert_eq!(used(&[], &[]), [true, false]);
    assert_eq!(used(&["RDMA_DEVICE=rxe1", "RDMA_DEVICE_PORT=1"], &["RDMA_DEVICE=rxe1:1"]), [false, true]);
    assert_eq!(used(&["RDMA_DEVICE=all"], &["RDMA_DEVICE=rxe0,rxe1"]), [true, true]);
    assert_eq!(used(&["RDMA_DEVICE=all"], &[]), [true, false]);
}

#[test]
fn the_smaller_mtu_holds_and_the_device_takes_every_setting() {
    let settings = [
        "RDMA_GID_INDEX=1",
        "RDMA_QP_PKEY_INDEX=0",
        "RDMA_QP_QUEUE_DEPTH=100000000",
        "RDMA_QP_TIMEOUT=18",
        "RDMA_QP_RETRY_COUNT=3",
        "RDMA_QP_SL=3",
        "RDMA_QP_MTU=1024",
        "RDMA_TRAFFIC_CLASS=104",
    ];
    let [packets, _] = packets_of_a_read(&settings, &["RDMA_MTU=4096"]);
    assert!(packets >= 4 * MIB / 1024, "{packets} packets");
}

#[test]
fn a_setting_that_the_machine_cannot_meet_is_named() {
    for setting in ["RDMA_DEVICE=mlx5_0", "RDMA_DEVICE_PORT=2", "RDMA_GID_INDEX=9", "RDMA_PKEY=999"] {
        let error = Node::try_new(&[setting]).err().unwrap();
        assert_eq!(error.kind, ErrorKind::Unusable);
        assert!(error.message.contains(setting) && error.message.contains("rxe0:1"), "{error}");
    }
}

#[test]
fn a_link_connects_only_once_packets_flow() {
    let node = Node::new(&["RDMA_TIMEOUT=10", "RDMA_RETRY_CNT=1"]);
    let (mut early, mut late) = (node.link().unwrap(), node.link().unwrap());
    early.connect(&late.offer().unwrap(), None).unwrap();
    // Far longer than the device itself tries.
    for _ in 0..50 {
        assert_eq!(early.is_connected(), Ok(false));
        thread::sleep(Duration::from_millis(4));
    }
    late.connect(&early.offer().unwrap(), None).unwrap();
    eventually(|| (early.is_connected().unwrap() & late.is_connected().unwrap()).then_some(()));
}

#[test]
fn a_listener_waits_for_a_dialer_that_is_slow_to_connect() {
    let node = Node::new(&[]);
    let mut listener = node.transport.link(Side::Listener, Waker::noop().clone()).unwrap();
    let mut dialer = node.link().unwrap();
    listener.connect(&dialer.offer().unwrap(), None).unwrap();
    // Longer than a dialer tries.
    let resumed = Instant::now() + Duration::from_secs(5);
    while Instant::now() < resumed {
        assert_eq!(listener.is_connected(), Ok(false));
        thread::sleep(Duration::from_millis(4));
    }
    dialer.connect(&listener.offer().unwrap(), None).unwrap();
    eventually(|| (listener.is_connected().unwrap() & dialer.is_connected().unwrap()).then_some(()));
}

#[test]
fn a_peer_that_never_answers_is_unreachable() {
    let node = Node::new(&[]);
    let (mut link, mut silent) = (node.link().unwrap(), node.link().unwrap());
    link.connect(&silent.offer().unwrap(), None).unwrap();
    let error = eventually(|| link.is_connected().map(|is_connected| assert!(!is_connected)).err());
    assert_eq!(error.kind, ErrorKind::Unreachable);
    assert!(error.message.starts_with("rxe0:1 (RoCE 192.0.2.1) does not reach RoCE 192.0.2.1"), "{error}");
}

/// A third device, rxe2, for a test to break.
struct Spare;

impl Spare {
    fn new() -> Self {
        assert!(shell("ip link add rdma2 type dummy"));
        let spare = Self;
        assert!(shell(
            "ip address add 203.0.113.1/24 dev rdma2 && ip link set rdma2 up && \
             rdma link add rxe2 type rxe netdev rdma2"
        ));
        spare
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        shell("rdma link delete rxe2; ip link delete rdma2");
    }
}

fn shell(script: &str) -> bool {
    Command::new("sh").args(["-c", script]).status().unwrap().success()
}

#[test]
fn a_link_outlives_its_second_port() {
    let _spare = Spare::new();
    let [user, owner] = [(); 2].map(|()| Node::new(&["RDMA_DEVICE=rxe0,rxe2"]));
    let mut pair = Pair::new(&user, &owner);
    pair.assert_reads_work(MIB);

    assert!(shell("ip link set rdma2 down"));
    let key = pair.expose(Pages::borrowed(4 * MIB), Access::Read).unwrap().key;
    assert_eq!(pair.read(Pages::borrowed(4 * MIB), &key).unwrap_err().kind, ErrorKind::Refused);
    pair.assert_messages_work(MIB);
    pair.assert_reads_work(4 * MIB);
    eventually(|| {
        pair.turn();
        user.logged("without one port: rxe2:1").pop()
    });
    pair.assert_reads_work(4 * MIB);
}
