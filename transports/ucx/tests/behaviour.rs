//! What the suite does not ask of every transport.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use tfwire_api::{ErrorKind, Provider, Side};
use tfwire_conformance::{End, Memory, Rig, pattern};
use tfwire_ucx::Ucx;

fn rig(lanes: &str) -> Rig {
    Rig::new(Ucx).setting("UCX_NET_DEVICES", "lo").setting("UCX_TLS", lanes)
}

#[test]
fn a_message_is_not_read_from_memory_that_its_sender_took_back() {
    let (mut sender, mut receiver) = rig("all").pair();
    let message = Memory::new(pattern(1, 1 << 20));
    sender.send(&[&message]);
    sender.turn(Duration::ZERO).unwrap();
    let id = receiver.recv(&[&Memory::zeroed(1 << 20)]);
    // The receiver learns of the message, and starts to copy it.
    receiver.turn(Duration::ZERO).unwrap();
    sender.close();
    // SAFETY: the link is quiet, so the memory is the test's again.
    unsafe { message.segment().data.write_bytes(0, 1 << 20) };
    assert_eq!(receiver.wait(id).unwrap_err().kind, ErrorKind::Broken);
}

#[test]
fn a_lost_peer_is_noticed() {
    for lanes in ["tcp", "all"] {
        let (mut near, far) = rig(lanes).pair();
        let id = near.recv(&[&Memory::zeroed(8)]);
        drop(far);
        let result = near.wait_until(id, Instant::now() + Duration::from_secs(10));
        assert_eq!(result.expect("the loss goes unnoticed").unwrap_err().kind, ErrorKind::Broken);
    }
}

#[test]
fn a_link_closes_while_its_peer_is_frozen() {
    for lanes in ["tcp", "all"] {
        let (mut near, mut frozen) = rig(lanes).pair();
        for end in [&mut frozen, &mut near] {
            end.send(&[&Memory::zeroed(32 << 20)]);
            end.recv(&[&Memory::zeroed(32 << 20)]);
        }
        (0..3).for_each(|_| near.turn(Duration::ZERO).unwrap());
        let start = Instant::now();
        near.close();
        assert!(start.elapsed() < Duration::from_secs(5));
    }
}

/// As a process does that was frozen: it sends on, with its lost peer's last words unread.
#[test]
fn a_sender_that_wakes_at_any_step_to_find_its_peer_gone_gets_an_error() {
    for steps in 1..6 {
        let (mut sender, mut receiver) = rig("tcp").pair();
        sender.send(&[&Memory::zeroed(300_000)]);
        let id = receiver.recv(&[&Memory::zeroed(300_000)]);
        for _ in 0..steps {
            sender.turn(Duration::ZERO).unwrap();
            if receiver.wait_until(id, Instant::now() + Duration::from_millis(5)).is_some() {
                break;
            }
        }
        drop(receiver);
        (0..3).for_each(|_| _ = sender.send(&[&Memory::zeroed(8)]));
        let id = sender.recv(&[&Memory::zeroed(8)]);
        assert_eq!(sender.wait(id).unwrap_err().kind, ErrorKind::Broken);
    }
}

/// Both sides flush at once. The peer's request and its acknowledgement are then read after a reset.
#[test]
fn flushes_that_cross_just_before_the_peer_goes_end_in_an_error() {
    for backlog in [1, 4, 16] {
        let (mut near, mut far) = rig("tcp").pair();
        for _ in 0..backlog {
            near.send(&[&Memory::zeroed(6000)]);
        }
        near.turn(Duration::ZERO).unwrap();
        far.send(&[&Memory::zeroed(8)]);
        for _ in 0..2 * backlog + 4 {
            far.turn(Duration::ZERO).unwrap();
        }
        drop(far);
        near.send(&[&Memory::zeroed(8)]);
        near.recv(&[&Memory::zeroed(8)]);
        let id = near.recv(&[&Memory::zeroed(8)]);
        assert_eq!(near.wait(id).unwrap_err().kind, ErrorKind::Broken);
    }
}

#[test]
fn a_dialer_whose_offer_the_listener_never_saw_is_turned_away() {
    let transport = rig("all").open();
    let [mut listener, mut invited, mut stranger] =
        [Side::Listener, Side::Dialer, Side::Dialer].map(|side| End::new(&*transport, side));
    let acceptor = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let socket = || {
        let socket = TcpStream::connect(acceptor.local_addr().unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        Some(socket)
    };
    listener.link.connect(&invited.link.offer().unwrap(), socket()).unwrap();
    stranger.link.connect(&listener.link.offer().unwrap(), socket()).unwrap();

    let deadline = Instant::now() + Duration::from_secs(10);
    while stranger.link.is_connected() == Ok(false) {
        assert_eq!(listener.link.is_connected(), Ok(false));
        assert!(Instant::now() < deadline, "the stranger is never turned away");
    }
    assert_eq!(stranger.link.is_connected().unwrap_err().kind, ErrorKind::Unreachable);
}

#[test]
fn a_lane_that_does_not_exist_is_an_error_that_names_the_setting() {
    let error = Ucx.check(rig("no_such_lane").host()).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Unusable);
    assert!(error.message.contains("UCX_TLS"), "{error}");
}

#[test]
fn signals_stay_with_the_process() {
    const CHILD: &str = "TFWIRE_TEST_HANG_UP";
    if env::var_os(CHILD).is_some() {
        let _pair = rig("all").pair();
        // SAFETY: it only ends this process, which exists for that.
        unsafe { libc::raise(libc::SIGHUP) };
        return;
    }
    let test = thread::current().name().unwrap().to_owned();
    // A signal that the parent ignores, as under nohup, would stay ignored.
    let mut child = Command::new("env");
    child
        .arg("--default-signal=HUP")
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test])
        .env(CHILD, "1");
    assert_eq!(child.output().unwrap().status.signal(), Some(libc::SIGHUP));
}
