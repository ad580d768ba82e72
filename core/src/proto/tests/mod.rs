mod devices;
mod messages;
mod orders;
mod streams;

use std::sync::atomic::Ordering;
use std::time::Duration;

use proptest::prelude::*;
use tfwire_conformance::{Memory, pattern};

use super::frame::Frame;
use super::simulation::Simulation;
use super::*;
use crate::{Code, MAX_KEY};

const SMALL_CHUNKS: &[(&str, &str)] =
    &[("TFWIRE_INLINE", "1000"), ("TFWIRE_CHUNK", "4096"), ("TFWIRE_WINDOW", "12288")];
const LARGE: usize = 50_000;

/// Side 0 has asked for a large tensor as fetch 0, and side 1 has answered. Nothing of it has moved.
fn answered(reads: bool, fetch: Fetch) -> Simulation {
    let mut simulation = Simulation::new(reads, SMALL_CHUNKS);
    simulation.sides[0].fetch(0, fetch);
    simulation.exchange();
    simulation.sides[1].answer(0, pattern(1, LARGE));
    simulation
}

fn into(memory: &Memory, key: impl Into<Bytes>) -> Fetch {
    // SAFETY: each test keeps the memory for longer than its simulation runs.
    unsafe { Fetch::new(key).into_memory(memory.segment()) }
}

fn cancel(simulation: &mut Simulation, side: usize, id: RequestId) {
    simulation.sides[side].connection.cancel(id, Code::Cancelled.because("cancelled"));
}

fn assert_arrived(simulation: &Simulation, id: RequestId, expected: &[u8]) {
    assert!(*simulation.sides[0].results.lock()[&id].as_ref().unwrap().data == *expected, "the bytes differ");
}

#[test]
fn the_window_bounds_what_is_in_flight() {
    let mut simulation = answered(true, Fetch::new("w"));
    simulation.exchange();
    assert_eq!(simulation.sides[0].port.lock().reads.len(), 3);
    simulation.settle();
    assert_arrived(&simulation, 0, &pattern(1, LARGE));
    assert_eq!(simulation.sides[0].counters.snapshot().bytes_read, LARGE as u64);
}

#[test]
fn a_tensor_that_needs_no_placing_follows_its_description_unasked() {
    let mut simulation = answered(false, Fetch::new("w"));
    let now = simulation.now;
    while simulation.sides[1].poll(now) | simulation.deliver(1) | simulation.sides[0].poll(now) {}
    assert_arrived(&simulation, 0, &pattern(1, LARGE));
}

#[test]
fn a_cancel_stops_a_tensor_that_is_being_pushed() {
    let mut simulation = answered(false, Fetch::new("w"));
    let now = simulation.now;
    simulation.sides[1].poll(now);
    cancel(&mut simulation, 0, 0);
    while simulation.sides[0].poll(now) | simulation.deliver(0) | simulation.sides[1].poll(now) {}
    let mut messages = 0;
    while simulation.deliver(1) {
        messages += 1;
        simulation.sides.iter_mut().for_each(|side| while side.poll(now) {});
    }
    assert_eq!(
        (messages, simulation.sides[1].held.load(Ordering::Relaxed)),
        (4, 0),
        "two chunks were posted"
    );
}

#[test]
fn smaller_tensors_overtake_a_large_one() {
    let mut simulation = answered(true, Fetch::new("w"));
    for (id, len) in [(1, 10), (2, 2000)] {
        simulation.sides[0].fetch(id, Fetch::new("small"));
        simulation.exchange();
        simulation.sides[1].answer(id, pattern(id, len));
    }
    simulation.exchange();
    assert_arrived(&simulation, 1, &pattern(1, 10));
    for _ in 0..5 {
        simulation.read(0, 0, false);
        simulation.exchange();
    }
    assert_arrived(&simulation, 2, &pattern(2, 2000));
    assert!(!simulation.sides[0].results.lock().contains_key(&0));
}

#[test]
fn a_refused_read_is_pulled_instead() {
    let mut simulation = answered(true, Fetch::new("w"));
    simulation.exchange();
    simulation.read(0, 1, true);
    simulation.settle();
    assert_arrived(&simulation, 0, &pattern(1, LARGE));
    assert_eq!(simulation.sides[0].counters.snapshot().bytes_read, 2 * 4096);
    assert_eq!(simulation.sides[1].held.load(Ordering::Relaxed), 0);
}

#[test]
fn a_read_does_not_count_if_the_sender_let_go() {
    let mut simulation = answered(true, Fetch::new("w"));
    simulation.exchange();
    simulation.sides[1].port.lock().may_become_quiet = true;
    simulation.sides[1].connection.fail(Code::Aborted.because("closed"));
    simulation.settle();
    assert!(simulation.sides[0].results.lock().is_empty(), "every read succeeded, but saw garbage");
}

#[test]
fn a_cancelled_buffer_stays_in_quarantine_while_a_read_is_under_way() {
    let mut simulation = answered(true, Fetch::new("w"));
    simulation.exchange();
    cancel(&mut simulation, 0, 0);
    simulation.exchange();
    assert_eq!(simulation.sides[0].error(0).unwrap().code, Code::Cancelled);
    assert!(simulation.sides[0].pool.stats().tensors >= LARGE);
    simulation.settle();
    assert_eq!(
        (simulation.sides[0].pool.stats().tensors, simulation.sides[1].held.load(Ordering::Relaxed)),
        (0, 0)
    );
}

#[test]
fn a_fetch_into_borrowed_memory_completes_only_when_the_link_is_quiet() {
    let memory = Memory::zeroed(LARGE);
    let mut simulation = answered(true, into(&memory, "w"));
    simulation.exchange();
    cancel(&mut simulation, 0, 0);
    simulation.sides[0].connection.fail(Code::Unavailable.because("lost"));
    simulation.exchange();
    assert_eq!(simulation.sides[0].error(0), None);
    simulation.sides[0].port.lock().may_become_quiet = true;
    simulation.exchange();
    let error = simulation.sides[0].error(0).unwrap();
    assert_eq!(error.message, r#"cannot fetch "w" from the peer over simulation: cancelled"#);
}

#[test]
fn a_tensor_of_another_size_is_kept_out_of_borrowed_memory() {
    let memory = Memory::zeroed(LARGE - 1);
    let mut simulation = answered(false, into(&memory, "w"));
    simulation.settle();
    assert!(simulation.sides[0].error(0).unwrap().message.ends_with("it has 50000 bytes, not 49999"));
    assert_eq!((memory.bytes(), simulation.sides[1].held.load(Ordering::Relaxed)), (vec![0; LARGE - 1], 0));
}

#[test]
fn a_timeout_fires_on_the_given_clock() {
    let mut simulation = Simulation::new(false, &[]);
    simulation.sides[0].fetch(0, Fetch::new("w").timeout(Duration::from_secs(3600)));
    simulation.settle();
    assert_eq!(simulation.sides[0].error(0), None);
    simulation.now += Duration::from_secs(7200);
    simulation.settle();
    assert_eq!(simulation.sides[0].error(0).unwrap().code, Code::DeadlineExceeded);
}

#[test]
fn too_many_requests_is_an_error_until_one_ends() {
    let mut simulation = Simulation::new(false, &[("TFWIRE_MAX_PENDING", "2")]);
    (0..3).for_each(|id| simulation.sides[0].fetch(id, Fetch::new("w")));
    cancel(&mut simulation, 0, 0);
    simulation.sides[0].fetch(3, Fetch::new("w"));
    simulation.settle();
    assert_eq!(simulation.sides[0].error(2).unwrap().code, Code::ResourceExhausted);
    assert_eq!(simulation.sides[1].parked.iter().map(|&(id, _)| id).collect::<Vec<_>>(), [0, 1, 3]);
}

#[test]
fn long_keys_are_refused_before_they_fill_the_memory() {
    let (mut simulation, key) = (Simulation::new(false, &[]), Bytes::from(vec![0; MAX_KEY]));
    let fitting = (MAX_PENDING_KEYS / MAX_KEY) as u64;
    (0..=fitting).for_each(|id| simulation.sides[0].fetch(id, Fetch::new(key.clone())));
    simulation.settle();
    assert!(
        simulation.sides[0].error(fitting).unwrap().message.ends_with("256 MiB of keys are waiting already")
    );
    simulation.sides[1].answer(0, Vec::new());
    simulation.sides[0].fetch(fitting + 1, Fetch::new(key));
    simulation.settle();
    assert_eq!(simulation.sides[1].parked.len() as u64, fitting + 1);
}

#[test]
fn a_peer_that_asks_and_never_reads_is_dropped() {
    let mut simulation = Simulation::new(false, &[("TFWIRE_MAX_PENDING", "1")]);
    let (server, mut batch) = (&mut simulation.sides[1], Vec::new());
    (0..5000).for_each(|id| Frame::<&[u8]>::Request { key: b"", may_push: false }.encode(id, &mut batch));
    let error = (0..20).find_map(|_| {
        server.poll(simulation.now);
        server.inject(&batch);
        server.connection.poll(simulation.now).err()
    });
    assert!(error.unwrap().message.contains("answers are unread"));
}

#[test]
fn a_checksum_finds_damage_anywhere_and_fails_only_that_fetch() {
    for (reads, len) in [(false, 100), (false, LARGE), (true, LARGE)] {
        let mut simulation = Simulation::new(reads, &[SMALL_CHUNKS, &[("TFWIRE_CHECKSUM", "1")]].concat());
        (0..2).for_each(|id| simulation.sides[0].fetch(id, Fetch::new("w")));
        simulation.exchange();
        // As a variable's memory, which a step updates while it is being sent.
        let memory = Memory::new(pattern(1, len));
        // SAFETY: the memory outlives the simulation's use of it, and nothing reads it during the write.
        unsafe {
            let data = Payload::Host(Bytes::from_owner(Lent(memory.segment())));
            simulation.sides[1]
                .connection
                .reply(1, Ok(Reply { meta: Bytes::new(), data, is_tensor: true }))
                .unwrap();
            *memory.segment().data.add(len - 1) ^= 1;
        }
        simulation.sides[1].answer(0, pattern(1, len));
        simulation.settle();
        assert_eq!(simulation.sides[0].error(1).unwrap().code, Code::DataLoss);
        assert_arrived(&simulation, 0, &pattern(1, len));
    }
}

struct Lent(tfwire_api::Segment);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the test keeps the memory.
        unsafe { std::slice::from_raw_parts(self.0.data, self.0.len) }
    }
}

#[test]
fn a_peer_that_breaks_the_protocol_is_dropped() {
    let frames: [(usize, Frame<&[u8]>); 9] = [
        (1, Frame::Request { key: &[0; MAX_KEY + 1], may_push: false }),
        (0, Frame::Checksum { sum: 0 }),
        (1, Frame::Pull { offset: u64::MAX, len: 2 }),
        (1, Frame::Pull { offset: 0, len: LARGE as u64 + 1 }),
        (1, Frame::Request { key: b"again", may_push: false }),
        (0, Frame::Chunk { offset: 0, len: 1 }),
        (0, Frame::Ack { chunks: 0 }),
        (0, Frame::Confirmed),
        (0, Frame::Inline { meta: b"", data: b"again" }),
    ];
    for (side, frame) in frames {
        let (mut simulation, mut batch) = (answered(true, Fetch::new("w")), Vec::new());
        simulation.exchange();
        frame.encode(0, &mut batch);
        simulation.sides[side].inject(&batch);
        let error = simulation.sides[side].connection.poll(simulation.now).unwrap_err();
        assert!(error.message.starts_with("the peer broke the protocol"), "{frame:?}: {error}");
    }
}

#[test]
fn an_impossible_length_fails_only_its_fetch() {
    let (mut simulation, mut batch) = (Simulation::new(false, &[]), Vec::new());
    simulation.sides[0].fetch(0, Fetch::new("w"));
    simulation.exchange();
    Frame::<&[u8]>::Describe { meta: b"", len: u64::MAX, is_pushed: true, remote_key: b"" }
        .encode(0, &mut batch);
    simulation.sides[0].inject(&batch);
    simulation.settle();
    assert_eq!(simulation.sides[0].error(0).unwrap().code, Code::ResourceExhausted);
    assert!(simulation.sides[0].error(0).unwrap().message.contains("TFWIRE_MAX_TENSOR"));
    assert!(!simulation.sides[0].connection.has_failed());
}

proptest! {
    #[test]
    fn garbage_does_not_panic(side in 0..2usize, kind in 0..20u8, rest: Vec<u8>) {
        let mut simulation = answered(false, Fetch::new("w"));
        simulation.sides[1].poll(simulation.now);
        simulation.sides[side].inject(&[&[kind, 0, 0, 0, 0, 0, 0, 0, 0], &rest[..]].concat());
        simulation.settle();
        let results = simulation.sides[0].results.lock();
        prop_assert!(results.keys().all(|&id| id == 0));
    }

    #[test]
    fn any_frames_leave_nothing_pending_or_held(choices: u8, frames: Vec<(u8, u8, u16, u16)>) {
        let mut input = vec![choices];
        for (kind, id, first, second) in frames {
            let (bytes, len) = (&[1; 20][..usize::from(first % 20)], u64::from(second));
            let frames = [
                Frame::Request { key: bytes, may_push: second % 2 == 0 },
                Frame::Cancel,
                Frame::Pull { offset: (first % 20).into(), len: len % 100 },
                Frame::Inline { meta: bytes, data: bytes },
                Frame::Describe { meta: bytes, len, is_pushed: first % 2 == 0, remote_key: bytes },
                Frame::Chunk { offset: (first % 20).into(), len: len % 100 },
                Frame::Checksum { sum: len },
                Frame::Verify,
                Frame::Confirmed,
            ];
            frames[usize::from(kind) % frames.len()].encode((id % 4).into(), &mut input);
            input.push(0xfe);
        }
        fuzz::frames(&input);
    }
}
