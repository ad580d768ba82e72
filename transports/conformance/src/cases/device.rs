//! The cases for a link to a device.

use std::thread;
use std::time::Duration;

use tfwire_api::{Access, ErrorKind, MemoryKinds, Side, Transport, Wait};

use super::assert_same;
use crate::{Accelerator, End, Memory, Rig, pattern};

fn accelerator(rig: &Rig) -> &'static dyn Accelerator {
    rig.accelerator.expect("the rig has an accelerator")
}

fn link(transport: &dyn Transport) -> End {
    End::new(transport, Side::Dialer)
}

fn key(end: &mut End, memory: &Memory, access: Access) -> Vec<u8> {
    end.expose(memory, access).expect("the device's memory can be exposed").key
}

/// Every alignment of both ends of a range, in a small copy and in a large one.
fn ranges(len: usize) -> impl Iterator<Item = (usize, usize)> {
    let small = (0..4).flat_map(|offset| (0..6).map(move |part| (offset, part)));
    let large = (0..4).map(move |odd| (len / 8 + odd, len * 3 / 4 + 2 * odd + 1));
    small.chain(large).chain([(0, len), (len - 1, 1), (4093, 70_001)])
}

pub fn the_device_is_declared(rig: &Rig) {
    assert_eq!(rig.provider.device(), Some(accelerator(rig).kind()));
    let mut end = link(&*rig.open());
    let declared = end.link.capabilities();
    assert_eq!([declared.read, declared.write], [MemoryKinds::HOST; 2]);
    assert_eq!(declared.messages, MemoryKinds::NONE);
    assert_eq!(end.link.offer().unwrap_err().kind, ErrorKind::Unreachable);
}

pub fn reads_fetch_any_range(rig: &Rig) {
    let (mut end, whole) = (link(&*rig.open()), pattern(1, rig.large));
    let key = key(&mut end, &Memory::on(accelerator(rig), &whole), Access::Read);
    for (offset, len) in ranges(whole.len()) {
        let target = Memory::zeroed(len);
        let id = end.read(&target, &key, offset);
        assert_eq!(end.wait(id), Ok(len));
        assert_same(&target.bytes(), &whole[offset..][..len]);
    }
}

pub fn writes_change_their_range_alone(rig: &Rig) {
    let (mut end, mut expected) = (link(&*rig.open()), pattern(1, rig.large));
    let target = Memory::on(accelerator(rig), &expected);
    let key = key(&mut end, &target, Access::Write);
    for (seed, (offset, len)) in (2..).zip(ranges(rig.large)) {
        expected[offset..][..len].copy_from_slice(&pattern(seed, len));
        let id = end.write(&Memory::new(pattern(seed, len)), &key, offset);
        assert_eq!(end.wait(id), Ok(len));
        assert_same(&target.bytes(), &expected);
    }
}

pub fn links_copy_both_ways_at_once(rig: &Rig) {
    const CHUNKS: usize = 24;
    let (transport, part) = (rig.open(), rig.large / CHUNKS);
    let copy = |seed| {
        let (mut end, whole) = (link(&*transport), pattern(seed, CHUNKS * part));
        let target = Memory::on(accelerator(rig), &vec![0; whole.len()]);
        let to_write = key(&mut end, &target, Access::Write);
        let to_read = key(&mut end, &Memory::on(accelerator(rig), &whole), Access::Read);
        let post = |(index, bytes): (usize, &[u8])| {
            let (source, landed) = (Memory::new(bytes.to_vec()), Memory::zeroed(part));
            (end.write(&source, &to_write, index * part), end.read(&landed, &to_read, index * part), landed)
        };
        let posted: Vec<_> = whole.chunks(part).enumerate().map(post).collect();
        for ((write, read, landed), expected) in posted.into_iter().zip(whole.chunks(part)) {
            assert_eq!((end.wait(write), end.wait(read)), (Ok(part), Ok(part)));
            assert_same(&landed.bytes(), expected);
        }
        assert_same(&target.bytes(), &whole);
    };
    thread::scope(|scope| (1..=3).for_each(|seed| _ = scope.spawn(move || copy(seed))));
}

pub fn a_wrong_copy_is_refused_and_the_link_lives(rig: &Rig) {
    let (mut end, memory) = (link(&*rig.open()), Memory::on(accelerator(rig), &[7; 64]));
    assert_eq!(end.expose(&Memory::zeroed(64), Access::Read).unwrap_err().kind, ErrorKind::Refused);
    let (key, gone) = (key(&mut end, &memory, Access::Read), end.expose(&memory, Access::Read).unwrap());
    end.link.withdraw(gone.id);
    let host = Memory::zeroed(64);
    for id in [end.read(&host, &key, 1), end.read(&host, &gone.key, 0), end.write(&host, &key, 0)] {
        assert_eq!(end.wait(id).unwrap_err().kind, ErrorKind::Refused);
    }
    let id = end.read(&host, &key, 0);
    assert_eq!((end.wait(id), host.bytes()), (Ok(64), vec![7; 64]));
}

pub fn an_idle_device_link_sleeps(rig: &Rig) {
    let mut end = link(&*rig.open());
    let key = key(&mut end, &Memory::on(accelerator(rig), &[1]), Access::Read);
    let id = end.read(&Memory::zeroed(1), &key, 0);
    assert_eq!(end.wait(id), Ok(1));
    assert_eq!(end.link.arm(), Ok(Wait::Waker));
}

pub fn a_closed_link_stops_copying(rig: &Rig) {
    let (mut end, bytes) = (link(&*rig.open()), pattern(1, rig.large));
    let targets = [Memory::zeroed(rig.large), Memory::on(accelerator(rig), &vec![0; rig.large])];
    let to_read = key(&mut end, &Memory::on(accelerator(rig), &bytes), Access::Read);
    let to_write = key(&mut end, &targets[1], Access::Write);
    end.read(&targets[0], &to_read, 0);
    end.write(&Memory::new(bytes), &to_write, 0);
    end.turn(Duration::ZERO).unwrap();
    end.close();
    let when_quiet = targets.each_ref().map(Memory::bytes);
    thread::sleep(Duration::from_millis(200));
    targets.iter().zip(when_quiet).for_each(|(target, then)| assert_same(&target.bytes(), &then));
}
