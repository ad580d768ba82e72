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

mod bad_host;
mod bad_plugin;
mod loading;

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
