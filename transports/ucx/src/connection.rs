//! UCP endpoints, made through a listener.
//!
//! Connecting by worker address would need a datagram lane beside verbs, and would learn of a lost
//! peer only from a keep-alive.

use std::ffi::{CStr, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicI8, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::{mem, ptr};

use tfwire_api::{ErrorKind, Result};
use tfwire_ucx_sys::*;

use crate::context::check;
use crate::worker::{Request, Worker};

/// Waits for the one peer that a link serves. It must be dropped before its worker.
pub(crate) struct Listener {
    handle: ucp_listener_h,
    requests: Receiver<ucp_conn_request_h>,
    _inbox: Box<Sender<ucp_conn_request_h>>,
}

// SAFETY: it moves between threads together with its worker.
unsafe impl Send for Listener {}

impl Listener {
    pub(crate) fn bind(worker: &Worker, address: IpAddr) -> Result<Self> {
        unsafe extern "C" fn requested(request: ucp_conn_request_h, inbox: *mut c_void) {
            // SAFETY: the inbox outlives the listener.
            let _ = unsafe { &*inbox.cast::<Sender<ucp_conn_request_h>>() }.send(request);
        }

        let (inbox, requests) = mpsc::channel();
        let (inbox, raw) = (Box::new(inbox), RawAddress::from(SocketAddr::new(address, 0)));
        let params = ucp_listener_params_t {
            field_mask: (UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER).into(),
            sockaddr: raw.lend(),
            conn_handler: ucp_listener_conn_handler_t { cb: Some(requested), arg: argument(&*inbox) },
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the worker is live, and the parameters match their mask.
        let created = unsafe { ucp_listener_create(worker.handle(), &params, &mut handle) };
        check(created, ErrorKind::Unusable, &format!("listening on {address} with UCX"))?;
        Ok(Self { handle, requests, _inbox: inbox })
    }

    pub(crate) fn port(&self) -> Result<u16> {
        let field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR.into();
        let mut attributes = ucp_listener_attr_t { field_mask, ..Default::default() };
        // SAFETY: the listener is live.
        let queried = unsafe { ucp_listener_query(self.handle, &mut attributes) };
        check(queried, ErrorKind::Unusable, "asking for UCX's port")?;
        // SAFETY: the storage is large enough, and both versions of IP keep the port in one place.
        Ok(u16::from_be(unsafe { *(&raw const attributes.sockaddr).cast::<libc::sockaddr_in>() }.sin_port))
    }

    /// Accepts the request that carries `client_id`, if it has come, and rejects those before it.
    pub(crate) fn accept(&self, worker: &Worker, client_id: u64) -> Result<Option<Endpoint>> {
        for conn_request in self.requests.try_iter() {
            let field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID.into();
            let mut client = ucp_conn_request_attr_t { field_mask, ..Default::default() };
            // SAFETY: the request is live until it is accepted or rejected.
            if unsafe { ucp_conn_request_query(conn_request, &mut client) } == UCS_OK
                && client.client_id == client_id
            {
                let field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST.into();
                return Endpoint::new(
                    worker,
                    ucp_ep_params_t { field_mask, conn_request, ..Default::default() },
                )
                .map(Some);
            }
            self.reject(conn_request);
        }
        Ok(None)
    }

    fn reject(&self, request: ucp_conn_request_h) {
        // SAFETY: it came from this listener, and has had no answer.
        unsafe { ucp_listener_reject(self.handle, request) };
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        for request in self.requests.try_iter() {
            self.reject(request);
        }
        // SAFETY: the listener is live, and so is its worker.
        unsafe { ucp_listener_destroy(self.handle) }
    }
}

/// How to learn that earlier messages have left.
#[derive(Clone, Copy)]
pub(crate) enum Flush {
    /// UCX's own flush. On the tcp lane that is a put, and UCX 1.13 aborts the process if it reads the
    /// acknowledgement of a put after the connection was reset.
    Native,
    /// An empty, synchronous message with this tag, which the peer acknowledges by receiving it.
    Marker(u64),
}

/// A connection in peer-failure mode. It must be [closed](Self::close) before its worker is dropped.
pub(crate) struct Endpoint {
    handle: ucp_ep_h,
    failure: Box<AtomicI8>,
}

// SAFETY: it moves between threads together with its worker.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn dial(worker: &Worker, address: SocketAddr) -> Result<Self> {
        let raw = RawAddress::from(address);
        let params = ucp_ep_params_t {
            field_mask: (UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR).into(),
            flags: UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
            sockaddr: raw.lend(),
            ..Default::default()
        };
        Self::new(worker, params)
    }

    fn new(worker: &Worker, mut params: ucp_ep_params_t) -> Result<Self> {
        unsafe extern "C" fn failed(failure: *mut c_void, _endpoint: ucp_ep_h, status: ucs_status_t) {
            // SAFETY: UCX calls no handler of a closed endpoint.
            unsafe { &*failure.cast::<AtomicI8>() }.store(status, Ordering::Relaxed);
        }

        let failure = Box::new(AtomicI8::new(UCS_OK));
        params.field_mask |= u64::from(UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER);
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = ucp_err_handler_t { cb: Some(failed), arg: argument(&*failure) };
        let mut handle = ptr::null_mut();
        // SAFETY: the worker is live, and the parameters match their mask.
        let created = unsafe { ucp_ep_create(worker.handle(), &params, &mut handle) };
        check(created, ErrorKind::Unreachable, "creating a UCX endpoint")?;
        Ok(Self { handle, failure })
    }

    pub(crate) fn handle(&self) -> ucp_ep_h {
        self.handle
    }

    /// Fails, with an error of `kind`, once UCX has reported the peer as failed.
    pub(crate) fn check(&self, kind: ErrorKind) -> Result<()> {
        check(self.failure.load(Ordering::Relaxed), kind, "the UCX connection failed")
    }

    /// A request that completes when the lanes are connected, and UCX has transmitted all that was sent.
    pub(crate) fn flush(&self, method: Flush, kind: ErrorKind) -> Result<Option<Request>> {
        let params = ucp_request_param_t::default();
        // SAFETY: the endpoint is live, and a message of no bytes touches no memory.
        unsafe {
            let returned = match method {
                Flush::Native => ucp_ep_flush_nbx(self.handle, &params),
                Flush::Marker(tag) => ucp_tag_send_sync_nbx(self.handle, ptr::null(), 0, tag, &params),
            };
            Request::new(returned, kind, "flushing")
        }
    }

    /// The lanes that UCX chose, such as `tcp/lo`. Version 1.13 has no query for them, so its printout is
    /// parsed.
    pub(crate) fn lanes(&self) -> Vec<String> {
        let (mut text, mut len) = (ptr::null_mut(), 0);
        // SAFETY: closing the stream leaves a terminated string, which is ours to free.
        let printed = unsafe {
            let stream = libc::open_memstream(&mut text, &mut len);
            if stream.is_null() {
                return Vec::new();
            }
            ucp_ep_print_info(self.handle, stream.cast());
            libc::fclose(stream);
            let printed = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            printed
        };
        printed.lines().filter_map(lane_in).map(str::to_owned).collect()
    }

    /// Fails everything in flight, and tells the peer.
    pub(crate) fn close(self) -> Option<Request> {
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is live, and is not used again, even if this fails.
        unsafe { Request::new(ucp_ep_close_nbx(self.handle, &params), ErrorKind::Broken, "closing") }.ok()?
    }
}

/// Reads a line such as `# lane[1]:  2:sysv/memory.0 md[2] -> …`.
fn lane_in(line: &str) -> Option<&str> {
    let resource = line.split_once("lane[")?.1.split_whitespace().nth(1)?;
    Some(resource.split_once(':')?.1.rsplit_once('.')?.0)
}

fn argument<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

enum RawAddress {
    V4(libc::sockaddr_in),
    V6(libc::sockaddr_in6),
}

impl From<SocketAddr> for RawAddress {
    fn from(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self::V4(libc::sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: address.port().to_be(),
                sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) },
                sin_zero: [0; 8],
            }),
            SocketAddr::V6(address) => Self::V6(libc::sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: address.port().to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                sin6_scope_id: address.scope_id(),
            }),
        }
    }
}

impl RawAddress {
    fn lend(&self) -> ucs_sock_addr_t {
        let (address, len) = match self {
            Self::V4(address) => (argument(address), mem::size_of_val(address)),
            Self::V6(address) => (argument(address), mem::size_of_val(address)),
        };
        ucs_sock_addr_t { addr: address.cast(), addrlen: len as _ }
    }
}
