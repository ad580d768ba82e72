//! The layout of the plug-in ABI. Each function does what the trait method of its name does.

use std::ffi::c_void;

use crate::{Access, Allocation, Capabilities, Level, Segment};

/// The version of both tables. It changes when anything changes other than by growing at the end.
pub const ABI_VERSION: u32 = 1;

/// Zero, or the number of an error kind: 1 unusable, 2 unreachable, 3 refused, 4 broken.
/// A function that fails writes its message to its last argument.
pub type Status = u32;

/// How a table starts, in every version.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Header {
    /// The ABI version that it was built for.
    pub version: u32,
    /// The size of the whole table in bytes.
    pub size: u32,
}

/// Bytes that are lent for the length of a call. Text is UTF-8 with no terminator.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Bytes {
    /// May be null if `len` is zero.
    pub data: *const u8,
    /// The length.
    pub len: usize,
}

/// Takes bytes from the callee, so that no allocation crosses the boundary.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sink {
    /// For `write`.
    pub context: *mut c_void,
    /// Appends bytes.
    pub write: unsafe extern "C" fn(context: *mut c_void, bytes: Bytes),
}

/// A function with its state. The receiver owns it, and may use it on any thread.
#[repr(C)]
pub struct Closure {
    /// For both functions.
    pub context: *mut c_void,
    /// Runs it: a job at most once, a waker any number of times.
    pub call: unsafe extern "C" fn(context: *mut c_void),
    /// Frees it, exactly once.
    pub release: unsafe extern "C" fn(context: *mut c_void),
}

/// The kinds of operation.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum OpKind {
    /// Sends `segments`.
    Send = 0,
    /// Receives into `segments`.
    Recv = 1,
    /// Reads from `key` at `offset` into the only segment.
    Read = 2,
    /// Writes the only segment to `key` at `offset`.
    Write = 3,
}

/// An operation. The list and the key are lent for the call, the memory until it completes.
#[repr(C)]
pub struct RawOp {
    /// What to do.
    pub kind: OpKind,
    /// Local memory.
    pub segments: *const Segment,
    /// The length of that list.
    pub segment_count: usize,
    /// The peer's key.
    pub key: Bytes,
    /// A position in the peer's exposed memory.
    pub offset: u64,
}

/// What to sleep on. With no descriptor and a negative timeout, the waker alone.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawWait {
    /// A descriptor, or -1.
    pub fd: i32,
    /// Wake when it can be read.
    pub readable: bool,
    /// Wake when it can be written.
    pub writable: bool,
    /// Without a descriptor: how long to sleep. Zero says that there is work already.
    pub timeout_us: i64,
}

/// Takes one completion: the bytes moved, or a status with its message.
pub type Complete =
    unsafe extern "C" fn(context: *mut c_void, id: u64, len: usize, status: Status, message: Bytes);

/// Takes one declared setting.
pub type Declare = unsafe extern "C" fn(context: *mut c_void, name: Bytes, fallback: Bytes, help: Bytes);

/// What the host does for a plug-in. The plug-in copies the table, and calls `release` once.
/// A later release may add entries behind these: use one only if `header.size` covers it.
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields mirror `Host`")]
pub struct HostTable {
    pub header: Header,
    pub context: *mut c_void,
    pub release: unsafe extern "C" fn(context: *mut c_void),
    /// Writes the address as text.
    pub address: unsafe extern "C" fn(context: *mut c_void, address: Sink),
    /// Writes nothing if the setting is unset.
    pub setting: unsafe extern "C" fn(context: *mut c_void, name: Bytes, value: Sink),
    pub log: unsafe extern "C" fn(context: *mut c_void, level: Level, message: Bytes),
    pub helpers: unsafe extern "C" fn(context: *mut c_void) -> usize,
    pub spawn: unsafe extern "C" fn(context: *mut c_void, job: Closure),
    pub allocate:
        unsafe extern "C" fn(context: *mut c_void, len: usize, memory: *mut Segment, error: Sink) -> Status,
    pub free: unsafe extern "C" fn(context: *mut c_void, memory: Segment),
    pub allocation:
        unsafe extern "C" fn(context: *mut c_void, memory: Segment, found: *mut Allocation) -> bool,
}

/// What a plug-in does. No function is null, and the table lives as long as the process.
/// A later release may add entries behind these, which a plug-in can leave out or set to null.
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields mirror `Provider`, `Transport` and `Link`")]
pub struct PluginTable {
    pub header: Header,
    pub name: unsafe extern "C" fn(name: Sink),
    pub settings: unsafe extern "C" fn(context: *mut c_void, declare: Declare),
    pub check: unsafe extern "C" fn(host: *const HostTable, error: Sink) -> Status,
    pub open:
        unsafe extern "C" fn(host: *const HostTable, transport: *mut *mut c_void, error: Sink) -> Status,

    pub transport_free: unsafe extern "C" fn(transport: *mut c_void),
    pub needs_socket: unsafe extern "C" fn(transport: *mut c_void) -> bool,
    pub forget: unsafe extern "C" fn(transport: *mut c_void, allocation: Allocation),
    pub link: unsafe extern "C" fn(
        transport: *mut c_void,
        is_dialer: bool,
        waker: Closure,
        link: *mut *mut c_void,
        error: Sink,
    ) -> Status,

    pub link_free: unsafe extern "C" fn(link: *mut c_void),
    pub offer: unsafe extern "C" fn(link: *mut c_void, offer: Sink, error: Sink) -> Status,
    /// `socket` is -1, or a descriptor that the plug-in now owns.
    pub connect: unsafe extern "C" fn(link: *mut c_void, offer: Bytes, socket: i32, error: Sink) -> Status,
    pub is_connected: unsafe extern "C" fn(link: *mut c_void, connected: *mut bool, error: Sink) -> Status,
    pub capabilities: unsafe extern "C" fn(link: *mut c_void, capabilities: *mut Capabilities),
    pub post: unsafe extern "C" fn(link: *mut c_void, id: u64, op: *const RawOp, error: Sink) -> Status,
    pub progress: unsafe extern "C" fn(
        link: *mut c_void,
        context: *mut c_void,
        complete: Complete,
        moved: *mut bool,
        error: Sink,
    ) -> Status,
    pub arm: unsafe extern "C" fn(link: *mut c_void, wait: *mut RawWait, error: Sink) -> Status,
    pub expose: unsafe extern "C" fn(
        link: *mut c_void,
        memory: Segment,
        access: Access,
        id: *mut u64,
        key: Sink,
        error: Sink,
    ) -> Status,
    pub withdraw: unsafe extern "C" fn(link: *mut c_void, id: u64),
    pub close: unsafe extern "C" fn(link: *mut c_void) -> bool,
}
