//! What a host written in C can pass to a plug-in.

use super::*;

#[test]
fn an_unknown_kind_of_memory_from_the_host_is_an_error() {
    unsafe extern "C" fn allocate(_: *mut c_void, _: usize, memory: *mut Segment, _: Sink) -> Status {
        // SAFETY: there is room for a segment.
        unsafe { memory.cast::<CSegment>().write(segment(7)) };
        0
    }
    unsafe extern "C" fn allocation(_: *mut c_void, _: Segment, found: *mut Allocation) -> bool {
        // SAFETY: there is room for an allocation.
        unsafe { (&raw mut (*found).memory).cast::<CSegment>().write(segment(8)) };
        true
    }
    let events = as_plugin(|host| {
        let message = |host: HostTable| check_under(resized(&host, HOST_TABLE_SIZE)).1;
        assert_eq!(message(HostTable { allocate, ..*host }), "no kind of memory has the number 7");
        assert_eq!(message(HostTable { allocation, ..*host }), "no allocation");
    });
    assert_eq!(
        events,
        ["allocate", "Warn: the host's allocation is ignored: no kind of memory has the number 8"]
    );
}

#[test]
fn a_bad_operation_never_reaches_the_link() {
    as_host(|_, link| {
        let (good, unknown, null) = ([segment(0); 9], segment(7), CSegment(ptr::null_mut(), 5, 0));
        for (op, expected) in [
            (COp(4, good.as_ptr(), 1, NO_BYTES, 0), "no kind of operation has the number 4"),
            (COp(0, &unknown, 1, NO_BYTES, 0), "no kind of memory has the number 7"),
            (COp(0, &null, 1, NO_BYTES, 0), "a segment's `data` is null, with a length of 5"),
            (COp(0, ptr::null(), 1, NO_BYTES, 0), "`segments` is null, with a length of 1"),
            (COp(1, good.as_ptr(), 9, NO_BYTES, 0), "an operation has 9 segments, and the most is 8"),
            (COp(2, ptr::null(), 0, NO_BYTES, 0), "a read or a write has one segment, not 0"),
            (COp(3, good.as_ptr(), 1, NULL_BYTES, 0), "`key` is null, with a length of 5"),
        ] {
            // SAFETY: `COp` has the layout of `RawOp`.
            let post = |error| unsafe { (TABLE.post)(link, 1, ptr::from_ref(&op).cast::<RawOp>(), error) };
            assert_eq!(failure(post), expected);
        }
        let empty = COp(0, ptr::null(), 0, NO_BYTES, 0);
        // SAFETY: as above.
        let post = |error| unsafe { (TABLE.post)(link, 1, (&raw const empty).cast(), error) };
        assert_eq!(with_sink(post).0, 0);
    });
}

#[test]
fn exposing_in_an_unknown_way_is_refused() {
    as_host(|_, link| {
        for (kind, access, expected) in
            [(7, 0, "no kind of memory has the number 7"), (0, 2, "no kind of access has the number 2")]
        {
            let outcome = with_sink(|sink| {
                call!(TABLE.expose, fn(
                    link => *mut c_void, segment(kind) => CSegment, access => u32, &mut 0 => *mut u64,
                    sink => Sink, sink => Sink
                ) -> Status)
            });
            assert_eq!(outcome, (ErrorKind::Refused as Status, expected.into()));
        }
    });
}

#[test]
fn a_null_argument_never_reaches_the_plugin() {
    extern "C" fn complete(_: *mut c_void, _: u64, _: usize, _: Status, _: Bytes) {}
    as_host(|transport, link| {
        let memory = Segment::host(ptr::dangling_mut(), 1);
        let waker = || Closure { context: NULL, call: do_nothing, release: do_nothing };
        let no_waker = || CClosure(NULL, ptr::null(), ptr::null());
        let (t, null) = (TABLE, |name: &str, message| assert_eq!(message, format!("{name} is null")));
        // SAFETY: null is checked.
        unsafe {
            null("`transport`", failure(|error| (t.link)(NULL, true, waker(), &mut { NULL }, error)));
            null("`link`", failure(|error| (t.link)(transport, true, waker(), ptr::null_mut(), error)));
            null("`link`", failure(|error| (t.offer)(NULL, error, error)));
            null("`connected`", failure(|error| (t.is_connected)(link, ptr::null_mut(), error)));
            null("`op`", failure(|error| (t.post)(link, 1, ptr::null(), error)));
            null("`link`", failure(|error| (t.progress)(NULL, NULL, complete, &mut false, error)));
            null("`moved`", failure(|error| (t.progress)(link, NULL, complete, ptr::null_mut(), error)));
            null("`wait`", failure(|error| (t.arm)(link, ptr::null_mut(), error)));
            null(
                "`id`",
                failure(|error| (t.expose)(link, memory, Access::Read, ptr::null_mut(), error, error)),
            );
            assert!(failure(|error| (t.connect)(link, NULL_BYTES, -1, error)).starts_with("`offer` is null"));
            // These have no way to fail, and say so on the standard error stream.
            (t.capabilities)(link, ptr::null_mut());
            (t.withdraw)(NULL, 1);
            (t.link_free)(NULL);
            assert!(!(t.needs_socket)(NULL) && !(t.close)(NULL));
        }
        let message = failure(|error| {
            call!(t.link, fn(
                transport => *mut c_void, true => bool, no_waker() => CClosure,
                &mut { NULL } => *mut *mut c_void, error => Sink
            ) -> Status)
        });
        null("a closure's `call`", message);
        let message = failure(|error| {
            call!(t.progress, fn(
                link => *mut c_void, NULL => *mut c_void, 0 => usize, &mut false => *mut bool, error => Sink
            ) -> Status)
        });
        null("`complete`", message);
        call!(t.settings, fn(NULL => *mut c_void, 0 => usize) -> ());
        let no_sink = NullSink::default;
        assert_eq!(
            call!(t.offer, fn(link => *mut c_void, no_sink() => NullSink, no_sink() => NullSink) -> Status),
            4
        );
    });
}
