use std::ffi::{CString, c_char, c_void};

use tfwire::{Buffer, Fetched, Options};
use tfwire_streams::service::{Call, Client, Server};

use crate::peer::with_result;
use crate::pointer::{Context, borrow, free, into_handle, null, output, take, text};
use crate::request::Receipt;
use crate::runtime::runtime;
use crate::{c_string, guard, tfwire_bytes, tfwire_done, tfwire_release, tfwire_request, tfwire_status};

/// Answers the calls of those that hold its ticket, each with any number of tensors.
pub struct tfwire_service {
    server: Server,
    ticket: CString,
}

/// A client's question.
pub struct tfwire_call(Call);

/// Calls one service.
pub struct tfwire_client(Client);

/// Takes a call, whose `question` is valid until it is answered.
///
/// Answer it exactly once, now or later, with `tfwire_call_answer` or `tfwire_call_into_request`.
pub type tfwire_ask =
    Option<unsafe extern "C" fn(context: *mut c_void, call: *mut tfwire_call, question: tfwire_bytes)>;

/// Takes the request for one tensor of an answer, to reply to as to any other.
pub type tfwire_send =
    Option<unsafe extern "C" fn(context: *mut c_void, index: usize, request: *mut tfwire_request)>;

/// Opens a service as `tfwire_endpoint_open` does an endpoint. A `port` of 0 leaves it to the settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_service_open(
    name: *const c_char,
    host: *const c_char,
    port: u16,
    ask: tfwire_ask,
    context: *mut c_void,
    service: *mut *mut tfwire_service,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes strings and a place for the result, or null.
        let (options, out) =
            unsafe { (Options::new(text(name, "name")?, text(host, "host")?), output(service, "service")?) };
        let options = if port == 0 { options } else { options.standalone(port) };
        let (ask, context) = (ask.ok_or_else(|| null("ask"))?, Context::new(context));
        let server = Server::open(runtime()?, options, move |call| {
            let question = tfwire_bytes::lend(call.question());
            // SAFETY: the caller vouches for its callback.
            unsafe { ask(context.get(), into_handle(tfwire_call(call)), question) }
        })?;
        let ticket = c_string(&server.endpoint().ticket().to_string());
        out.write(into_handle(tfwire_service { server, ticket }));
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
        port.write(service.server.endpoint().local_address().port());
        Ok(())
    })
}

/// Closes and frees a service, which may be null. Its calls stay safe to answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_service_free(service: *mut tfwire_service) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(service) }
}

/// Answers with a note, which is copied, and `count` tensors, and frees the call.
///
/// `send` is called for each tensor in turn. `release`, which may be null, is called exactly once,
/// whatever this returns: after the last `send`, or once the client is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_call_answer(
    call: *mut tfwire_call,
    note: tfwire_bytes,
    count: usize,
    send: tfwire_send,
    release: tfwire_release,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        let (receipt, context) = (Receipt::new(release, context), Context::new(context));
        // SAFETY: the caller gives the handle up, and lends the bytes.
        let (call, note) = unsafe { (take(call, "call")?.0, note.get("note")?) };
        let send = send.ok_or_else(|| null("send"))?;
        call.answer(note, count, move |index, request| {
            let _kept = &receipt;
            // SAFETY: the caller vouches for its callback.
            unsafe { send(context.get(), index, into_handle(tfwire_request(request))) }
        });
        Ok(())
    })
}

/// Frees a call, and gives the request underneath, for `tfwire_request_fail`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_call_into_request(
    call: *mut tfwire_call,
    request: *mut *mut tfwire_request,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller gives the handle up, and passes a place for the result, or null.
        let (call, out) = unsafe { (take(call, "call")?.0, output(request, "request")?) };
        out.write(into_handle(tfwire_request(call.into_request())));
        Ok(())
    })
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

/// Waits for an answer, and passes it to `done` inside this call: first the note, as the `meta` of an
/// empty tensor, and then each tensor.
///
/// A failure is passed instead, once. It is the service's own, `TFWIRE_CANCELLED`, or `TFWIRE_NO_ROUTE`
/// if the service is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_client_call(
    client: *const tfwire_client,
    question: tfwire_bytes,
    done: tfwire_done,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and bytes, or null.
        let (client, question) = unsafe { (borrow(client, "client")?, question.get("question")?) };
        let done = done.ok_or_else(|| null("done"))?;
        // SAFETY: the caller vouches for its callback.
        let pass = |outcome| with_result(outcome, None, |result| unsafe { done(context, result) });
        match client.0.call(question) {
            Ok((meta, tensors)) => {
                [Fetched { meta, data: Buffer::default() }].into_iter().chain(tensors).map(Ok).for_each(pass)
            }
            Err(cause) => pass(Err(cause)),
        }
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
