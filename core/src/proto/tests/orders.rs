//! Everything that can happen to a connection, in random orders.

use std::collections::HashMap;

use tfwire_api::MemoryKind;

use super::*;
use crate::proto::simulation::on_device;

/// The tensor that a key names: its seed and length are in the key.
fn tensor_of(key: &[u8]) -> Vec<u8> {
    let number = u64::from_le_bytes(key.try_into().unwrap());
    pattern(number >> 32, number as u32 as usize)
}

/// Orders fetches, answers, placements, cancels, deliveries, reads, copies and failures at random.
fn explore(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut asked = HashMap::new();
    let checksum = [("TFWIRE_CHECKSUM", ["0", "1"][random.usize(..2)])];
    let mut simulation = Simulation::new(random.bool(), &[SMALL_CHUNKS, &checksum].concat());
    let (may_break, mut cancelled) = (random.bool(), Vec::new());
    let kinds = [MemoryKind::Host, [MemoryKind::Host, MemoryKind::Cuda][random.usize(..2)]];
    let lend = |memory: &Memory, kind| {
        if kind == MemoryKind::Host { memory.segment() } else { on_device(memory.segment()) }
    };
    simulation.sides.iter().for_each(|side| side.port.lock().is_direct = random.bool());
    for id in 0..600 {
        let kind = kinds[random.usize(..2)];
        let (side, now) = (random.usize(..2), simulation.now);
        let this = &mut simulation.sides[side];
        match random.u32(..230) {
            0..10 => {
                let len = [0, 1, 1000, 1001, 4096, 4097, random.u64(..30_000)][random.usize(..7)];
                let key = Bytes::copy_from_slice(&(id << 32 | len).to_le_bytes());
                let memory = random.bool().then(|| Memory::zeroed(len as usize));
                let fetch = match &memory {
                    // SAFETY: `asked` keeps the memory for longer than the simulation runs.
                    Some(memory) => unsafe { Fetch::new(key.clone()).into_memory(lend(memory, kind)) },
                    None if random.bool() => Fetch::new(key.clone()).placed_by(drop),
                    None => Fetch::new(key.clone()),
                };
                this.fetch(id, fetch);
                asked.insert(id, (side, key, memory, None));
            }
            10..25 if !this.parked.is_empty() => {
                let (id, key) = this.parked.swap_remove(random.usize(..this.parked.len()));
                this.answer_from(kind, id, tensor_of(&key));
            }
            200..210 if !this.unplaced.is_empty() => {
                let (id, len) = this.unplaced.swap_remove(random.usize(..this.unplaced.len()));
                let memory = Memory::zeroed(len);
                this.connection.place(id, Some(lend(&memory, kind))).unwrap();
                asked.get_mut(&id).unwrap().2 = Some(memory);
            }
            210..230 => _ = this.copy(random.usize(..), false),
            25..60 => {
                cancelled.push(id.saturating_sub(random.u64(..150)));
                cancel(&mut simulation, side, cancelled[cancelled.len() - 1]);
            }
            60..105 => _ = simulation.deliver(side),
            105..125 => _ = simulation.read(side, random.usize(..), random.u32(..8) == 0),
            125 if may_break && random.bool() => this.connection.fail(Code::Unavailable.because("lost")),
            126..130 => this.port.lock().may_become_quiet = true,
            _ => {
                this.poll(now);
                // What borrowed memory holds when it is handed back, it must hold for good.
                for (id, (_, _, memory, when_done)) in asked.iter_mut().filter(|(_, entry)| entry.3.is_none())
                {
                    *when_done =
                        memory.as_ref().filter(|_| this.results.lock().contains_key(id)).map(Memory::bytes);
                }
            }
        }
    }

    let is_broken = simulation.sides.iter().any(|side| side.connection.has_failed());
    for side in 0..2 {
        simulation.settle();
        let this = &mut simulation.sides[side];
        std::mem::take(&mut this.parked).into_iter().for_each(|(id, key)| this.answer(id, tensor_of(&key)));
        this.port.lock().may_become_quiet = true;
        if is_broken {
            this.connection.fail(Code::Unavailable.because("lost"));
        }
    }
    simulation.settle();
    for side in &mut simulation.sides {
        std::mem::take(&mut side.unplaced)
            .into_iter()
            .for_each(|(id, _)| side.connection.place(id, None).unwrap());
    }
    simulation.settle();

    for (id, (side, key, memory, when_done)) in asked {
        match simulation.sides[side].results.lock().remove(&id).expect("a fetch never completed") {
            Ok(fetched) => {
                assert!(memory.as_ref().map_or(fetched.data.to_vec(), Memory::bytes) == tensor_of(&key))
            }
            Err(error) if error.code == Code::Cancelled => assert!(cancelled.contains(&id)),
            Err(error) => assert!(is_broken, "{error}"),
        }
        assert!(
            when_done.is_none() || when_done == memory.map(|it| it.bytes()),
            "memory changed after its fetch"
        );
    }
    for side in &simulation.sides {
        assert_eq!((side.held.load(Ordering::Relaxed), side.pool.stats().tensors), (0, 0));
        assert!(side.port.lock().exposed.is_empty());
    }
}

#[test]
fn in_any_order_each_fetch_completes_once_and_never_wrongly() {
    for seed in 0..3000 {
        assert!(std::panic::catch_unwind(|| explore(seed)).is_ok(), "seed {seed}");
    }
}
