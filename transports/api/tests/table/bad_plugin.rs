//! What a plug-in written in C can pass to the host.

use super::*;

#[test]
fn an_unknown_log_level_is_a_warning_that_keeps_the_message() {
    let events = as_plugin(|host| {
        for level in [2, 7] {
            let message = Bytes { data: b"hello".as_ptr(), len: 5 };
            call!(host.log, fn(host.context => *mut c_void, level => u32, message => Bytes) -> ());
        }
    });
    assert_eq!(events, ["Debug: hello", "Warn: hello (no log level has the number 7)"]);
}

#[test]
fn an_unknown_kind_of_memory_never_reaches_the_host() {
    let events = as_plugin(|host| {
        let mut found = [0_u64; 4];
        call!(host.free, fn(host.context => *mut c_void, segment(7) => CSegment) -> ());
        assert!(!call!(
            host.allocation,
            fn(host.context => *mut c_void, segment(8) => CSegment, &mut found => *mut [u64; 4]) -> bool
        ));
    });
    assert_eq!(
        events,
        [
            "Warn: a plug-in's call of `free` is ignored: no kind of memory has the number 7",
            "Warn: a plug-in's call of `allocation` is ignored: no kind of memory has the number 8"
        ]
    );
}

#[test]
fn a_null_argument_never_reaches_the_host() {
    let events = as_plugin(|host| {
        let (context, memory) = (host.context, Segment::host(ptr::dangling_mut(), 1));
        let function = do_nothing as *const ();
        call!(host.address, fn(context => *mut c_void, NullSink::default() => NullSink) -> ());
        for job in [CClosure(NULL, ptr::null(), function), CClosure(NULL, function, ptr::null())] {
            call!(host.spawn, fn(context => *mut c_void, job => CClosure) -> ());
        }
        // SAFETY: null is checked.
        unsafe {
            assert_eq!(with_sink(|value| (host.setting)(context, NULL_BYTES, value)).1, "");
            (host.log)(context, Level::Info, NULL_BYTES);
            assert!(!(host.allocation)(context, memory, ptr::null_mut()));
            assert_eq!(
                failure(|error| (host.allocate)(context, 1, ptr::null_mut(), error)),
                "`memory` is null"
            );
            assert_eq!(
                failure(|error| (host.allocate)(NULL, 1, &mut { memory }, error)),
                "`context` is null"
            );
            assert_eq!((host.helpers)(NULL), 0);
            (host.release)(NULL);
        }
    });
    let expected = [
        ("address", "a sink's `write` is null"),
        ("spawn", "a closure's `call` is null"),
        ("spawn", "a closure's `release` is null"),
        ("setting", "`name` is null, with a length of 5"),
        ("log", "`message` is null, with a length of 5"),
        ("allocation", "`found` is null"),
    ];
    assert_eq!(
        events,
        expected.map(|(entry, why)| format!("Warn: a plug-in's call of `{entry}` is ignored: {why}"))
    );
}

#[test]
fn null_bytes_from_a_plugin_are_an_error() {
    unsafe extern "C" fn name(name: Sink) {
        // SAFETY: the sink is live, and null is checked.
        unsafe { (name.write)(name.context, NULL_BYTES) }
    }
    unsafe extern "C" fn settings(context: *mut c_void, declare: Declare) {
        // SAFETY: as above.
        unsafe { declare(context, NO_BYTES, NO_BYTES, NULL_BYTES) }
    }
    unsafe extern "C" fn offer(_: *mut c_void, offer: Sink, _: Sink) -> Status {
        // SAFETY: as above.
        unsafe { name(offer) };
        0
    }
    unsafe extern "C" fn progress(
        _: *mut c_void,
        to: *mut c_void,
        end: Complete,
        _: *mut bool,
        _: Sink,
    ) -> Status {
        // SAFETY: as above.
        unsafe { end(to, 1, 0, 3, NULL_BYTES) };
        0
    }
    for (table, expected) in [
        (PluginTable { name, ..TABLE }, "the plug-in gives no name: `bytes` is null, with a length of 5"),
        (
            PluginTable { settings, ..TABLE },
            "the plug-in declares a bad setting: `help` is null, with a length of 5",
        ),
    ] {
        assert_eq!(load(&table).err(), Some(ErrorKind::Unusable.because(expected)));
    }
    let table = PluginTable { offer, progress, ..TABLE };
    let (mut link, mut completions) = (link_of(&table), Vec::new());
    assert_eq!(link.offer().unwrap_err().message, "`bytes` is null, with a length of 5");
    link.progress(&mut completions).unwrap();
    assert_eq!(
        completions[0].result,
        Err(ErrorKind::Refused.because("`message` is null, with a length of 5"))
    );
}

#[test]
fn an_unknown_status_breaks_the_link_and_is_named() {
    unsafe extern "C" fn offer(_: *mut c_void, _: Sink, error: Sink) -> Status {
        // SAFETY: the sink is live.
        unsafe { (error.write)(error.context, Bytes { data: b"sorry".as_ptr(), len: 5 }) };
        77
    }
    let expected = ErrorKind::Broken.because("sorry (no status has the number 77)");
    assert_eq!(link_of(&PluginTable { offer, ..TABLE }).offer(), Err(expected));
}
