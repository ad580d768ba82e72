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

use super::call::{checked, collect, decode, text};
use super::table::*;
use crate::{
    Access, Allocation, Capabilities, Completion, ErrorKind, Exposed, Host, Link, Op, OpId, Provider, Result,
    Segment, Setting, Side, Transport, Wait,
};

/// A provider on the other side of a [`PluginTable`].
pub struct Plugin {
    table: &'static PluginTable,
    name: String,
}

impl Plugin {
    /// Takes a table of this ABI version. Any other is refused, under the name `origin`.
    ///
    /// # Safety
    /// `table` is null, or what a plug-in's entry point returned. The plug-in is never unloaded.
    pub unsafe fn new(table: *const PluginTable, origin: &str) -> Result<Self> {
        // SAFETY: every version starts with the header.
        let header = unsafe { table.cast::<Header>().as_ref() };
        let header = header.ok_or_else(|| ErrorKind::Unusable.because(format!("{origin} has no table")))?;
        header.check::<PluginTable>(origin)?;
        // SAFETY: the header vouches for the rest.
        let table = unsafe { &*table };
        // SAFETY: see the module.
        Ok(Self { table, name: text(|name| unsafe { (table.name)(name) }) })
    }
}

impl Provider for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn settings(&self) -> Vec<Setting> {
        unsafe extern "C" fn declare(context: *mut c_void, name: Bytes, default: Bytes, help: Bytes) {
            // SAFETY: the context is `settings` below, and the text is lent for this call.
            unsafe {
                let [name, default, help] = [name, default, help].map(|text| text.to_text().into());
                (*context.cast::<Vec<Setting>>()).push(Setting { name, default, help });
            }
        }
        let mut settings = Vec::new();
        // SAFETY: see the module.
        unsafe { (self.table.settings)((&raw mut settings).cast(), declare) };
        settings
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        let mut handle = ptr::null_mut();
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.open)(&HostTable::new(host), &mut handle, error) })?;
        Ok(Box::new(ForeignTransport { table: self.table, handle }))
    }

    fn check(&self, host: Arc<dyn Host>) -> Result<()> {
        // SAFETY: see the module.
        checked(|error| unsafe { (self.table.check)(&HostTable::new(host), error) })
    }
}

struct ForeignTransport {
    table: &'static PluginTable,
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
        Ok(Box::new(ForeignLink { table: self.table, handle }))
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
    table: &'static PluginTable,
    handle: *mut c_void,
}

// SAFETY: the handle stands for a `Link`, which is `Send`.
unsafe impl Send for ForeignLink {}

impl Link for ForeignLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        // SAFETY: see the module.
        let (result, offer) =
            collect(|offer| checked(|error| unsafe { (self.table.offer)(self.handle, offer, error) }));
        result.map(|()| offer)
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
            // SAFETY: the context is `completions`, and the text is lent for this call.
            unsafe {
                let result = decode(status, text.get()).map(|()| len);
                (*context.cast::<Vec<Completion>>()).push(Completion { id, result });
            }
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
        result.map(|()| Exposed { id, key })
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
