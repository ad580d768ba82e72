//! A VE process, and the one queue of requests that it serves in order.

use std::ffi::CStr;

use tfwire_api::{ErrorKind, Result, Segment};

use super::library::{Handle, Library};
use super::status::{check, failed};
use crate::settings::Node;

const INVALID_REQUEST: u64 = u64::MAX;
const NO_MEMORY: i32 = -1;

/// It stays on the thread that created it, since AVEO does not promise to be thread-safe.
pub(crate) struct VeProcess {
    pub(super) library: Library,
    pub(super) handle: Handle,
    context: Handle,
}

/// A read or a write in the queue.
#[must_use = "AVEO uses the host's memory until the request has been waited for"]
pub(crate) struct Request {
    id: u64,
    call: &'static str,
}

impl VeProcess {
    pub(crate) fn start(library: Library, node: Node, veorun: Option<&CStr>) -> Result<Self> {
        let functions = library.functions;
        // SAFETY: any node may be asked for, and the path is a C string.
        let handle = unsafe {
            match veorun {
                Some(path) => (functions.veo_proc_create_static)(node.index, path.as_ptr()),
                None => (functions.veo_proc_create)(node.index),
            }
        };
        if handle.is_null() {
            library.find_card(node)?;
            return Err(ErrorKind::Unusable.because(format!(
                "{library} cannot start a process on Vector Engine {}; check that VEOS runs, and that \
                 AVEO has its 16 huge pages (sysctl vm.nr_hugepages)",
                node.number
            )));
        }
        // SAFETY: the handle is alive. The first context is the process's own, and ends with it.
        let process = Self { library, handle, context: unsafe { (functions.veo_context_open)(handle) } };
        if process.context.is_null() {
            return Err(ErrorKind::Unusable.because(format!("{library} cannot open a context")));
        }
        Ok(process)
    }

    /// The address of `len` new bytes, unless the card is full.
    pub(crate) fn allocate(&self, len: usize) -> Result<Option<u64>> {
        let mut address = 0;
        // SAFETY: the handle is alive, and the output pointer is valid.
        match unsafe { (self.library.functions.veo_alloc_mem)(self.handle, &mut address, len) } {
            NO_MEMORY => Ok(None),
            code => check("veo_alloc_mem", code).map(|()| Some(address)),
        }
    }

    pub(crate) fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the handle is alive, and no memory of the host's is involved.
        check("veo_free_mem", unsafe { (self.library.functions.veo_free_mem)(self.handle, address) })
    }

    /// # Safety
    /// `to` is writable host memory, and is left alone until the request has been waited for.
    pub(crate) unsafe fn read(&self, from: u64, to: Segment) -> Result<Request> {
        // SAFETY: by the caller.
        let id = unsafe { (self.library.functions.veo_async_read_mem)(self.context, to.data, from, to.len) };
        Request::new(id, "veo_async_read_mem")
    }

    /// # Safety
    /// `from` is host memory that stays as it is until the request has been waited for.
    pub(crate) unsafe fn write(&self, from: Segment, to: u64) -> Result<Request> {
        // SAFETY: by the caller.
        let id =
            unsafe { (self.library.functions.veo_async_write_mem)(self.context, to, from.data, from.len) };
        Request::new(id, "veo_async_write_mem")
    }

    pub(crate) fn wait(&self, request: Request) -> Result<()> {
        // SAFETY: the context is alive, the id is not spent, and the output pointer is valid.
        let state =
            unsafe { (self.library.functions.veo_call_wait_result)(self.context, request.id, &mut 0) };
        match state {
            1 => Err(failed(request.call, "the VE process took an exception")),
            2 => Err(failed(request.call, "the VE process reports an error, or has ended")),
            state => check(request.call, state),
        }
    }
}

impl Drop for VeProcess {
    fn drop(&mut self) {
        // SAFETY: the handle is alive, and is not used again.
        unsafe { (self.library.functions.veo_proc_destroy)(self.handle) };
    }
}

impl Request {
    fn new(id: u64, call: &'static str) -> Result<Self> {
        if id == INVALID_REQUEST {
            Err(failed(call, "the VE process takes no requests"))
        } else {
            Ok(Self { id, call })
        }
    }
}
