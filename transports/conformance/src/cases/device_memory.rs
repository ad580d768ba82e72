//! The cases for a link between endpoints that takes a device's memory.

use tfwire_api::{Access, MAX_KEY, MemoryKind, MemoryKinds};

use super::one_sided::{expose_until_done, ranges};
use super::{assert_same, large};
use crate::{Accelerator, End, Memory, Rig, pattern};

/// The rig's accelerator if `expected`, which the link must then declare.
fn declared(rig: &Rig, expected: bool, of: fn(&End) -> MemoryKinds) -> Option<&'static dyn Accelerator> {
    let kinds = of(&rig.pair().0);
    assert!(!kinds.contains(MemoryKind::Ve), "nothing but its own link reaches a Vector Engine");
    let accelerator = rig.accelerator.filter(|_| expected)?;
    assert!(kinds.contains(accelerator.kind()));
    Some(accelerator)
}

pub fn messages_leave_and_land_in_device_memory(rig: &Rig) {
    let Some(device) = declared(rig, rig.device_messages, |end| end.link.capabilities().messages) else {
        return;
    };
    let place = |is_on_device, bytes: Vec<u8>| match is_on_device {
        true => Memory::on(device, &bytes),
        false => Memory::new(bytes),
    };
    let cases = |end: &End| {
        let lens = [1, 4099, large(rig, end) - 1];
        [(true, true), (true, false), (false, true)].into_iter().flat_map(move |at| lens.map(|len| (at, len)))
    };
    rig.run(
        |end| {
            for ((from_device, _), len) in cases(end) {
                let id = end.send(&[&place(from_device, pattern(1, len))]);
                assert_eq!(end.wait(id), Ok(len));
            }
        },
        |end| {
            for ((_, to_device), len) in cases(end) {
                let target = place(to_device, vec![0; len]);
                let id = end.recv(&[&target]);
                assert_eq!(end.wait(id), Ok(len));
                assert_same(&target.bytes(), &pattern(1, len));
            }
        },
    );
}

pub fn reads_go_from_device_to_device(rig: &Rig) {
    let Some(device) = declared(rig, rig.device_reads, |end| end.link.capabilities().read) else { return };
    rig.run(
        |end| {
            // The second may well lie where the first did.
            (0..2).for_each(|seed| {
                expose_until_done(end, &Memory::on(device, &pattern(seed, large(rig, end))), Access::Read)
            })
        },
        |end| {
            for seed in 0..2 {
                let (key, whole) = (end.recv_now(MAX_KEY), pattern(seed, large(rig, end)));
                for (offset, len) in ranges(whole.len()) {
                    let target = Memory::on(device, &vec![0; len]);
                    let id = end.read(&target, &key, offset);
                    assert_eq!(end.wait(id), Ok(len));
                    assert_same(&target.bytes(), &whole[offset..][..len]);
                }
                end.send_now(b"done");
            }
        },
    );
}
