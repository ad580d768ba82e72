use std::thread;
use std::time::Duration;

use tfwire_api::{Access, ErrorKind, MAX_KEY, MemoryKind};

use super::{assert_same, large};
use crate::{End, Memory, Rig, pattern};

/// Exposes `memory`, sends its key, and withdraws it when the peer says that it is done.
pub(super) fn expose_until_done(end: &mut End, memory: &Memory, access: Access) {
    let exposed = end.expose(memory, access).expect("memory can be exposed");
    assert!((1..=MAX_KEY).contains(&exposed.key.len()));
    end.send_now(&exposed.key);
    assert_eq!(end.recv_now(4), b"done");
    end.link.withdraw(exposed.id);
}

/// Where a link does not declare `access`, checks only that, and that exposing does no harm.
fn lacks(rig: &Rig, access: Access) -> bool {
    let expected = if access == Access::Read { rig.reads } else { rig.writes };
    if expected {
        return false;
    }
    let (mut end, _peer) = rig.pair();
    let capabilities = end.link.capabilities();
    let declared = if access == Access::Read { capabilities.read } else { capabilities.write };
    assert!(!declared.contains(MemoryKind::Host));
    if let Err(error) = end.expose(&Memory::zeroed(4096), access) {
        assert_eq!(error.kind, ErrorKind::Refused);
    }
    true
}

/// Odd offsets and lengths within `len` bytes.
pub(super) fn ranges(len: usize) -> [(usize, usize); 5] {
    [(0, len), (0, 1), (len - 1, 1), (4093, 70_001), (len / 2 + 1, len / 2 - 1)]
}

pub fn reads_fetch_exposed_memory(rig: &Rig) {
    if lacks(rig, Access::Read) {
        return;
    }
    rig.run(
        |end| {
            (0..2).for_each(|seed| {
                expose_until_done(end, &Memory::new(pattern(seed, large(rig, end))), Access::Read)
            })
        },
        |end| {
            for seed in 0..2 {
                let (key, whole) = (end.recv_now(MAX_KEY), pattern(seed, large(rig, end)));
                let reads = ranges(whole.len()).map(|(offset, len)| {
                    let target = Memory::zeroed(len);
                    (end.read(&target, &key, offset), target, &whole[offset..][..len])
                });
                for (id, target, expected) in reads {
                    assert_eq!(end.wait(id), Ok(expected.len()));
                    assert_same(&target.bytes(), expected);
                }
                end.send_now(b"done");
            }
        },
    );
}

pub fn reads_and_messages_interleave(rig: &Rig) {
    if lacks(rig, Access::Read) {
        return;
    }
    const COUNT: usize = 1500;
    let whole = pattern(3, COUNT * 100);
    rig.run(
        |end| {
            let exposed = end.expose(&Memory::new(whole.clone()), Access::Read).unwrap();
            end.send_now(&exposed.key);
            (0..COUNT).for_each(|index| assert_eq!(end.recv_now(8), index.to_ne_bytes()));
        },
        |end| {
            let key = end.recv_now(MAX_KEY);
            let posted: Vec<_> = (0..COUNT)
                .map(|index| {
                    let target = Memory::zeroed(100);
                    let read = end.read(&target, &key, index * 100);
                    (read, end.send(&[&Memory::new(index.to_ne_bytes().to_vec())]), target)
                })
                .collect();
            for ((read, sent, target), expected) in posted.into_iter().zip(whole.chunks(100)) {
                assert_eq!((end.wait(read), end.wait(sent)), (Ok(100), Ok(8)));
                assert_same(&target.bytes(), expected);
            }
        },
    );
}

pub fn a_closed_link_stops_reading(rig: &Rig) {
    if lacks(rig, Access::Read) {
        return;
    }
    rig.run(
        |end| {
            let exposed = end.expose(&Memory::new(pattern(1, large(rig, end))), Access::Read).unwrap();
            let id = end.send(&[&Memory::new(exposed.key)]);
            // The peer may have closed before this side learns that the key arrived.
            end.wait_until(id, std::time::Instant::now() + Duration::from_secs(1));
        },
        |end| {
            let (key, target) = (end.recv_now(MAX_KEY), Memory::zeroed(large(rig, end)));
            end.read(&target, &key, 0);
            end.turn(Duration::ZERO).unwrap();
            end.close();
            let when_quiet = target.bytes();
            thread::sleep(Duration::from_millis(200));
            assert_same(&target.bytes(), &when_quiet);
        },
    );
}

pub fn writes_reach_exposed_memory(rig: &Rig) {
    if lacks(rig, Access::Write) {
        return;
    }
    rig.run(
        |end| {
            let len = large(rig, end);
            for (offset, part) in ranges(len) {
                let target = Memory::zeroed(len);
                expose_until_done(end, &target, Access::Write);
                let mut expected = vec![0; len];
                expected[offset..][..part].copy_from_slice(&pattern(1, part));
                assert_same(&target.bytes(), &expected);
            }
        },
        |end| {
            for (offset, part) in ranges(large(rig, end)) {
                let key = end.recv_now(MAX_KEY);
                let id = end.write(&Memory::new(pattern(1, part)), &key, offset);
                assert_eq!(end.wait(id), Ok(part));
                end.send_now(b"done");
            }
        },
    );
}
