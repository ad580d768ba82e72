//! The order of copies, callbacks and events.

use super::*;

fn assert_keeps_order(machine: Machine) {
    machine.run(|_| {
        let len = 5 * MIB + 3;
        let (stream, first, second) = (stream(), allocate(len), allocate(len));
        write(&stream, pattern(1, len), first).unwrap();
        // SAFETY: no memory of the host's is involved.
        unsafe { stream.copy(first, second) }.unwrap();
        stream.fill(first.slice(1, len - 2), *b"fill").unwrap();
        let mut filled = pattern(1, len);
        filled[1..len - 1].copy_from_slice(&b"fill".repeat(len)[..len - 2]);
        assert!(read(&stream, second).unwrap() == pattern(1, len));
        assert!(Backdoor.load(first) == filled);
    });
}

#[test]
fn copies_and_fills_keep_their_order() {
    assert_keeps_order(Machine::default());
}

#[test]
fn they_do_without_dma_too() {
    assert_keeps_order(Machine::with_old_aveo());
}

#[test]
fn an_event_holds_back_its_followers_and_no_other_stream() {
    Machine::default().run(|folder| {
        let (writer, follower, other, memory) = (stream(), stream(), stream(), allocate(MIB));
        let (before, (sender, receiver)) = (writer.record(), mpsc::channel());
        folder.set("hold");
        write(&writer, pattern(1, MIB), memory).unwrap();
        follower.wait_for(writer.record());
        follower.then(move || sender.send(Backdoor.load(memory)).unwrap());
        folder.wait_until_held();
        other.then(|| ());
        other.record().wait();
        assert_eq!(
            [before, writer.record(), follower.record()].map(|it| it.is_reached()),
            [true, false, false]
        );

        drop((writer, follower));
        folder.clear("hold");
        Stream::wait_for_all();
        assert!(receiver.try_recv().unwrap() == pattern(1, MIB));
    });
}

#[test]
fn a_small_copy_overtakes_a_large_one() {
    Machine::default().run(|folder| {
        let [large, small] = [32 * MIB, 1].map(|len| Memory::on(&Backdoor, &vec![0; len]));
        let mut end = End::new(&*Rig::new(Ve).open(), Side::Dialer);
        let keys = [&large, &small].map(|memory| end.expose(memory, Access::Read).unwrap().key);
        folder.set("hold");
        let first = end.read(&Memory::zeroed(32 * MIB), &keys[0], 0);
        folder.wait_until_held();
        let second = end.read(&Memory::zeroed(1), &keys[1], 0);
        folder.clear("hold");
        end.wait(first).unwrap();
        assert_eq!(end.completion_order(), [second, first]);
    });
}
