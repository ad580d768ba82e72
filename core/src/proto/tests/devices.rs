//! Tensors on a device.

use tfwire_api::{MemoryKind, Segment};

use super::*;
use crate::proto::simulation::on_device;

fn onto(memory: Segment) -> Fetch {
    // SAFETY: each test keeps the memory for longer than its simulation runs.
    unsafe { Fetch::new("w").into_memory(memory) }
}

/// A tensor is to go from side 1's device to side 0's. Nothing of it has moved.
fn between_devices(reads: bool, is_direct: bool, len: usize) -> (Simulation, Memory) {
    let (mut simulation, target) = (Simulation::new(reads, SMALL_CHUNKS), Memory::zeroed(len));
    simulation.sides.iter().for_each(|side| side.port.lock().is_direct = is_direct);
    simulation.sides[0].fetch(0, onto(on_device(target.segment())));
    simulation.exchange();
    simulation.sides[1].answer_from(MemoryKind::Cuda, 0, pattern(1, len));
    (simulation, target)
}

/// Each side's direct and staged bytes, once the tensor has arrived.
fn ways(mut simulation: Simulation, target: &Memory) -> [(usize, usize); 2] {
    simulation.settle();
    assert!(simulation.sides[0].results.lock()[&0].is_ok());
    assert!(target.bytes() == pattern(1, target.segment().len));
    simulation
        .sides
        .map(|side| side.counters.snapshot())
        .map(|it| (it.device_bytes_direct as _, it.device_bytes_staged as _))
}

fn copies(simulation: &Simulation) -> [usize; 2] {
    simulation.sides.each_ref().map(|side| side.port.lock().copies.len())
}

#[test]
fn a_link_that_takes_the_kind_moves_it_and_any_other_has_it_staged() {
    for reads in [false, true] {
        for (is_direct, expected) in [(true, (LARGE, 0)), (false, (0, LARGE))] {
            let (simulation, target) = between_devices(reads, is_direct, LARGE);
            assert_eq!(ways(simulation, &target), [expected; 2]);
        }
        let (simulation, target) = between_devices(reads, true, 1000);
        assert_eq!(ways(simulation, &target), [(0, 1000); 2], "a batch is in host memory");
    }
}

#[test]
fn both_devices_copy_while_chunks_travel_and_the_window_bounds_the_buffers() {
    let (mut simulation, target) = between_devices(false, false, LARGE);
    simulation.exchange();
    assert_eq!(copies(&simulation), [0, 2]);
    simulation.sides[1].copy(0, false);
    simulation.exchange();
    assert_eq!(copies(&simulation), [1, 2]);
    while simulation.sides[1].copy(0, false) {
        simulation.exchange();
    }
    assert_eq!(copies(&simulation), [3, 0], "three chunks fill the window");
    ways(simulation, &target);
}

#[test]
fn a_read_that_the_device_refuses_goes_through_the_host_before_it_is_pulled() {
    let (mut simulation, target) = between_devices(true, true, LARGE);
    simulation.exchange();
    (0..3).for_each(|_| assert!(simulation.read(0, 0, true)));
    simulation.settle();
    let counts = simulation.sides[0].counters.snapshot();
    assert_eq!((counts.bytes_read, counts.fallbacks), (LARGE as u64, 0));
    assert_eq!(ways(simulation, &target), [(0, LARGE), (LARGE, 0)]);
}

#[test]
fn a_cancelled_or_lost_fetch_waits_for_its_copies() {
    for (len, is_lost) in [(1000, false), (LARGE, false), (LARGE, true)] {
        let (mut simulation, _target) = between_devices(false, false, len);
        simulation.exchange();
        simulation.sides[1].copy(0, false);
        simulation.exchange();
        simulation.sides[0].port.lock().may_become_quiet = true;
        match is_lost {
            true => simulation.sides[0].connection.fail(Code::Unavailable.because("lost")),
            false => cancel(&mut simulation, 0, 0),
        }
        simulation.exchange();
        assert_eq!(simulation.sides[0].error(0), None);
        simulation.sides[0].copy(0, false);
        simulation.exchange();
        let expected = if is_lost { Code::Unavailable } else { Code::Cancelled };
        assert_eq!(simulation.sides[0].error(0).unwrap().code, expected);
    }
}

#[test]
fn a_tensor_that_has_left_its_sender_whole_lands_without_it() {
    for (len, fails) in [(1000, false), (8192, false), (1000, true)] {
        let (mut simulation, target) = between_devices(false, false, len);
        simulation.exchange();
        while simulation.sides[1].copy(0, false) {
            simulation.exchange();
        }
        simulation.sides[0].port.lock().may_become_quiet = true;
        simulation.sides[0].connection.fail(Code::Unavailable.because("lost"));
        simulation.exchange();
        while simulation.sides[0].copy(0, fails) {
            simulation.exchange();
        }
        assert!(simulation.sides[0].is_closed);
        if fails {
            assert_eq!(simulation.sides[0].error(0).unwrap().code, Code::Internal);
        } else {
            assert_eq!(ways(simulation, &target), [(0, len); 2]);
        }
    }
}

#[test]
fn a_failed_copy_or_a_wrong_address_fails_its_tensor_alone() {
    for (len, failing) in [(1000, 0), (1000, 1), (LARGE, 0)] {
        let (mut simulation, target) = between_devices(false, false, len);
        for side in [1, 0] {
            simulation.exchange();
            simulation.sides[side].copy(0, side == failing);
        }
        simulation.sides[0].fetch(1, onto(Segment { kind: MemoryKind::Cuda, ..target.segment() }));
        simulation.settle();
        let [copy, address] = [0, 1].map(|id| simulation.sides[0].error(id).unwrap());
        assert_eq!((copy.code, address.code), (Code::Internal, Code::InvalidArgument));
        assert!(copy.message.ends_with("cannot copy CUDA memory: ECC error"), "{copy}");
        assert!(simulation.sides.iter().all(|side| !side.connection.has_failed()));
        assert_eq!(simulation.sides[1].held.load(Ordering::Relaxed), 0);
    }
}

#[test]
fn a_tensor_that_waits_for_its_place_holds_up_no_other() {
    let mut simulation = answered(true, Fetch::new("w").placed_by(drop));
    simulation.sides[0].fetch(1, Fetch::new("v"));
    simulation.exchange();
    simulation.sides[1].answer(1, pattern(2, LARGE));
    simulation.settle();
    assert_arrived(&simulation, 1, &pattern(2, LARGE));
    assert_eq!(simulation.sides[0].unplaced, [(0, LARGE)]);
    let target = Memory::zeroed(LARGE);
    simulation.sides[0].connection.place(0, Some(on_device(target.segment()))).unwrap();
    assert_eq!(ways(simulation, &target), [(0, LARGE), (0, 0)]);
}
