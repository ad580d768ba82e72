use std::ffi::{CString, c_char, c_void};

use tfwire::{Endpoint, Options};
use tfwire_streams::service::{self, Client};

use crate::endpoint::{handler, tfwire_answered, tfwire_asked, with_received};
use crate::runtime::runtime;
use crate::types::{
    borrow, c_string, free, guard, into_handle, null, output, text, tfwire_bytes, tfwire_status,
};

/// Answers the calls of those that hold its ticket, each with any number of tensors.
pub struct tfwire_service {
    endpoint: Endpoint,
    ticket: CString,
}

/// Calls one service.
pub struct tfwire_client(Client);

/// Opens a service as `tfwire_endpoint_open` does an endpoint. A `port` of 0 leaves it to the settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_service_open(
    name: *const c_char,
    host: *const c_char,
    port: u16,
    asked: tfwire_asked,
    context: *mut c_void,
    service: *mut *mut tfwire_service,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes strings and a place for the result, or null.
        let (options, out) =
            unsafe { (Options::new(text(name, "name")?, text(host, "host")?), output(service, "service")?) };
        let options = if port == 0 { options } else { options.standalone(port) };
        let endpoint = service::open(runtime()?, options, handler(asked, context)?)?;
        let ticket = c_string(&endpoint.ticket().to_string());
        out.write(into_handle(tfwire_service { endpoint, ticket }));
        Ok(())
    })
}

/// Gives the text that a client needs, which lasts as long as the service, and the port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_service_ticket(
    service: *const tfwire_service,
    ticket: *mut *const c_char,
    port: *mut u16,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and places for the results, or null.
        let (service, ticket, port) =
            unsafe { (borrow(service, "service")?, output(ticket, "ticket")?, output(port, "port")?) };
        ticket.write(service.ticket.as_ptr());
        port.write(service.endpoint.local_address().port());
        Ok(())
    })
}

/// Closes and frees a service, which may be null. Its calls stay safe to answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_service_free(service: *mut tfwire_service) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(service) }
}

/// Connects to the service behind `ticket`, and waits until it has answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_client_connect(
    ticket: *const c_char,
    client: *mut *mut tfwire_client,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string and a place for the result, or null.
        let (ticket, out) = unsafe { (text(ticket, "ticket")?, output(client, "client")?) };
        out.write(into_handle(tfwire_client(Client::connect(runtime()?, &ticket.parse()?)?)));
        Ok(())
    })
}

/// Waits for an answer, and passes it to `done` inside this call.
///
/// A failure is the service's own, `TFWIRE_CANCELLED`, or `TFWIRE_NO_ROUTE` if the service is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_client_call(
    client: *const tfwire_client,
    method: *const c_char,
    question: tfwire_bytes,
    done: tfwire_answered,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, a string and bytes, or null.
        let (client, method, question) =
            unsafe { (borrow(client, "client")?, text(method, "method")?, question.get("question")?) };
        let done = done.ok_or_else(|| null("done"))?;
        let answer = client.0.call_in_place(method, question);
        // SAFETY: the caller vouches for its callback.
        with_received(answer, |answer| unsafe { done(context, answer) });
        Ok(())
    })
}

/// Fails every call, now and from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_client_cancel(client: *const tfwire_client) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { borrow(client, "client") }.map(|client| client.0.cancel()))
}

/// Disconnects and frees a client, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_client_free(client: *mut tfwire_client) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(client) }
}
