//! The plug-in's side: a [`Provider`] as a table.
//!
//! Every function here relies on the host to pass live handles from this table, to use a link on
//! one thread at a time, and to keep the promises of the trait method that it stands for.

use std::ffi::c_void;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::slice;
use std::sync::Arc;
use std::task::Waker;

use super::call::{Foreign, contain, free, into_handle, report};
use super::host::ForeignHost;
use super::table::*;
use crate::{Access, Allocation, Capabilities, Completion, Link, Op, Provider, Segment, Side, Transport};

struct Exported {
    link: Box<dyn Link>,
    completions: Vec<Completion>,
}

impl PluginTable {
    /// The table of a provider.
    pub const fn of<P: Provider + Default>() -> Self {
        Self {
            header: Header::of::<Self>(),
            name: name::<P>,
            settings: settings::<P>,
            check: check::<P>,
            open: open::<P>,
            transport_free: free::<Box<dyn Transport>>,
            needs_socket,
            forget,
            link: new_link,
            link_free: free::<Exported>,
            offer,
            connect,
            is_connected,
            capabilities,
            post,
            progress,
            arm,
            expose,
            withdraw,
            close,
        }
    }
}

unsafe fn transport<'a>(handle: *mut c_void) -> &'a dyn Transport {
    // SAFETY: `open` made the handle.
    unsafe { &**handle.cast::<Box<dyn Transport>>() }
}

unsafe fn link<'a>(handle: *mut c_void) -> &'a mut dyn Link {
    // SAFETY: `new_link` made the handle.
    unsafe { &mut *(*handle.cast::<Exported>()).link }
}

unsafe extern "C" fn name<P: Provider + Default>(name: Sink) {
    // SAFETY: see the module.
    contain(|| unsafe { name.put(P::default().name()) });
}

unsafe extern "C" fn settings<P: Provider + Default>(context: *mut c_void, declare: Declare) {
    for setting in contain(|| P::default().settings()) {
        let [name, default, help] = [&*setting.name, &*setting.default, &*setting.help].map(Bytes::lend);
        // SAFETY: see the module.
        unsafe { declare(context, name, default, help) };
    }
}

unsafe extern "C" fn check<P: Provider + Default>(host: *const HostTable, error: Sink) -> Status {
    // SAFETY: see the module.
    unsafe { report(error, || P::default().check(ForeignHost::adopt(host)?)) }
}

unsafe extern "C" fn open<P: Provider + Default>(
    host: *const HostTable,
    handle: *mut *mut c_void,
    error: Sink,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        report(error, || P::default().open(ForeignHost::adopt(host)?).map(|it| handle.write(into_handle(it))))
    }
}

unsafe extern "C" fn needs_socket(handle: *mut c_void) -> bool {
    // SAFETY: see the module.
    contain(|| unsafe { transport(handle) }.needs_socket())
}

unsafe extern "C" fn forget(handle: *mut c_void, allocation: Allocation) {
    // SAFETY: see the module.
    contain(|| unsafe { transport(handle) }.forget(allocation));
}

unsafe extern "C" fn new_link(
    handle: *mut c_void,
    is_dialer: bool,
    waker: Closure,
    made: *mut *mut c_void,
    error: Sink,
) -> Status {
    let side = if is_dialer { Side::Dialer } else { Side::Listener };
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            let link = transport(handle).link(side, Waker::from(Arc::new(Foreign::new(waker))))?;
            made.write(into_handle(Exported { link, completions: Vec::new() }));
            Ok(())
        })
    }
}

unsafe extern "C" fn offer(handle: *mut c_void, offer: Sink, error: Sink) -> Status {
    // SAFETY: see the module.
    unsafe { report(error, || link(handle).offer().map(|bytes| offer.put(&bytes))) }
}

unsafe extern "C" fn connect(handle: *mut c_void, offer: Bytes, socket: i32, error: Sink) -> Status {
    // SAFETY: see the module; the host gives the descriptor away.
    unsafe {
        let socket = (socket >= 0).then(|| TcpStream::from_raw_fd(socket));
        report(error, || link(handle).connect(offer.get(), socket))
    }
}

unsafe extern "C" fn is_connected(handle: *mut c_void, connected: *mut bool, error: Sink) -> Status {
    // SAFETY: see the module.
    unsafe { report(error, || link(handle).is_connected().map(|it| connected.write(it))) }
}

unsafe extern "C" fn capabilities(handle: *mut c_void, capabilities: *mut Capabilities) {
    // SAFETY: see the module.
    contain(|| unsafe { capabilities.write(link(handle).capabilities()) });
}

unsafe extern "C" fn post(handle: *mut c_void, id: u64, op: *const RawOp, error: Sink) -> Status {
    // SAFETY: see the module; the host lends the operation, its list and its key.
    unsafe {
        report(error, || {
            let RawOp { kind, segments, segment_count, key, offset } = op.read();
            let (segments, key) = (slice::from_raw_parts(segments, segment_count), key.get());
            let op = match kind {
                OpKind::Send => Op::Send(segments),
                OpKind::Recv => Op::Recv(segments),
                OpKind::Read => Op::Read { into: segments[0], key, offset },
                OpKind::Write => Op::Write { from: segments[0], key, offset },
            };
            link(handle).post(id, op)
        })
    }
}

unsafe extern "C" fn progress(
    handle: *mut c_void,
    context: *mut c_void,
    complete: Complete,
    moved: *mut bool,
    error: Sink,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        let Exported { link, completions } = &mut *handle.cast();
        let status = report(error, || link.progress(completions).map(|it| moved.write(it)));
        for Completion { id, result } in completions.drain(..) {
            match result {
                Ok(len) => complete(context, id, len, 0, Bytes::lend("")),
                Err(cause) => complete(context, id, 0, cause.kind as Status, Bytes::lend(&cause.message)),
            }
        }
        status
    }
}

unsafe extern "C" fn arm(handle: *mut c_void, wait: *mut RawWait, error: Sink) -> Status {
    // SAFETY: see the module.
    unsafe { report(error, || link(handle).arm().map(|it| wait.write(it.into()))) }
}

unsafe extern "C" fn expose(
    handle: *mut c_void,
    memory: Segment,
    access: Access,
    id: *mut u64,
    key: Sink,
    error: Sink,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            let exposed = link(handle).expose(memory, access)?;
            id.write(exposed.id);
            key.put(&exposed.key);
            Ok(())
        })
    }
}

unsafe extern "C" fn withdraw(handle: *mut c_void, id: u64) {
    // SAFETY: see the module.
    contain(|| unsafe { link(handle) }.withdraw(id));
}

unsafe extern "C" fn close(handle: *mut c_void) -> bool {
    // SAFETY: see the module.
    contain(|| unsafe { link(handle) }.close())
}
