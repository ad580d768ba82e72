//! The plug-in's side: a [`Provider`] as a table.
//!
//! Every function here relies on the host to pass null or live handles from this table, to use a link on
//! one thread at a time, and to keep the promises of the trait method that it stands for.

use std::ffi::c_void;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::sync::Arc;
use std::task::Waker;

use super::call::{ForeignClosure, contain, free, into_handle, report};
use super::host::ForeignHost;
use super::table::*;
use super::unchecked::*;
use crate::{
    Access, Allocation, Capabilities, Completion, Error, ErrorKind, Link, MAX_SEGMENTS, Op, Provider, Result,
    Segment, Side, Transport,
};

struct Exported {
    link: Box<dyn Link>,
    completions: Vec<Completion>,
}

impl PluginTable {
    /// The table of a provider.
    pub const fn of<P: Provider + Default>() -> Self {
        Self {
            header: Header::of::<Self>(),
            name: entry1(name::<P>),
            settings: entry2(settings::<P>),
            check: entry2(check::<P>),
            open: entry3(open::<P>),
            transport_free: free::<Box<dyn Transport>>,
            needs_socket,
            forget: entry2(forget),
            link: entry5(new_link),
            link_free: free::<Exported>,
            offer: entry3(offer),
            connect: entry4(connect),
            is_connected: entry3(is_connected),
            capabilities,
            post: entry4(post),
            progress: entry5(progress),
            arm: entry3(arm),
            expose: entry6(expose),
            withdraw,
            close,
        }
    }
}

unsafe fn transport<'a>(handle: *mut c_void) -> Result<&'a dyn Transport> {
    // SAFETY: `open` made the handle.
    Ok(&**unsafe { borrow::<Box<dyn Transport>>(handle.cast(), "`transport`") }?)
}

unsafe fn exported<'a>(handle: *mut c_void) -> Result<&'a mut Exported> {
    // SAFETY: `new_link` made the handle.
    unsafe { borrow_mut(handle.cast(), "`link`") }
}

unsafe fn link<'a>(handle: *mut c_void) -> Result<&'a mut dyn Link> {
    // SAFETY: see the module.
    Ok(&mut *unsafe { exported(handle) }?.link)
}

unsafe extern "C" fn name<P: Provider + Default>(name: Unchecked<Sink>) {
    contain("name", || {
        // SAFETY: see the module.
        unsafe { name.get()?.put(P::default().name()) };
        Ok(())
    });
}

unsafe extern "C" fn settings<P: Provider + Default>(context: *mut c_void, declare: Unchecked<Declare>) {
    contain("settings", || {
        let declare = declare.get()?;
        for setting in P::default().settings() {
            let [name, default, help] = [&*setting.name, &*setting.default, &*setting.help].map(Bytes::lend);
            // SAFETY: see the module.
            unsafe { declare(context, name, default, help) };
        }
        Ok(())
    });
}

unsafe extern "C" fn check<P: Provider + Default>(host: *const HostTable, error: Unchecked<Sink>) -> Status {
    // SAFETY: see the module.
    unsafe { report(error, || P::default().check(ForeignHost::adopt(host)?)) }
}

unsafe extern "C" fn open<P: Provider + Default>(
    host: *const HostTable,
    handle: *mut *mut c_void,
    error: Unchecked<Sink>,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            let (host, handle) = (ForeignHost::adopt(host)?, output(handle, "`transport`")?);
            handle.write(into_handle(P::default().open(host)?));
            Ok(())
        })
    }
}

unsafe extern "C" fn needs_socket(handle: *mut c_void) -> bool {
    // SAFETY: see the module.
    contain("needs_socket", || Ok(unsafe { transport(handle) }?.needs_socket()))
}

unsafe extern "C" fn forget(handle: *mut c_void, allocation: Unchecked<Allocation>) {
    contain("forget", || {
        // SAFETY: see the module.
        unsafe { transport(handle) }?.forget(allocation.get()?);
        Ok(())
    });
}

unsafe extern "C" fn new_link(
    handle: *mut c_void,
    is_dialer: bool,
    waker: Unchecked<Closure>,
    made: *mut *mut c_void,
    error: Unchecked<Sink>,
) -> Status {
    let side = if is_dialer { Side::Dialer } else { Side::Listener };
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            let waker = Waker::from(Arc::new(ForeignClosure::new(waker.get()?)));
            let made = output(made, "`link`")?;
            let link = transport(handle)?.link(side, waker)?;
            made.write(into_handle(Exported { link, completions: Vec::new() }));
            Ok(())
        })
    }
}

unsafe extern "C" fn offer(handle: *mut c_void, offer: Unchecked<Sink>, error: Unchecked<Sink>) -> Status {
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            offer.get()?.put(&link(handle)?.offer()?);
            Ok(())
        })
    }
}

unsafe extern "C" fn connect(
    handle: *mut c_void,
    offer: Bytes,
    socket: i32,
    error: Unchecked<Sink>,
) -> Status {
    // SAFETY: see the module; the host gives the descriptor away.
    unsafe {
        let socket = (socket >= 0).then(|| TcpStream::from_raw_fd(socket));
        report(error, || link(handle)?.connect(offer.get("`offer`")?, socket))
    }
}

unsafe extern "C" fn is_connected(
    handle: *mut c_void,
    connected: *mut bool,
    error: Unchecked<Sink>,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            output(connected, "`connected`")?.write(link(handle)?.is_connected()?);
            Ok(())
        })
    }
}

unsafe extern "C" fn capabilities(handle: *mut c_void, capabilities: *mut Capabilities) {
    contain("capabilities", || {
        // SAFETY: see the module.
        unsafe { output(capabilities, "`capabilities`")?.write(link(handle)?.capabilities()) };
        Ok(())
    });
}

unsafe extern "C" fn post(handle: *mut c_void, id: u64, op: *const RawOp, error: Unchecked<Sink>) -> Status {
    // SAFETY: see the module.
    unsafe { report(error, || link(handle)?.post(id, read_op(op)?)) }
}

/// # Safety
/// `op` is null, or it, its list and its key are lent for `'a`.
unsafe fn read_op<'a>(op: *const RawOp) -> Result<Op<'a>> {
    // SAFETY: by the caller.
    let RawOp { kind, segments, segment_count, key, offset } = unsafe { read(op, "`op`") }?;
    if segment_count > MAX_SEGMENTS {
        let problem = format!("an operation has {segment_count} segments, and the most is {MAX_SEGMENTS}");
        return Err(ErrorKind::Broken.because(problem));
    }
    // SAFETY: by the caller.
    let (segments, key) = unsafe { (array(segments, segment_count, "`segments`")?, key.get("`key`")?) };
    match (kind, segments) {
        (OpKind::Send, _) => Ok(Op::Send(segments)),
        (OpKind::Recv, _) => Ok(Op::Recv(segments)),
        (OpKind::Read, &[into]) => Ok(Op::Read { into, key, offset }),
        (OpKind::Write, &[from]) => Ok(Op::Write { from, key, offset }),
        _ => {
            Err(ErrorKind::Broken.because(format!("a read or a write has one segment, not {segment_count}")))
        }
    }
}

unsafe extern "C" fn progress(
    handle: *mut c_void,
    context: *mut c_void,
    complete: Unchecked<Complete>,
    moved: *mut bool,
    error: Unchecked<Sink>,
) -> Status {
    let mut finished = None;
    // SAFETY: see the module.
    let status = unsafe {
        report(error, || {
            let Exported { link, completions } = exported(handle)?;
            let moved = output(moved, "`moved`")?;
            let (completions, _) = finished.insert((completions, complete.get()?));
            moved.write(link.progress(completions)?);
            Ok(())
        })
    };
    // Completions count even if an error or a panic has followed them.
    if let Some((completions, complete)) = finished {
        for Completion { id, result } in completions.drain(..) {
            let (len, status, message) = match &result {
                Ok(len) => (*len, 0, ""),
                Err(cause) => (0, cause.kind as Status, &*cause.message),
            };
            // SAFETY: see the module.
            unsafe { complete(context, id, len, status, Bytes::lend(message)) };
        }
    }
    status
}

unsafe extern "C" fn arm(handle: *mut c_void, wait: *mut RawWait, error: Unchecked<Sink>) -> Status {
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            output(wait, "`wait`")?.write(link(handle)?.arm()?.into());
            Ok(())
        })
    }
}

unsafe extern "C" fn expose(
    handle: *mut c_void,
    memory: Unchecked<Segment>,
    access: Unchecked<Access>,
    id: *mut u64,
    key: Unchecked<Sink>,
    error: Unchecked<Sink>,
) -> Status {
    // A later host may know more kinds. After a refusal it sends the bytes as messages.
    let refuse = |error: Error| ErrorKind::Refused.because(error.message);
    // SAFETY: see the module.
    unsafe {
        report(error, || {
            let (id, key) = (output(id, "`id`")?, key.get()?);
            let (memory, access) = (memory.get().map_err(refuse)?, access.get().map_err(refuse)?);
            let exposed = link(handle)?.expose(memory, access)?;
            id.write(exposed.id);
            key.put(&exposed.key);
            Ok(())
        })
    }
}

unsafe extern "C" fn withdraw(handle: *mut c_void, id: u64) {
    contain("withdraw", || {
        // SAFETY: see the module.
        unsafe { link(handle) }?.withdraw(id);
        Ok(())
    });
}

unsafe extern "C" fn close(handle: *mut c_void) -> bool {
    // SAFETY: see the module.
    contain("close", || Ok(unsafe { link(handle) }?.close()))
}
