//! Which devices carry the packets, and what happens when one carries none.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tfwire_api::{Access, ErrorKind, Op};

use crate::rig::{MIB, Node, Pages, Pair, eventually};

/// The packets that rxe0 and rxe1 take in during a read of 4 MiB.
pub(crate) fn packets_of_a_read(user: &[&str], owner: &[&str]) -> [usize; 2] {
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
fn either_side_waits_for_one_that_is_slow_to_connect() {
    let node = Node::new(&["RDMA_TIMEOUT=10", "RDMA_RETRY_CNT=1"]);
    let mut pairs = [(); 2].map(|()| Pair::unconnected(&node, &node).unwrap());
    assert_eq!(pairs[1].user.is_connected(), Ok(false));
    // Longer than a probe may take.
    let resumed = Instant::now() + Duration::from_millis(2500);
    while Instant::now() < resumed {
        assert_eq!([pairs[0].user.is_connected(), pairs[1].owner.is_connected()], [Ok(false), Ok(false)]);
        thread::sleep(Duration::from_millis(4));
    }
    pairs.iter_mut().for_each(|pair| pair.connect().unwrap());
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
    eventually(|| {
        pair.turn();
        user.logged("without one port: rxe2:1").pop()
    });
    assert_eq!(user.logged("the port rxe2:1 has gone down").len(), 1);
    pair.assert_messages_work(MIB);
    pair.assert_reads_work(4 * MIB);
}

#[test]
fn a_first_port_that_stays_down_is_named_and_no_longer_offered() {
    let _spare = Spare::new();
    let node = Node::new(&["RDMA_DEVICE=rxe2", "TFWIRE_PEER_TIMEOUT=500ms"]);
    let mut pair = Pair::new(&node, &node);
    assert!(shell("ip link set rdma2 down"));
    let error = eventually(|| pair.user.arm().err());
    assert_eq!(error.message, "the port rxe2:1 has been down for 500ms (TFWIRE_PEER_TIMEOUT)");
    assert_eq!(Pair::try_new(&node, &node).err().unwrap().message, "every port is down: rxe2:1");
}

/// Two further devices, rxe2 and rxe3, at the ends of a cable. Their packets pass through the kernel's IP.
struct Cable;

impl Cable {
    fn new() -> Self {
        assert!(shell("ip link add rdma2 mtu 9000 type veth peer name rdma3 mtu 9000"));
        let cable = Self;
        assert!(shell(
            "for end in 2 3; do ip address add 203.0.113.$end/24 dev rdma$end && ip link set rdma$end up && \
             rdma link add rxe$end type rxe netdev rdma$end || exit; done"
        ));
        cable.pass_packets(true);
        cable
    }

    /// Both ends are this machine's, so they hear each other only if they accept its own addresses.
    fn pass_packets(&self, passes: bool) {
        for end in ["rdma2", "rdma3"] {
            let folder = format!("/proc/sys/net/ipv4/conf/{end}");
            fs::write(format!("{folder}/accept_local"), if passes { "1" } else { "0" }).unwrap();
        }
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        shell("rdma link delete rxe2; rdma link delete rxe3; ip link delete rdma2");
    }
}

#[test]
fn two_seconds_without_a_packet_fail_nothing() {
    let cable = Cable::new();
    let [user, owner] = ["RDMA_DEVICE=rxe2", "RDMA_DEVICE=rxe3"].map(|device| Node::new(&[device]));
    let (mut pair, source) = (Pair::new(&user, &owner), Pages::borrowed(2 * MIB).filled(1));
    let (key, targets) =
        (pair.expose(source, Access::Read).unwrap().key, [(); 2].map(|()| Pages::borrowed(2 * MIB)));
    // SAFETY: pages are never freed.
    unsafe { pair.owner.post(0, Op::Send(&[source.0])) }.unwrap();
    let receive = pair.post(Op::Recv(&[targets[0].0]));
    pair.turn();

    cable.pass_packets(false);
    let read = pair.post(Op::Read { into: targets[1].0, key: &key, offset: 0 });
    let restored = Instant::now() + Duration::from_secs(2);
    while Instant::now() < restored {
        pair.turn();
        thread::sleep(Duration::from_millis(5));
    }
    assert!(targets[1].is_zero(), "packets passed");
    cable.pass_packets(true);
    assert_eq!([receive, read].map(|id| pair.wait(id)), [Ok(2 * MIB), Ok(2 * MIB)]);
    assert!(targets.iter().all(|target| target.bytes() == source.bytes()));
}
