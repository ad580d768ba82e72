//! The ring under loom, which tries the orders of the two ends that the memory model allows: all
//! those with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.

#[path = "../src/ring.rs"]
mod ring;

use std::sync::Arc;

use loom::sync::Notify;
use tfwire_api::{Result, Segment};

use crate::ring::{Indices, RingEnd, RingRole};

/// Loom's atomics, and a copy that shows it which of the ring's bytes are touched, so that it sees a race.
mod sync {
    use std::cell::RefCell;

    use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

    thread_local! {
        /// The ring's address, and a cell for each byte. Loom's threads all run on the test's.
        pub(crate) static SHADOW: RefCell<(usize, Vec<UnsafeCell<()>>)> = RefCell::default();
    }

    pub(crate) unsafe fn copy_nonoverlapping(from: *const u8, to: *mut u8, len: usize) {
        SHADOW.with_borrow(|(start, cells)| {
            let touched = |at: usize| (at..at + len).filter_map(|byte| cells.get(byte.checked_sub(*start)?));
            touched(from.addr()).for_each(|cell| cell.with(drop));
            touched(to.addr()).for_each(|cell| cell.with_mut(drop));
        });
        // SAFETY: by the caller.
        unsafe { std::ptr::copy_nonoverlapping(from, to, len) }
    }
}

/// Explores `test` with a writer and a reader, which take the ring for these lengths.
fn model(lengths: [usize; 2], test: impl Fn(RingEnd, RingEnd) + Send + Sync + 'static) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(3);
    explorer.check(move || {
        let (indices, mut bytes) = (Box::<Indices>::default(), vec![0; lengths[0].max(lengths[1])]);
        let bytes = Segment::from(&mut bytes[..]);
        sync::SHADOW.set((bytes.data.addr(), (0..bytes.len).map(|_| Default::default()).collect()));
        // SAFETY: both outlive the test, which joins its threads.
        let end = |role, len| unsafe { RingEnd::new(role, &*indices, bytes.slice(0, len)) };
        test(end(RingRole::Producer, lengths[0]), end(RingRole::Consumer, lengths[1]));
        sync::SHADOW.take();
    });
}

fn copy(end: &mut RingEnd, bytes: &mut [u8]) -> Result<usize> {
    // SAFETY: the slice is readable and writable.
    unsafe { end.copy(&[bytes.into()]) }
}

/// Moves all of `bytes` as a link does. A lost wake-up leaves both asleep, which loom reports.
fn copy_all(mut end: RingEnd, mut bytes: &mut [u8], own_bell: &Notify, other_bell: &Notify) {
    while !bytes.is_empty() {
        let copied = copy(&mut end, bytes).unwrap();
        if copied > 0 && end.take_wake_request() {
            other_bell.notify();
        } else if copied == 0 && end.may_sleep().unwrap() {
            own_bell.wait();
        }
        bytes = &mut bytes[copied..];
    }
}

#[test]
fn in_any_order_bytes_arrive_whole_and_no_sleeper_is_forgotten() {
    for (room, len) in [(1, 2), (2, 3)] {
        model([room; 2], move |writer, reader| {
            let bells = Arc::new([Notify::new(), Notify::new()]);
            let theirs = bells.clone();
            let writing =
                loom::thread::spawn(move || copy_all(writer, &mut [1, 2, 3][..len], &theirs[0], &theirs[1]));
            let mut arrived = vec![0; len];
            copy_all(reader, &mut arrived, &bells[1], &bells[0]);
            writing.join().unwrap();
            assert_eq!(arrived, [1, 2, 3][..len]);
        });
    }
}

#[test]
fn bytes_wrap_around_and_a_full_ring_takes_no_more() {
    model([8; 2], |mut writer, mut reader| {
        let mut out = [0; 9];
        assert_eq!(copy(&mut writer, &mut [9; 5]), Ok(5));
        assert_eq!(copy(&mut reader, &mut out), Ok(5));
        assert_eq!(copy(&mut writer, &mut [1, 2, 3, 4, 5, 6, 7, 8, 9]), Ok(8));
        assert_eq!(copy(&mut writer, &mut [9]), Ok(0));
        assert_eq!(copy(&mut reader, &mut out), Ok(8));
        assert_eq!(out, [1, 2, 3, 4, 5, 6, 7, 8, 0]);
    });
}

#[test]
fn a_sleeper_is_reported_once() {
    model([8; 2], |mut writer, reader| {
        assert_eq!(reader.may_sleep(), Ok(true));
        copy(&mut writer, &mut [1]).unwrap();
        assert_eq!([writer.take_wake_request(), writer.take_wake_request()], [true, false]);
        assert_eq!(reader.may_sleep(), Ok(false));
    });
}

#[test]
fn an_impossible_position_is_an_error() {
    model([16, 8], |mut writer, mut reader| {
        assert_eq!(copy(&mut writer, &mut [0; 9]), Ok(9));
        assert!(copy(&mut reader, &mut [0; 16]).is_err());
    });
}
