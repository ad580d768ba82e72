use std::time::{Duration, Instant};
use std::{fs, thread};

use tfwire_api::{Access, MAX_KEY, MAX_OFFER, Side};

use super::one_sided::expose_until_done;
use super::{assert_same, large};
use crate::process::{across, alone};
use crate::{End, Memory, Rig, pattern};

pub fn a_damaged_offer_does_not_panic(rig: &Rig) {
    let transport = rig.open();
    for (side, other) in [(Side::Dialer, Side::Listener), (Side::Listener, Side::Dialer)] {
        let mut peer = End::new(&*transport, other);
        let offer = peer.link.offer().unwrap();
        assert!(offer.len() <= MAX_OFFER);
        // Only prefixes, since other damage could turn the offer's address into that of an unrelated process.
        for len in [0, 1, offer.len() / 2].into_iter().filter(|&len| len < offer.len()) {
            let mut end = End::new(&*transport, side);
            end.link.offer().unwrap();
            let sockets = transport.needs_socket().then(|| rig.sockets());
            let (socket, _other_end) = sockets.unzip();
            let connected = end.link.connect(&offer[..len], socket).and_then(|()| end.link.is_connected());
            assert_ne!(connected, Ok(true), "{len} of {} bytes of an offer were enough", offer.len());
        }
    }
}

pub fn an_unconnected_link_closes(rig: &Rig) {
    let transport = rig.open();
    for side in [Side::Dialer, Side::Listener] {
        End::new(&*transport, side).close();
        let mut offered = End::new(&*transport, side);
        offered.link.offer().unwrap();
        offered.close();
    }
}

pub fn a_closed_link_leaves_memory_alone(rig: &Rig) {
    let (mut sender, mut receiver) = rig.pair();
    let len = large(rig, &sender);
    let targets = [Memory::zeroed(len), Memory::zeroed(len)];
    for target in &targets {
        sender.send(&[&Memory::new(pattern(1, len))]);
        receiver.recv(&[target]);
    }
    for _ in 0..3 {
        sender.turn(Duration::ZERO).unwrap();
        receiver.turn(Duration::ZERO).unwrap();
    }
    thread::scope(|scope| {
        scope.spawn(|| {
            let until = Instant::now() + Duration::from_millis(300);
            while Instant::now() < until && sender.idle() {}
            sender.close();
        });
        receiver.close();
        let when_quiet = targets.each_ref().map(Memory::bytes);
        thread::sleep(Duration::from_millis(300));
        targets.iter().zip(when_quiet).for_each(|(target, before)| assert_same(&target.bytes(), &before));
    });
}

/// A task may exit once its last tensor has left, while the peer is still busy and still asking.
pub fn completed_sends_outlive_their_link(rig: &Rig) {
    for dialer_leaves in [false, true] {
        let (dialer, listener) = rig.pair();
        let (mut leaving, mut staying) = if dialer_leaves { (dialer, listener) } else { (listener, dialer) };
        for seed in 0..4 {
            leaving.send(&[&Memory::new(pattern(seed, 100))]);
        }
        // A transport whose sends wait for the receive completes none.
        let until = Instant::now() + Duration::from_millis(200);
        while Instant::now() < until && leaving.completion_order().len() < 4 {
            assert!(leaving.idle() && staying.idle());
        }
        let completed = leaving.completion_order().len() as u64;
        drop(leaving);
        for seed in 0..completed {
            thread::sleep(Duration::from_millis(20));
            staying.send(&[&Memory::zeroed(8)]);
            assert_same(&staying.recv_now(100), &pattern(seed, 100));
        }
    }
}

pub fn closed_links_leak_nothing(rig: &Rig) {
    let cycle = || rig.run(|end| end.send_now(b"hello"), |end| assert_eq!(end.recv_now(5), b"hello"));
    let held = || {
        let shared = fs::read_to_string("/proc/self/maps").unwrap().matches(" rw-s ").count();
        [fs::read_dir("/proc/self/fd").unwrap().count(), shared]
    };
    alone(rig, || {
        // A library may set up state for the whole process on first use.
        (0..2).for_each(|_| cycle());
        let before = held();
        (0..10).for_each(|_| cycle());
        let deadline = Instant::now() + Duration::from_secs(10);
        while held().into_iter().zip(before).any(|(now, before)| now > before) {
            assert!(Instant::now() < deadline, "descriptors and mappings: {before:?}, then {:?}", held());
            thread::sleep(Duration::from_millis(10));
        }
    });
}

pub fn another_process_is_reached(rig: &Rig) {
    across(
        rig,
        |rig, end| {
            let message = end.recv_now(large(rig, end));
            end.send_now(&message);
            if rig.reads {
                expose_until_done(end, &Memory::new(message), Access::Read);
            }
        },
        |end, _kill| {
            let message = pattern(1, large(rig, end));
            end.send_now(&message);
            assert_same(&end.recv_now(message.len()), &message);
            if rig.reads {
                let (key, target) = (end.recv_now(MAX_KEY), Memory::zeroed(message.len()));
                let id = end.read(&target, &key, 0);
                assert_eq!(end.wait(id), Ok(message.len()));
                assert_same(&target.bytes(), &message);
                end.send_now(b"done");
            }
        },
    );
}

pub fn a_killed_peer_leaves_no_partial_message(rig: &Rig) {
    const COUNT: u64 = 4;
    across(
        rig,
        |rig, end| {
            for seed in 0..COUNT {
                end.send(&[&Memory::new(pattern(seed, large(rig, end)))]);
            }
        },
        |end, kill| {
            let len = large(rig, end);
            assert_same(&end.recv_now(len), &pattern(0, len));
            kill();
            // The rest may arrive whole, break the link, or never come.
            for seed in 1..COUNT {
                let target = Memory::zeroed(len);
                let id = end.recv(&[&target]);
                let Some(Ok(received)) = end.wait_until(id, Instant::now() + Duration::from_secs(1)) else {
                    break;
                };
                assert_same(&target.bytes()[..received], &pattern(seed, len));
            }
            end.close();
        },
    );
}
