//! A client that waits for its calls, on an endpoint of its own: what the tf.data service needs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;

use tfwire::{Bytes, Code, Endpoint, Error, Fetch, Fetched, Message, Options, Peer, Request};
use tfwire::{Call, Result, Runtime, Ticket};

use crate::wire::{dialing_endpoint, start};

const GREETING: &str = "service/2";

/// Opens an endpoint that only takes calls, as by [`Endpoint::take_calls`].
pub fn open(
    runtime: &Runtime,
    options: Options,
    handler: impl Fn(Call) + Send + Sync + 'static,
) -> Result<Endpoint> {
    let endpoint = Endpoint::open(runtime, options, |request: Request| match request.key() == GREETING {
        true => request.reply(Bytes::new(), Bytes::new()),
        false => request.fail(Code::FailedPrecondition.because("it is of another version of tfwire")),
    })?;
    endpoint.take_calls(handler).map(|()| endpoint)
}

/// Calls one endpoint that was made by [`open`]. Any number of threads may.
pub struct Client {
    peer: Peer,
    is_cancelled: AtomicBool,
    _endpoint: Endpoint,
}

impl Client {
    /// Waits until the server has answered, or gives the reason why it cannot be reached.
    pub fn connect(runtime: &Runtime, ticket: &Ticket) -> Result<Self> {
        if runtime.settings().disable {
            return Err(Code::NoRoute.because("TFWIRE_DISABLE is set"));
        }
        let endpoint = dialing_endpoint(runtime, ticket, drop)?;
        let peer = endpoint.connect(ticket);
        start(&peer, Fetch::new(GREETING))().map_err(|cause| peer.failure().cloned().unwrap_or(cause))?;
        Ok(Self { peer, is_cancelled: false.into(), _endpoint: endpoint })
    }

    /// Waits for an answer.
    ///
    /// The error is the server's own, [`Code::Cancelled`], or [`Code::NoRoute`] once the server is lost.
    pub fn call(&self, method: &str, question: &[u8]) -> Result<Message<Fetched>> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let question = Message::new(question.to_vec());
        let started = self.peer.call(method, 0, question, move |answer| _ = sender.send(answer));
        let closed = |_| Code::Aborted.because("the endpoint is closed");
        started.and_then(|_| receiver.recv().map_err(closed)?).map_err(|cause| self.explain(cause))
    }

    /// Fails every call, now and from now on.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
        self.peer.close();
    }

    fn explain(&self, cause: Error) -> Error {
        match self.peer.failure() {
            _ if self.is_cancelled.load(Relaxed) => Code::Cancelled.because("the client was cancelled"),
            Some(loss) => Code::NoRoute.because(format!("{} is lost: {loss}", self.peer.name())),
            None => cause,
        }
    }
}
