//! Chunks on several streams, which are slow, stall and break.

use std::collections::HashMap;
use std::sync::Arc;

use tfwire_api::Side as Role;
use tfwire_api::sync::Mutex;

use super::*;
use crate::Settings;
use crate::proto::simulation::{Port, deliver, stream_link};

const MS: Duration = Duration::from_millis(1);
/// Enough to count as bulk data.
const BULK: usize = 4 << 20;

/// Side 0 has dialed.
struct Striped {
    simulation: Simulation,
    /// Both ends of each stream that has been opened.
    wires: Vec<[Arc<Mutex<Port>>; 2]>,
}

impl Striped {
    /// Side 1 sends on `count` streams.
    fn new(count: usize) -> Self {
        Self::among(&Senders::default(), count)
    }

    fn among(senders: &Senders, count: usize) -> Self {
        let variables = [("TFWIRE_TCP_STREAMS", &*count.to_string()), ("TFWIRE_CHUNK", "32KiB")];
        let mut this = Self { simulation: Simulation::new(false, &variables), wires: Vec::new() };
        for (side, role) in this.simulation.sides.iter_mut().zip([Role::Dialer, Role::Listener]) {
            side.connection.allow_streams(
                role,
                &Settings::from_variables(variables).unwrap(),
                senders.clone(),
            );
        }
        this.start(0, BULK);
        this.run(|_| true);
        this.simulation.sides[1].parked.clear();
        assert_eq!(this.simulation.sides[1].connection.stream_capacity().unwrap().0, count);
        this
    }

    fn start(&mut self, id: RequestId, len: usize) {
        self.simulation.sides[0].fetch(id, Fetch::new("w"));
        self.simulation.exchange();
        self.simulation.sides[1].answer(id, pattern(id, len));
    }

    fn open_streams(&mut self) {
        let Simulation { sides, now } = &mut self.simulation;
        for id in std::mem::take(&mut sides[0].wanted_streams) {
            let ports = [(); 2].map(|()| Arc::<Mutex<Port>>::default());
            for (side, port) in sides.iter_mut().zip(&ports) {
                port.lock().may_become_quiet = true;
                side.connection.add_stream(id, Some(stream_link(port)), *now);
            }
            self.wires.push(ports);
        }
    }

    /// Lets a millisecond pass, in which the streams that `moves` picks carry a message each way.
    /// Returns those that carried one from side 1.
    fn step(&mut self, moves: impl Fn(usize) -> bool) -> Vec<usize> {
        self.simulation.now += MS;
        self.simulation.exchange();
        self.open_streams();
        let carries = |&index: &usize| {
            let [near, far] = &self.wires[index];
            deliver(near, far);
            deliver(far, near)
        };
        (0..self.wires.len()).filter(|&index| moves(index)).filter(carries).collect()
    }

    /// Goes on until both sides have let go of all that they sent.
    fn run(&mut self, moves: impl Fn(usize) -> bool) {
        for _ in 0..100_000 {
            self.step(&moves);
            if self.simulation.sides.iter().all(|side| side.held.load(Ordering::Relaxed) == 0) {
                return self.simulation.exchange();
            }
        }
        panic!("a transfer never ends");
    }
}

#[test]
fn a_slow_stream_takes_less_and_holds_up_no_other() {
    let mut striped = Striped::new(4);
    striped.start(1, 32 << 20);
    let (mut messages, mut steps) = ([0; 4], 0);
    while !striped.simulation.sides[0].results.lock().contains_key(&1) {
        steps += 1;
        striped.step(|index| index > 0 || steps % 10 == 0).into_iter().for_each(|index| messages[index] += 1);
    }
    assert_arrived(&striped.simulation, 1, &pattern(1, 32 << 20));
    let best = messages.iter().sum::<usize>() as f64 / 3.1;
    assert!(5 * messages[0] < messages[1] && (steps as f64) < 1.1 * best, "{messages:?} in {steps} steps");
}

#[test]
fn a_small_tensor_passes_while_every_stream_stands_still() {
    let mut striped = Striped::new(2);
    striped.start(1, BULK);
    striped.step(|_| false);
    striped.start(2, 100);
    striped.simulation.exchange();
    assert_arrived(&striped.simulation, 2, &pattern(2, 100));
    assert!(!striped.simulation.sides[0].results.lock().contains_key(&1));
}

#[test]
fn the_chunks_of_a_stalled_stream_are_sent_again() {
    for count in [1, 3] {
        let mut striped = Striped::new(count);
        striped.start(1, BULK);
        striped.run(|index| index > 0);
        assert_arrived(&striped.simulation, 1, &pattern(1, BULK));
        striped.simulation.now += 1000 * MS;
        striped.start(2, BULK);
        striped.run(|index| index > 0);
        assert_eq!(striped.wires.len(), count + 1, "it is replaced");
    }
}

#[test]
fn a_connection_counts_as_a_sender_only_while_it_has_chunks_in_flight() {
    let senders = Senders::default();
    let mut connections = [(); 3].map(|()| Striped::among(&senders, 2));
    assert_eq!(senders.count(), 0);
    for striped in &mut connections {
        striped.start(1, BULK);
        striped.step(|_| false);
    }
    assert_eq!(senders.count(), 3);

    let [mut finishing, mut failing, dropped] = connections;
    finishing.run(|_| true);
    assert_eq!(senders.count(), 2);
    failing.simulation.sides[1].port.lock().is_broken = true;
    failing.step(|_| false);
    assert_eq!(senders.count(), 1);
    drop(dropped);
    assert_eq!(senders.count(), 0);
}

/// Orders tensors, messages, cancels, deliveries, pauses and cuts at random.
fn explore(seed: u64) {
    let (mut random, mut striped) = (fastrand::Rng::with_seed(seed), Striped::new(3));
    let (mut fetched, mut sent, mut cancelled) = (HashMap::new(), [Vec::new(), Vec::new()], Vec::new());
    for id in 1..1500 {
        let (side, len) = (random.usize(..2), random.usize(..200_000));
        let wire = striped.wires[striped.wires.len() - random.usize(1..=3)].clone();
        let simulation = &mut striped.simulation;
        match random.u32(..200) {
            0..3 => {
                simulation.sides[side].fetch(id, Fetch::new("w"));
                fetched.insert(id, (side, len));
            }
            3..6 => {
                simulation.sides[side].send([id; 5], pattern(id, len));
                sent[side].push((id, len));
            }
            6..16 => {
                for (id, _) in std::mem::take(&mut simulation.sides[side].parked) {
                    simulation.sides[side].answer(id, pattern(id, fetched[&id].1));
                }
            }
            16..30 => {
                cancelled.push(id.saturating_sub(random.u64(..200)));
                cancel(simulation, side, cancelled[cancelled.len() - 1]);
            }
            30 => wire[side].lock().is_broken = true,
            31 => simulation.now += random.u32(..2000) * MS,
            32..40 => striped.open_streams(),
            40..80 => _ = simulation.deliver(side),
            80..130 => _ = deliver(&wire[side], &wire[1 - side]),
            _ => _ = simulation.sides[side].poll(simulation.now),
        }
    }
    striped.simulation.exchange();
    for side in &mut striped.simulation.sides {
        for (id, _) in std::mem::take(&mut side.parked) {
            side.answer(id, pattern(id, fetched[&id].1));
        }
    }
    striped.run(|_| true);

    let sides = &striped.simulation.sides;
    for (id, (side, len)) in fetched {
        match &sides[side].results.lock()[&id] {
            Ok(tensor) => assert!(*tensor.data == pattern(id, len), "tensor {id} differs"),
            Err(error) => assert!(error.code == Code::Cancelled && cancelled.contains(&id), "{error}"),
        }
    }
    for (side, sent) in sent.iter().enumerate() {
        let mut arrived: Vec<_> = sides[1 - side].messages.iter().collect();
        arrived.sort_by_key(|(tag, _)| *tag);
        assert_eq!(arrived.len(), sent.len());
        for ((tag, data), &(id, len)) in arrived.into_iter().zip(sent) {
            assert!(tag[0] == id && **data == pattern(id, len), "message {id} differs");
        }
    }
}

#[test]
fn in_any_order_and_with_any_cuts_everything_arrives_once() {
    for seed in 0..150 {
        assert!(std::panic::catch_unwind(|| explore(seed)).is_ok(), "seed {seed}");
    }
}
