//! The host's side: a table as a [`Provider`].
//!
//! Every call here is sound because [`Plugin::new`] was promised a faithful table, and each handle
//! came from that table and is freed only by its `Drop`.

use std::ffi::c_void;
use std::net::TcpStream;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::task::Waker;
use std::{ptr, slice};

use super::call::{checked, collect, contain, decode, text};
use super::table::*;
use super::unchecked::borrow_mut;
use super::versions;
use crate::{
    Access, Allocation, Capabilities, Completion, Context, ErrorKind, Exposed, Host, Link, Op, OpId,
    Provider, Result, Segment, Setting, Side, Transport, Wait,
};

/// A provider on the other side of a [`PluginTable`].
pub struct Plugin {
    table: Arc<PluginTable>,
    name: String,
    settings: Vec<Setting>,
}

impl Plugin {
    /// Takes a table of this ABI version, from any release. One of another version, or with a null entry,
    /// is refused under the name `origin`.
    ///
    /// # Safety
    /// `table` is null, or what a plug-in's entry point returned. The plug-in is never unloaded.
    pub unsafe fn new(table: *const PluginTable, origin: &str) -> Result<Self> {
        // SAFETY: by the caller.
        let table = Arc::new(unsafe { versions::read(table, origin) }?);
        // SAFETY: see the module.
        let name = text(|name| unsafe { (table.name)(name) });
        let name = name.context(ErrorKind::Unusable, &format!("{origin} gives no name"))?;
        let settings =
            settings(&table).context(ErrorKind::Unusable, &format!("{origin} declares a bad setting"))?;
        Ok(Self { table, name, settings })
    }
}

fn settings(table: &PluginTable) -> Result<Vec<Setting>> {
    unsafe extern "C" fn declare(context: *mut c_void, name: Bytes, default: Bytes, help: Bytes) {
        // SAFETY: the text is lent for this call.
        let text = |bytes: Bytes, name| unsafe { bytes.to_text(name) }.map(Into::into);
        let setting = || {
            Ok(Setting {
                name: text(name, "`name`")?,
                default: text(default, "`fallback`")?,
                help: text(help, "`help`")?,
            })
        };
        contain("declare", || {
            // SAFETY: the context is `settings` below.
            unsafe { borrow_mut::<Vec<Result<Setting>>>(context.cast(), "`context`") }?.push(setting());
            Ok(())
        });
    }
    let mut settings = Vec::<Result<Setting>>::new();
    // SAFETY: see the module.
    unsafe { (table.settings)((&raw mut settings).cast(), declare) };
    settings.into_iter().collect()
}

impl Provider for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn settings(&self) -> Vec<Setting> {
        self.settings.clone()
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let mut handle = ptr::null_mut();
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.open)(&HostTable::new(host), &mut handle, error) })?;
        Ok(Box::new(ForeignTransport { table: self.table.clone(), handle }))
    }

    fn check(&self, host: Arc<dyn Host>) -> Result<()> {
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.check)(&HostTable::new(host), error) })
    }
}

struct ForeignTransport {
    table: Arc<PluginTable>,
    handle: *mut c_void,
}

// SAFETY: the handle stands for a `Transport`, which is `Send` and `Sync`.
unsafe impl Send for ForeignTransport {}
// SAFETY: as for `Send`.
unsafe impl Sync for ForeignTransport {}

impl Transport for ForeignTransport {
    fn link(&self, side: Side, waker: Waker) -> Result<Box<dyn Link>> {
        let (is_dialer, waker) = (side == Side::Dialer, Closure::new(move || waker.wake_by_ref()));
        let mut handle = ptr::null_mut();
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.link)(self.handle, is_dialer, waker, &mut handle, error) })?;
        Ok(Box::new(ForeignLink { table: self.table.clone(), handle }))
    }

    fn needs_socket(&self) -> bool {
        // SAFETY: see the module.
        unsafe { (self.table.needs_socket)(self.handle) }
    }

    fn forget(&self, allocation: Allocation) {
        // SAFETY: see the module.
        unsafe { (self.table.forget)(self.handle, allocation) }
    }
}

impl Drop for ForeignTransport {
    fn drop(&mut self) {
        // SAFETY: see the module.
        unsafe { (self.table.transport_free)(self.handle) }
    }
}

struct ForeignLink {
    table: Arc<PluginTable>,
    handle: *mut c_void,
}

// SAFETY: the handle stands for a `Link`, which is `Send`.
unsafe impl Send for ForeignLink {}

impl Link for ForeignLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        // SAFETY: see the module.
        let (result, offer) =
            collect(|offer| checked(|error| unsafe { (self.table.offer)(self.handle, offer, error) }));
        result.and(offer)
    }

    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> Result<()> {
        let socket = socket.map_or(-1, IntoRawFd::into_raw_fd);
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.connect)(self.handle, Bytes::lend(offer), socket, error) })
    }

    fn is_connected(&mut self) -> Result<bool> {
        let mut connected = false;
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.is_connected)(self.handle, &mut connected, error) })?;
        Ok(connected)
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities { max_len: Capabilities::MIN_LEN, ..Capabilities::MESSAGES };
        // SAFETY: see the module.
        unsafe { (self.table.capabilities)(self.handle, &mut capabilities) };
        capabilities
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        let (kind, segments, key, offset) = match &op {
            Op::Send(segments) => (OpKind::Send, *segments, &[][..], 0),
            Op::Recv(segments) => (OpKind::Recv, *segments, &[][..], 0),
            Op::Read { into, key, offset } => (OpKind::Read, slice::from_ref(into), *key, *offset),
            Op::Write { from, key, offset } => (OpKind::Write, slice::from_ref(from), *key, *offset),
        };
        let (segments, segment_count) = (segments.as_ptr(), segments.len());
        let op = RawOp { kind, segments, segment_count, key: Bytes::lend(key), offset };
        // SAFETY: see the module; the caller vouches for the memory.
        checked(|error| unsafe { (self.table.post)(self.handle, id, &op, error) })
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        unsafe extern "C" fn complete(
            context: *mut c_void,
            id: u64,
            len: usize,
            status: Status,
            text: Bytes,
        ) {
            contain("complete", || {
                // SAFETY: the context is `completions`, and the text is lent for this call.
                let (completions, message) = unsafe {
                    (borrow_mut::<Vec<Completion>>(context.cast(), "`context`")?, text.get("`message`"))
                };
                completions.push(Completion { id, result: decode(status, message).map(|()| len) });
                Ok(())
            });
        }
        let (context, mut moved) = (ptr::from_mut(completions).cast(), false);
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.progress)(self.handle, context, complete, &mut moved, error) })?;
        Ok(moved)
    }

    fn arm(&mut self) -> Result<Wait> {
        let mut wait = RawWait::from(Wait::Ready);
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.arm)(self.handle, &mut wait, error) })?;
        Ok(wait.into())
    }

    unsafe fn expose(&mut self, memory: Segment, access: Access) -> Result<Exposed> {
        let (expose, mut id) = (self.table.expose, 0);
        let (result, key) = collect(|key| {
            // SAFETY: see the module; the caller vouches for the memory.
            checked(|error| unsafe { expose(self.handle, memory, access, &mut id, key, error) })
        });
        result?;
        Ok(Exposed { id, key: key? })
    }

    fn withdraw(&mut self, id: u64) {
        // SAFETY: see the module.
        unsafe { (self.table.withdraw)(self.handle, id) }
    }

    fn close(&mut self) -> bool {
        // SAFETY: see the module.
        unsafe { (self.table.close)(self.handle) }
    }
}

impl Drop for ForeignLink {
    fn drop(&mut self) {
        // SAFETY: see the module.
        unsafe { (self.table.link_free)(self.handle) }
    }
}
