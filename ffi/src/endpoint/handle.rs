use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;

use tfwire::{Bytes, Options, Request};
use tfwire_collectives::Node;

use super::{tfwire_peer, tfwire_request};
use crate::runtime::runtime;
use crate::types::{
    Context, borrow, c_string, free, guard, into_handle, null, optional_text, output, text, tfwire_bytes,
    tfwire_status,
};

/// Serves tensors to the holders of its ticket, and fetches them from other endpoints.
pub struct tfwire_endpoint {
    pub(crate) node: Arc<Node>,
    ticket: CString,
    member: CString,
}

impl Drop for tfwire_endpoint {
    /// Its groups may outlive it.
    fn drop(&mut self) {
        self.node.directory().endpoint().close();
    }
}

/// Takes a peer's request for `key`, which is valid during the call.
///
/// Answer it exactly once, now or later, with `tfwire_request_reply` or `tfwire_request_fail`.
/// Keys that start with "tfwire/" are reserved.
pub type tfwire_serve =
    Option<unsafe extern "C" fn(context: *mut c_void, request: *mut tfwire_request, key: tfwire_bytes)>;

/// Opens an endpoint.
///
/// `name` is for errors and logs. `host` is the name or address by which peers know this machine.
/// `transport` is the only one to use, or null for the best towards each peer. `TFWIRE_NO_ROUTE`
/// says that tfwire is switched off, or that `transport` is null and `host` cannot be listened on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_open(
    name: *const c_char,
    host: *const c_char,
    transport: *const c_char,
    serve: tfwire_serve,
    context: *mut c_void,
    endpoint: *mut *mut tfwire_endpoint,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes strings and a place for the result, or null.
        let (mut options, transport, out) = unsafe {
            let options = Options::new(text(name, "name")?, text(host, "host")?);
            (options, optional_text(transport, "transport")?, output(endpoint, "endpoint")?)
        };
        if let Some(transport) = transport {
            options = options.transport(transport);
        }
        let (serve, context) = (serve.ok_or_else(|| null("serve"))?, Context::new(context));
        let node = Node::open(runtime()?, options, move |request: Request| {
            // The callee may answer, and so free the request, before it is done with the key.
            let key = Bytes::clone(request.key());
            // SAFETY: the caller vouches for its callback.
            unsafe { serve(context.get(), into_handle(tfwire_request(request)), tfwire_bytes::lend(&key)) }
        })?;
        let ticket = c_string(&node.directory().endpoint().ticket().to_string());
        let member = c_string(&node.member().to_string());
        out.write(into_handle(tfwire_endpoint { node, ticket, member }));
        Ok(())
    })
}

/// Gives the text that a peer needs to connect. It holds the token, and lasts as long as the endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_ticket(
    endpoint: *const tfwire_endpoint,
    ticket: *mut *const c_char,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (endpoint, out) = unsafe { (borrow(endpoint, "endpoint")?, output(ticket, "ticket")?) };
        out.write(endpoint.ticket.as_ptr());
        Ok(())
    })
}

/// Gives the line that stands for the endpoint in `tfwire_group_form`. It holds the ticket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_member(
    endpoint: *const tfwire_endpoint,
    member: *mut *const c_char,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (endpoint, out) = unsafe { (borrow(endpoint, "endpoint")?, output(member, "member")?) };
        out.write(endpoint.member.as_ptr());
        Ok(())
    })
}

/// Starts to connect to the endpoint behind `ticket`, and remembers it as `alias`.
///
/// Fetches wait until the connection stands. A null ticket says that the peer runs without tfwire:
/// the status is then `TFWIRE_NO_ROUTE` or, if a transport was named, `TFWIRE_FAILED_PRECONDITION`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_connect(
    endpoint: *const tfwire_endpoint,
    alias: *const c_char,
    ticket: *const c_char,
    peer: *mut *mut tfwire_peer,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, strings and a place for the result, or null.
        let (endpoint, alias, ticket, out) = unsafe {
            (
                borrow(endpoint, "endpoint")?,
                text(alias, "alias")?,
                optional_text(ticket, "ticket")?,
                output(peer, "peer")?,
            )
        };
        let ticket = ticket.map(str::parse).transpose()?;
        out.write(into_handle(tfwire_peer(endpoint.node.directory().introduce(alias, ticket.as_ref())?)));
        Ok(())
    })
}

/// Finds the peer that was connected as `alias`.
///
/// `TFWIRE_NOT_FOUND` says that there is none, or that it is lost: get its ticket and connect.
/// `TFWIRE_NO_ROUTE` says that it is known to be out of tfwire's reach.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_find(
    endpoint: *const tfwire_endpoint,
    alias: *const c_char,
    peer: *mut *mut tfwire_peer,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, a string and a place for the result, or null.
        let (endpoint, alias, out) =
            unsafe { (borrow(endpoint, "endpoint")?, text(alias, "alias")?, output(peer, "peer")?) };
        out.write(into_handle(tfwire_peer(endpoint.node.directory().find(alias)?)));
        Ok(())
    })
}

/// Gives how long to wait for the ticket of a peer that is not found, or 0 for no limit.
///
/// One that was never reached may just be busy. One that was lost may be frozen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_patience(
    endpoint: *const tfwire_endpoint,
    alias: *const c_char,
    timeout_ms: *mut u64,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, a string and a place for the result, or null.
        let (endpoint, alias, out) = unsafe {
            (borrow(endpoint, "endpoint")?, text(alias, "alias")?, output(timeout_ms, "timeout_ms")?)
        };
        out.write(endpoint.node.directory().patience(alias).map_or(0, |it| it.as_millis() as u64));
        Ok(())
    })
}

/// Closes and frees an endpoint, which may be null.
///
/// Its fetches complete with `TFWIRE_ABORTED` and its replies are released. It waits for that, except
/// inside one of the endpoint's callbacks. Its peers, requests and buffers stay safe to use and free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_free(endpoint: *mut tfwire_endpoint) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(endpoint) }
}
