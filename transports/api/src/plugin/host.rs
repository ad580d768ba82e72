//! A [`Host`] as a table, and a table as a `Host`.

use std::ffi::c_void;
use std::net::{IpAddr, Ipv4Addr};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::call::{self, Foreign, checked, contain, into_handle, report, text};
use super::table::{Bytes, Closure, Header, HostTable, Sink, Status};
use crate::{Allocation, Host, Level, Result, Segment};

impl HostTable {
    /// A table that keeps `host` alive until it is released.
    pub(super) fn new(host: Arc<dyn Host>) -> Self {
        Self {
            header: Header::of::<Self>(),
            context: into_handle(host),
            release: call::free::<Arc<dyn Host>>,
            address,
            setting,
            log,
            helpers,
            spawn,
            allocate,
            free,
            allocation,
        }
    }
}

/// # Safety
/// `context` is that of a table from [`HostTable::new`], not released yet.
unsafe fn host<'a>(context: *mut c_void) -> &'a dyn Host {
    // SAFETY: by the caller.
    unsafe { &**context.cast::<Arc<dyn Host>>() }
}

unsafe extern "C" fn address(context: *mut c_void, address: Sink) {
    // SAFETY: the plug-in passes its table's context and a live sink.
    contain(|| unsafe { address.put(&host(context).address().to_string()) });
}

unsafe extern "C" fn setting(context: *mut c_void, name: Bytes, value: Sink) {
    // SAFETY: the plug-in passes its table's context, lent bytes and a live sink.
    contain(|| unsafe { value.put(&host(context).setting(&name.to_text()).unwrap_or_default()) });
}

unsafe extern "C" fn log(context: *mut c_void, level: Level, message: Bytes) {
    // SAFETY: the plug-in passes its table's context and lent bytes.
    contain(|| unsafe { host(context).log(level, &message.to_text()) });
}

unsafe extern "C" fn helpers(context: *mut c_void) -> usize {
    // SAFETY: the plug-in passes its table's context.
    contain(|| unsafe { host(context) }.helpers())
}

unsafe extern "C" fn spawn(context: *mut c_void, job: Closure) {
    // SAFETY: the plug-in passes its table's context, and gives the job away.
    let (host, job) = unsafe { (host(context), Foreign::new(job)) };
    contain(|| host.spawn(Box::new(move || job.call())));
}

unsafe extern "C" fn allocate(context: *mut c_void, len: usize, memory: *mut Segment, error: Sink) -> Status {
    // SAFETY: the plug-in passes its table's context, a place for the result and a live sink.
    unsafe { report(error, || host(context).allocate(len).map(|taken| memory.write(taken))) }
}

unsafe extern "C" fn free(context: *mut c_void, memory: Segment) {
    // SAFETY: the plug-in passes its table's context, and memory from `allocate`.
    contain(|| unsafe { host(context).free(memory) });
}

unsafe extern "C" fn allocation(context: *mut c_void, memory: Segment, found: *mut Allocation) -> bool {
    // SAFETY: the plug-in passes its table's context and a place for the result.
    contain(|| unsafe { host(context).allocation(memory).map(|it| found.write(it)).is_some() })
}

/// The host, as a plug-in sees it.
pub(super) struct ForeignHost(HostTable);

// SAFETY: the table stands for a `Host`, which is `Send` and `Sync`.
unsafe impl Send for ForeignHost {}
// SAFETY: as for `Send`.
unsafe impl Sync for ForeignHost {}

impl ForeignHost {
    /// # Safety
    /// `table` is a host's, and this takes over its release.
    pub(super) unsafe fn adopt(table: *const HostTable) -> Result<Arc<dyn Host>> {
        // SAFETY: every version starts with the header.
        unsafe { table.cast::<Header>().read() }.check::<HostTable>("the host")?;
        // SAFETY: the header vouches for the rest.
        Ok(Arc::new(Self(unsafe { table.read() })))
    }
}

impl Drop for ForeignHost {
    fn drop(&mut self) {
        // SAFETY: this is the one release.
        unsafe { (self.0.release)(self.0.context) }
    }
}

impl Host for ForeignHost {
    fn address(&self) -> IpAddr {
        // SAFETY: the context is live until `drop`.
        let address = text(|sink| unsafe { (self.0.address)(self.0.context, sink) });
        address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    fn setting(&self, name: &str) -> Option<String> {
        // SAFETY: the context is live until `drop`.
        let value = text(|sink| unsafe { (self.0.setting)(self.0.context, Bytes::lend(name), sink) });
        (!value.is_empty()).then_some(value)
    }

    fn log(&self, level: Level, message: &str) {
        // SAFETY: the context is live until `drop`.
        unsafe { (self.0.log)(self.0.context, level, Bytes::lend(message)) }
    }

    fn helpers(&self) -> usize {
        // SAFETY: the context is live until `drop`.
        unsafe { (self.0.helpers)(self.0.context) }
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        let job = Mutex::new(Some(job));
        let once = Closure::new(move || {
            if let Some(job) = job.lock().ok().and_then(|mut job| job.take()) {
                job();
            }
        });
        // SAFETY: the context is live until `drop`.
        unsafe { (self.0.spawn)(self.0.context, once) }
    }

    fn allocate(&self, len: usize) -> Result<Segment> {
        let mut memory = Segment::host(ptr::null_mut(), 0);
        // SAFETY: the context is live until `drop`.
        checked(|error| unsafe { (self.0.allocate)(self.0.context, len, &mut memory, error) })?;
        Ok(memory)
    }

    unsafe fn free(&self, memory: Segment) {
        // SAFETY: the context is live until `drop`; the caller vouches for the memory.
        unsafe { (self.0.free)(self.0.context, memory) }
    }

    fn allocation(&self, memory: Segment) -> Option<Allocation> {
        let mut found = Allocation { id: 0, memory };
        // SAFETY: the context is live until `drop`.
        unsafe { (self.0.allocation)(self.0.context, memory, &mut found) }.then_some(found)
    }
}
