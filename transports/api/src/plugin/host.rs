//! A [`Host`] as a table, and a table as a `Host`.

use std::ffi::c_void;
use std::net::{IpAddr, Ipv4Addr};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::call::{self, ForeignClosure, checked, contain, into_handle, report, text};
use super::table::{Bytes, Closure, Header, HostTable, Sink, Status};
use super::unchecked::{Unchecked, borrow, entry2, entry3, entry4, output};
use super::versions;
use crate::{Allocation, Host, Level, Result, Segment};

impl HostTable {
    /// A table that keeps `host` alive until it is released.
    pub(super) fn new(host: Arc<dyn Host>) -> Self {
        Self {
            header: Header::of::<Self>(),
            context: into_handle(host),
            release: call::free::<Arc<dyn Host>>,
            address: entry2(address),
            setting: entry3(setting),
            log: entry3(log),
            helpers,
            spawn: entry2(spawn),
            allocate: entry4(allocate),
            free: entry2(free),
            allocation: entry3(allocation),
        }
    }
}

/// # Safety
/// `context` is null, or that of a table from [`HostTable::new`], not released yet.
unsafe fn host<'a>(context: *mut c_void) -> Result<&'a dyn Host> {
    // SAFETY: by the caller.
    Ok(&**unsafe { borrow::<Arc<dyn Host>>(context.cast(), "`context`") }?)
}

/// Runs the function `entry`, which cannot fail. A bad argument is logged, and gives the default.
///
/// # Safety
/// As for [`host`].
unsafe fn serve<T: Default>(
    entry: &str,
    context: *mut c_void,
    body: impl FnOnce(&dyn Host) -> Result<T>,
) -> T {
    contain(entry, || {
        // SAFETY: by the caller.
        let host = unsafe { host(context) }?;
        Ok(body(host).unwrap_or_else(|error| {
            host.log(Level::Warn, &format!("a plug-in's call of `{entry}` is ignored: {error}"));
            T::default()
        }))
    })
}

unsafe extern "C" fn address(context: *mut c_void, address: Unchecked<Sink>) {
    // SAFETY: the plug-in passes its table's context and a live sink.
    unsafe {
        serve("address", context, |host| {
            address.get()?.put(&host.address().to_string());
            Ok(())
        })
    }
}

unsafe extern "C" fn setting(context: *mut c_void, name: Bytes, value: Unchecked<Sink>) {
    // SAFETY: the plug-in passes its table's context, lent bytes and a live sink.
    unsafe {
        serve("setting", context, |host| {
            value.get()?.put(&host.setting(&name.to_text("`name`")?).unwrap_or_default());
            Ok(())
        })
    }
}

unsafe extern "C" fn log(context: *mut c_void, level: Unchecked<Level>, message: Bytes) {
    // SAFETY: the plug-in passes its table's context and lent bytes.
    unsafe {
        serve("log", context, |host| {
            let message = message.to_text("`message`")?;
            match level.get() {
                Ok(level) => host.log(level, &message),
                Err(error) => host.log(Level::Warn, &format!("{message} ({error})")),
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn helpers(context: *mut c_void) -> usize {
    // SAFETY: the plug-in passes its table's context.
    unsafe { serve("helpers", context, |host| Ok(host.helpers())) }
}

unsafe extern "C" fn spawn(context: *mut c_void, job: Unchecked<Closure>) {
    // SAFETY: the plug-in passes its table's context, and gives the job away.
    unsafe {
        serve("spawn", context, |host| {
            let job = ForeignClosure::new(job.get()?);
            host.spawn(Box::new(move || job.call()));
            Ok(())
        })
    }
}

unsafe extern "C" fn allocate(
    context: *mut c_void,
    len: usize,
    memory: *mut Segment,
    error: Unchecked<Sink>,
) -> Status {
    // SAFETY: the plug-in passes its table's context, a place for the result and a live sink.
    unsafe {
        report(error, || {
            let memory = output(memory, "`memory`")?;
            memory.write(host(context)?.allocate(len)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn free(context: *mut c_void, memory: Unchecked<Segment>) {
    // SAFETY: the plug-in passes its table's context, and memory from `allocate`.
    unsafe {
        serve("free", context, |host| {
            host.free(memory.get()?);
            Ok(())
        })
    }
}

unsafe extern "C" fn allocation(
    context: *mut c_void,
    memory: Unchecked<Segment>,
    found: *mut Allocation,
) -> bool {
    // SAFETY: the plug-in passes its table's context and a place for the result.
    unsafe {
        serve("allocation", context, |host| {
            let found = output(found, "`found`")?;
            let Some(allocation) = host.allocation(memory.get()?) else { return Ok(false) };
            found.write(allocation);
            Ok(true)
        })
    }
}

/// The host, as a plug-in sees it.
pub(super) struct ForeignHost(HostTable);

// SAFETY: the table stands for a `Host`, which is `Send` and `Sync`.
unsafe impl Send for ForeignHost {}
// SAFETY: as for `Send`.
unsafe impl Sync for ForeignHost {}

impl ForeignHost {
    /// # Safety
    /// `table` is null or a host's, and this takes over its release.
    pub(super) unsafe fn adopt(table: *const HostTable) -> Result<Arc<dyn Host>> {
        // SAFETY: by the caller.
        Ok(Arc::new(Self(unsafe { versions::read(table, "the host") }?)))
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
        address.unwrap_or_default().parse().unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    fn setting(&self, name: &str) -> Option<String> {
        // SAFETY: the context is live until `drop`.
        let value = text(|sink| unsafe { (self.0.setting)(self.0.context, Bytes::lend(name), sink) });
        value.ok().filter(|value| !value.is_empty())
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
        let mut memory = Unchecked::new(Segment::host(ptr::null_mut(), 0));
        // SAFETY: the context is live until `drop`.
        checked(|error| unsafe { (self.0.allocate)(self.0.context, len, memory.as_mut_ptr(), error) })?;
        memory.get()
    }

    unsafe fn free(&self, memory: Segment) {
        // SAFETY: the context is live until `drop`; the caller vouches for the memory.
        unsafe { (self.0.free)(self.0.context, memory) }
    }

    fn allocation(&self, memory: Segment) -> Option<Allocation> {
        let mut found = Unchecked::new(Allocation { id: 0, memory });
        // SAFETY: the context is live until `drop`.
        if !unsafe { (self.0.allocation)(self.0.context, memory, found.as_mut_ptr()) } {
            return None;
        }
        match found.get() {
            Ok(found) => Some(found),
            Err(error) => {
                self.log(Level::Warn, &format!("the host's allocation is ignored: {error}"));
                None
            }
        }
    }
}
