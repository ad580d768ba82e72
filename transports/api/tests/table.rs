//! What C can put through the two tables, and Rust cannot: unknown numbers, nulls and other sizes.

use std::ffi::c_void;
use std::mem::{self, offset_of};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::{ptr, slice};

use tfwire_api::plugin::{
    Bytes, Closure, Complete, Declare, HostTable, Plugin, PluginTable, RawOp, Sink, Status,
};
use tfwire_api::*;

/// The sizes of the tables in the first release.
const PLUGIN_TABLE_SIZE: usize = 160;
const HOST_TABLE_SIZE: usize = 88;

const NULL: *mut c_void = ptr::null_mut();
const NULL_BYTES: Bytes = Bytes { data: ptr::null(), len: 5 };
const NO_BYTES: Bytes = Bytes { data: ptr::null(), len: 0 };

/// Calls a table's entry with arguments of the types that C has for them.
macro_rules! call {
    ($entry:expr, fn($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let entry = $entry as *const ();
        // SAFETY: the types have the layout of the declared ones.
        unsafe { mem::transmute::<*const (), unsafe extern "C" fn($($type),*) -> $result>(entry)($($argument),*) }
    }};
}

#[derive(Clone, Copy)]
#[repr(C)]
struct CSegment(*mut u8, usize, u32);

#[repr(C)]
struct COp(u32, *const CSegment, usize, Bytes, u64);

/// A `Closure`, with its context and both functions.
#[repr(C)]
struct CClosure(*mut c_void, *const (), *const ());

/// A `Sink` with no function.
#[repr(C)]
#[derive(Default)]
struct NullSink([usize; 2]);

extern "C" fn do_nothing(_: *mut c_void) {}

fn segment(kind: u32) -> CSegment {
    CSegment(ptr::dangling_mut(), 1, kind)
}

/// The message of a call that must fail.
fn failure(call: impl FnOnce(Sink) -> Status) -> String {
    let (status, message) = with_sink(call);
    assert_ne!(status, 0);
    message
}

fn with_sink<T>(call: impl FnOnce(Sink) -> T) -> (T, String) {
    unsafe extern "C" fn append(context: *mut c_void, bytes: Bytes) {
        // SAFETY: the context is `written`, and the bytes are lent.
        unsafe { (*context.cast::<Vec<u8>>()).extend(slice::from_raw_parts(bytes.data, bytes.len)) }
    }
    let mut written = Vec::<u8>::new();
    let value = call(Sink { context: (&raw mut written).cast(), write: append });
    (value, String::from_utf8(written).unwrap())
}

/// Remembers what it is asked to do.
#[derive(Default)]
struct RecordingHost(Mutex<Vec<String>>);

impl RecordingHost {
    fn record(&self, event: String) {
        self.0.lock().unwrap().push(event);
    }
}

impl Host for RecordingHost {
    fn address(&self) -> IpAddr {
        Ipv4Addr::LOCALHOST.into()
    }
    fn setting(&self, name: &str) -> Option<String> {
        Some(name.into())
    }
    fn log(&self, level: Level, message: &str) {
        self.record(format!("{level:?}: {message}"));
    }
    fn helpers(&self) -> usize {
        1
    }
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        job();
    }
    fn allocate(&self, len: usize) -> Result<Segment> {
        self.record("allocate".into());
        Ok(Segment::host(ptr::dangling_mut(), len))
    }
    unsafe fn free(&self, _: Segment) {
        self.record("free".into());
    }
    fn allocation(&self, memory: Segment) -> Option<Allocation> {
        Some(Allocation { id: 1, memory })
    }
}

/// A provider, its transport and its link, which accept anything.
#[derive(Default)]
struct Lenient;

impl Provider for Lenient {
    fn name(&self) -> &str {
        "lenient"
    }
    fn settings(&self) -> Vec<Setting> {
        vec![Setting::new("NAME", "", "")]
    }
    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let memory = host.allocate(1)?;
        host.allocation(memory).ok_or_else(|| ErrorKind::Unusable.because("no allocation"))?;
        Ok(Box::new(Self))
    }
}

impl Transport for Lenient {
    fn link(&self, _: Side, waker: Waker) -> Result<Box<dyn Link>> {
        waker.wake();
        Ok(Box::new(Self))
    }
}

impl Link for Lenient {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Ok(vec![1])
    }
    fn connect(&mut self, _: &[u8], _: Option<TcpStream>) -> Result<()> {
        Ok(())
    }
    fn capabilities(&self) -> Capabilities {
        Capabilities::MESSAGES
    }
    unsafe fn post(&mut self, _: OpId, _: Op<'_>) -> Result<()> {
        Ok(())
    }
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        completions.push(Completion { id: 1, result: Ok(0) });
        Ok(true)
    }
    fn arm(&mut self) -> Result<Wait> {
        Ok(Wait::Waker)
    }
    unsafe fn expose(&mut self, _: Segment, _: Access) -> Result<Exposed> {
        Ok(Exposed { id: 1, key: vec![1] })
    }
    fn close(&mut self) -> bool {
        true
    }
}

const TABLE: PluginTable = PluginTable::of::<Lenient>();

fn load(table: *const PluginTable) -> Result<Plugin> {
    // SAFETY: each test keeps its table for as long as it uses the plug-in.
    unsafe { Plugin::new(table, "the plug-in") }
}

/// Runs `test` as a plug-in that has been given the host's table. Returns what the host has recorded.
fn as_plugin(test: fn(&HostTable)) -> Vec<String> {
    thread_local!(static TEST: std::cell::Cell<fn(&HostTable)> = const { std::cell::Cell::new(|_| {}) });
    unsafe extern "C" fn check(host: *const HostTable, _: Sink) -> Status {
        // SAFETY: the host lends its table, which is released once.
        unsafe {
            TEST.get()(&*host);
            ((*host).release)((*host).context);
        }
        0
    }
    TEST.set(test);
    let host = Arc::new(RecordingHost::default());
    load(&PluginTable { check, ..TABLE }).unwrap().check(host.clone()).unwrap();
    mem::take(&mut host.0.lock().unwrap())
}

/// Runs `test` as a host that has the handles of a transport and of a link.
fn as_host(test: impl FnOnce(*mut c_void, *mut c_void)) {
    thread_local!(static TRANSPORT: std::cell::Cell<*mut c_void> = const { std::cell::Cell::new(NULL) });
    as_plugin(|host| {
        let (host, mut transport) = (HostTable { release: do_nothing, ..*host }, NULL);
        // SAFETY: the arguments are valid, and the transport does not keep the host.
        assert_eq!(with_sink(|error| unsafe { (TABLE.open)(&host, &mut transport, error) }).0, 0);
        TRANSPORT.set(transport);
    });
    let (transport, mut link) = (TRANSPORT.get(), NULL);
    let waker = Closure { context: NULL, call: do_nothing, release: do_nothing };
    // SAFETY: the arguments are valid, and each handle is freed once.
    unsafe {
        assert_eq!(with_sink(|error| (TABLE.link)(transport, true, waker, &mut link, error)).0, 0);
        test(transport, link);
        (TABLE.link_free)(link);
        (TABLE.transport_free)(transport);
    }
}

/// A table as words, cut or padded to `size` bytes, with a header that says so.
fn resized<T>(table: &T, size: usize) -> Vec<usize> {
    // SAFETY: a table is a header of one word, and pointers.
    let mut words =
        unsafe { slice::from_raw_parts(ptr::from_ref(table).cast(), size_of::<T>() / 8) }.to_vec();
    words.resize(size / 8, do_nothing as *const () as usize);
    // SAFETY: the size is the second half of the header.
    unsafe { words.as_mut_ptr().cast::<u32>().add(1).write(size as u32) };
    words
}

/// What `Lenient` makes of a host's table, which it must not release.
fn check_under(mut words: Vec<usize>) -> (Status, String) {
    if words[offset_of!(HostTable, release) / 8] != 0 {
        words[offset_of!(HostTable, release) / 8] = do_nothing as *const () as usize;
    }
    // SAFETY: the table has the size that its header says.
    with_sink(|error| unsafe { (TABLE.check)(words.as_ptr().cast(), error) })
}

fn link_of(table: &PluginTable) -> Box<dyn Link> {
    let transport = load(table).unwrap().open(Arc::new(RecordingHost::default())).unwrap();
    transport.link(Side::Dialer, Waker::noop().clone()).unwrap()
}

#[test]
fn a_plugin_of_the_first_release_or_a_later_one_is_accepted() {
    for size in [PLUGIN_TABLE_SIZE, size_of::<PluginTable>() + 64] {
        let table = resized(&TABLE, size);
        load(table.as_ptr().cast()).unwrap().check(Arc::new(RecordingHost::default())).unwrap();
    }
    let error = load(resized(&TABLE, PLUGIN_TABLE_SIZE - 8).as_ptr().cast()).err().unwrap();
    assert!(error.message.starts_with("the plug-in has a table of 152 bytes"), "{error}");
}

#[test]
fn a_host_of_the_first_release_or_a_later_one_is_accepted() {
    let events = as_plugin(|host| {
        for size in [HOST_TABLE_SIZE, size_of::<HostTable>() + 64] {
            assert_eq!(check_under(resized(host, size)), (0, String::new()));
        }
        assert!(check_under(resized(host, HOST_TABLE_SIZE - 8)).1.starts_with("the host has a table of 80"));
    });
    assert_eq!(events, ["allocate", "allocate"]);
}

#[test]
fn each_null_entry_of_a_plugin_is_refused_by_name() {
    let names = "name settings check open transport_free needs_socket forget link link_free offer connect \
                 is_connected capabilities post progress arm expose withdraw close";
    for (index, name) in (1..PLUGIN_TABLE_SIZE / 8).zip(names.split(' ')) {
        let mut table = resized(&TABLE, PLUGIN_TABLE_SIZE);
        table[index] = 0;
        let expected = ErrorKind::Unusable.because(format!("the plug-in has a table whose `{name}` is null"));
        assert_eq!(load(table.as_ptr().cast()).err(), Some(expected));
    }
}

#[test]
fn each_null_entry_of_a_host_is_refused_by_name() {
    as_plugin(|host| {
        let names = "release address setting log helpers spawn allocate free allocation";
        for (index, name) in (2..HOST_TABLE_SIZE / 8).zip(names.split(' ')) {
            let mut table = resized(host, HOST_TABLE_SIZE);
            table[index] = 0;
            assert_eq!(check_under(table), (1, format!("the host has a table whose `{name}` is null")));
        }
        // SAFETY: null is checked.
        assert_eq!(failure(|error| unsafe { (TABLE.check)(ptr::null(), error) }), "the host has no table");
    });
}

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
