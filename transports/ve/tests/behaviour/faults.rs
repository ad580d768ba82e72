//! What fails after a fault of the card, and what does not.

use std::time::Duration;

use super::*;

fn assert_breaks_everything(switch: &str, len: usize, cause: &str) {
    Machine::default().run(|folder| {
        let (memory, stream) = (Memory::on(&Backdoor, &pattern(1, len)), stream());
        let mut end = End::new(&*Rig::new(Ve).open(), Side::Dialer);
        let key = end.expose(&memory, Access::Read).unwrap().key;
        folder.set(switch);
        let id = end.read(&Memory::zeroed(len), &key, 0);
        let first = end.wait(id).unwrap_err();
        assert!(first.kind == ErrorKind::Broken && first.message.contains(cause), "{first}");
        end.turn(Duration::ZERO).expect("the link outlives the card");
        assert_eq!(end.expose(&memory, Access::Read).err(), Some(first.clone()));
        end.close();

        folder.clear(switch);
        assert_eq!(read(&stream, memory.segment()), Err(first.clone()));
        assert_eq!(device_error(), first);
    });
}

fn device_error() -> tfwire_api::Error {
    Device::get().unwrap().allocate(1).unwrap_err()
}

#[test]
fn a_failed_dma_is_the_first_cause_of_all_that_follows() {
    assert_breaks_everything("dma-fault", 9 * MIB, "missing page exception");
}

#[test]
fn so_is_a_process_that_died_under_a_dma() {
    assert_breaks_everything("dead", 9 * MIB, "veo_hmemcpy failed");
}

#[test]
fn so_is_a_process_that_died_under_a_call() {
    assert_breaks_everything("dead", 100, "has ended");
}

#[test]
fn a_stream_runs_to_its_end_after_a_fault() {
    Machine::default().run(|folder| {
        let (stream, memory, (sender, receiver)) = (stream(), allocate(MIB), mpsc::channel());
        folder.set("hold");
        folder.set("dma-fault");
        (0..2).try_for_each(|seed| write(&stream, pattern(seed, MIB), memory)).unwrap();
        stream.then(move || sender.send(device_error()).unwrap());
        folder.clear("hold");
        assert!(receiver.recv().unwrap().message.contains("missing page"));
    });
}

#[test]
fn a_full_card_and_a_stray_address_are_no_faults() {
    Machine::default().run(|_| {
        assert_eq!([1 << 40, usize::MAX].map(|len| device().allocate(len)), [Ok(None), Ok(None)]);
        let (stream, memory, freed) = (stream(), allocate(100), allocate(100));
        assert!(memory.data.addr().is_multiple_of(Device::ALIGNMENT));
        device().free(freed.data).unwrap();
        let shifted = Segment { data: memory.data.wrapping_add(1), ..memory };
        let refused = [
            read(&stream, freed).map(drop),
            read(&stream, shifted).map(drop),
            write(&stream, vec![0; 99], memory),
            stream.fill(shifted, [0; 4]),
            device().free(freed.data),
        ];
        assert_eq!(refused.map(|result| result.unwrap_err().kind), [ErrorKind::Refused; 5]);
        round_trip(100).unwrap();
    });
}
