use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::{Capabilities, MAX_SEGMENTS, MemoryKind};

use super::{assert_same, large};
use crate::{End, Memory, Rig, pattern};

pub fn capabilities_are_as_expected(rig: &Rig) {
    let (dialer, listener) = rig.pair();
    for capabilities in [dialer.link.capabilities(), listener.link.capabilities()] {
        assert!(capabilities.max_len >= Capabilities::MIN_LEN);
        assert!(capabilities.messages.contains(MemoryKind::Host));
        assert_eq!(capabilities.read.contains(MemoryKind::Host), rig.reads, "one-sided reads");
        assert_eq!(capabilities.write.contains(MemoryKind::Host), rig.writes, "one-sided writes");
    }
}

pub fn messages_of_every_size_arrive_whole(rig: &Rig) {
    let sizes = |end: &End| {
        let most = large(rig, end);
        let around_powers = (0..21).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        around_powers.filter(move |&len| len < most).chain([most])
    };
    rig.run(
        |end| sizes(end).for_each(|len| end.send_now(&pattern(len as u64, len))),
        |end| sizes(end).for_each(|len| assert_same(&end.recv_now(len), &pattern(len as u64, len))),
    );
}

pub fn messages_arrive_in_order(rig: &Rig) {
    // Now and then a long one, which a library may send by another protocol than the short ones.
    let message = |index: usize| pattern(index as u64, if index % 250 == 7 { 100_000 } else { index % 300 });
    rig.run(
        |end| {
            let ids: Vec<_> = (0..2000).map(|index| end.send(&[&Memory::new(message(index))])).collect();
            ids.iter().for_each(|&id| assert!(end.wait(id).is_ok()));
            assert_eq!(end.completion_order(), ids);
        },
        |end| {
            let targets: Vec<_> = (0..2000).map(|index| Memory::zeroed(message(index).len())).collect();
            let ids: Vec<_> = targets.iter().map(|target| end.recv(&[target])).collect();
            for (index, (&id, target)) in ids.iter().zip(&targets).enumerate() {
                assert_eq!(end.wait(id), Ok(target.segment().len));
                assert_same(&target.bytes(), &message(index));
            }
            assert_eq!(end.completion_order(), ids);
        },
    );
}

pub fn a_short_message_reports_its_length(rig: &Rig) {
    rig.run(
        |end| [&b"short"[..], b"next"].into_iter().for_each(|message| end.send_now(message)),
        |end| {
            let target = Memory::new(vec![b'.'; 8]);
            let id = end.recv(&[&target]);
            assert_eq!(end.wait(id), Ok(5));
            assert_eq!(target.bytes(), b"short...");
            assert_eq!(end.recv_now(Capabilities::MIN_LEN), b"next");
        },
    );
}

pub fn segments_are_gathered_and_scattered(rig: &Rig) {
    const SENT: [usize; MAX_SEGMENTS] = [1, 0, 70_000, 3, 4096, 0, 50_001, 9];
    let whole = pattern(1, SENT.iter().sum());
    rig.run(
        |end| {
            let mut rest = whole.clone();
            let parts = SENT.map(|len| Memory::new(rest.drain(..len).collect()));
            for id in [end.send(&parts.each_ref()), end.send(&[])] {
                end.wait(id).unwrap();
            }
        },
        |end| {
            let parts = [5, 0, 100_000, 17, 30_000].map(Memory::zeroed);
            let (scattered, empty) = (end.recv(&parts.each_ref()), end.recv(&[]));
            assert_eq!((end.wait(scattered), end.wait(empty)), (Ok(whole.len()), Ok(0)));
            assert_same(&parts.map(|part| part.bytes()).concat()[..whole.len()], &whole);
        },
    );
}

pub fn both_directions_flow_at_once(rig: &Rig) {
    let exchange = |mine: u64, theirs: u64| {
        move |end: &mut End| {
            let len = large(rig, end);
            let target = Memory::zeroed(len);
            let (sent, received) = (end.send(&[&Memory::new(pattern(mine, len))]), end.recv(&[&target]));
            assert_eq!((end.wait(sent), end.wait(received)), (Ok(len), Ok(len)));
            assert_same(&target.bytes(), &pattern(theirs, len));
        }
    };
    rig.run(exchange(1, 2), exchange(2, 1));
}

pub fn sends_wait_for_a_late_receiver(rig: &Rig) {
    let (len, count) = (Capabilities::MIN_LEN, (rig.large / Capabilities::MIN_LEN) as u64);
    rig.run(
        |end| {
            let ids: Vec<_> = (0..count).map(|seed| end.send(&[&Memory::new(pattern(seed, len))])).collect();
            ids.into_iter().for_each(|id| assert_eq!(end.wait(id), Ok(len)));
        },
        |end| {
            let late = Instant::now() + Duration::from_millis(200);
            while Instant::now() < late {
                end.turn(Duration::from_millis(10)).unwrap();
            }
            (0..count).for_each(|seed| assert_same(&end.recv_now(len), &pattern(seed, len)));
        },
    );
}

pub fn a_completed_send_needs_no_more_progress(rig: &Rig) {
    for len in [10, Capabilities::MIN_LEN] {
        let (mut sender, mut receiver) = rig.pair();
        thread::scope(|scope| {
            scope.spawn(|| sender.send_now(&pattern(1, len)));
            assert_same(&receiver.recv_now(len), &pattern(1, len));
            // The sender's completion may still need an answer from this side.
            let until = Instant::now() + Duration::from_millis(100);
            while Instant::now() < until && receiver.idle() {}
        });
    }
}

pub fn a_sleeping_link_is_woken(rig: &Rig) {
    // The pauses vary, so that a message arrives before, during and after `arm`.
    rig.run(
        |end| {
            for round in 0..500u64 {
                thread::sleep(Duration::from_micros(round % 7 * 20));
                end.send_now(&round.to_le_bytes());
                assert_eq!(end.recv_now(8), round.to_le_bytes());
            }
        },
        |end| {
            for _ in 0..500 {
                let message = end.recv_now(8);
                end.send_now(&message);
            }
        },
    );
}

pub fn an_idle_link_sleeps(rig: &Rig) {
    let idle = |end: &mut End| {
        end.recv(&[&Memory::zeroed(8)]);
        end.recv(&[&Memory::zeroed(8)]);
        end.send_now(b"hello");
        let (until, mut turns) = (Instant::now() + Duration::from_millis(300), 0);
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            end.turn(left).unwrap();
            turns += 1;
        }
        assert!(turns < 1000, "the link spun {turns} times with nothing to do");
    };
    rig.run(idle, idle);
}

pub fn an_oversized_message_breaks_the_link(rig: &Rig) {
    rig.run(
        |end| {
            end.send(&[&Memory::new(pattern(1, 1000))]);
        },
        |end| {
            let id = end.recv(&[&Memory::zeroed(999)]);
            assert!(end.wait(id).is_err(), "a message was cut short");
        },
    );
}

pub fn links_of_one_transport_do_not_mix(rig: &Rig) {
    let (dialing, listening) = (rig.open(), rig.open());
    let pairs: Vec<_> = (0..6).map(|_| rig.join(&*dialing, &*listening)).collect();
    drop((dialing, listening));
    thread::scope(|scope| {
        for (seed, (mut dialer, mut listener)) in (0..).zip(pairs) {
            scope.spawn(move || {
                let target = Memory::zeroed(5000);
                let ids = [dialer.send(&[&Memory::new(pattern(seed, 5000))]), listener.recv(&[&target])];
                let mut results = [None, None];
                let deadline = Instant::now() + crate::end::TIMEOUT;
                while results.contains(&None) && Instant::now() < deadline {
                    for ((end, id), result) in
                        [&mut dialer, &mut listener].into_iter().zip(ids).zip(&mut results)
                    {
                        let found = end.wait_until(id, Instant::now() + Duration::from_millis(1));
                        *result = result.take().or(found);
                    }
                }
                assert_eq!(results, [Some(Ok(5000)), Some(Ok(5000))]);
                assert_same(&target.bytes(), &pattern(seed, 5000));
            });
        }
    });
}
