//! Calls that are answered with several tensors, none of them copied: what the tf.data service needs.
//!
//! A call is one fetch, whose answer says how many tensors there are, and then a fetch for each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tfwire::{Code, Endpoint, Error, Fetch, Fetched, Options, Peer, Request, Result, Runtime, Ticket};

use crate::wire::{dialing_endpoint, start};

const GREETING: &str = "service/1";

/// Takes the calls of those that hold its ticket.
pub struct Server(Endpoint);

/// A client's question. Answer it at any time, from any thread; dropping it fails it.
pub struct Call {
    request: Request,
    number: u64,
    question: Vec<u8>,
    answers: Answers,
}

type Answers = Arc<Mutex<Vec<Answer>>>;

/// An answer with tensors that have not been asked for.
struct Answer {
    peer: Peer,
    number: u64,
    next: usize,
    count: usize,
    send: Box<dyn FnMut(usize, Request) + Send>,
}

impl Server {
    /// Starts to listen. `handler` gets each call on the endpoint's thread, and must not wait there.
    pub fn open(
        runtime: &Runtime,
        options: Options,
        mut handler: impl FnMut(Call) + Send + 'static,
    ) -> Result<Self> {
        let answers = Answers::default();
        let serve = move |request: Request| {
            let key = String::from_utf8_lossy(request.key()).into_owned();
            answers.lock().retain(|answer| answer.peer.failure().is_none());
            match *key.split(' ').collect::<Vec<_>>() {
                [GREETING] => request.reply(Bytes::new(), Bytes::new()),
                ["call", number, question] => {
                    if let (Ok(number), Ok(question)) = (number.parse(), hex::decode(question)) {
                        handler(Call { request, number, question, answers: answers.clone() });
                    }
                }
                ["tensor", number] => send_next(&mut answers.lock(), number.parse().ok(), request),
                _ => request.fail(Code::FailedPrecondition.because("it is of another version of tfwire")),
            }
        };
        Endpoint::open(runtime, options, serve).map(Self)
    }

    /// Its endpoint, with the ticket and the port.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0
    }
}

fn send_next(answers: &mut Vec<Answer>, number: Option<u64>, request: Request) {
    if let Some(answer) =
        answers.iter_mut().find(|it| Some(it.number) == number && it.peer == *request.peer())
    {
        (answer.send)(answer.next, request);
        answer.next += 1;
    }
    answers.retain(|answer| answer.next < answer.count);
}

impl Call {
    /// What the client asks.
    pub fn question(&self) -> &[u8] {
        &self.question
    }

    /// Answers with a note and `count` tensors.
    ///
    /// `send` is given each one's index and request in turn, on the endpoint's thread. It is dropped after
    /// the last, or at the first request after the client is lost.
    pub fn answer(self, note: &[u8], count: usize, send: impl FnMut(usize, Request) + Send + 'static) {
        let Self { request, number, answers, .. } = self;
        if count > 0 && request.peer().failure().is_none() {
            answers.lock().push(Answer {
                peer: request.peer().clone(),
                number,
                next: 0,
                count,
                send: Box::new(send),
            });
        }
        request.reply([&(count as u32).to_le_bytes(), note].concat(), Bytes::new());
    }

    /// The request underneath, to [fail](Request::fail).
    pub fn into_request(self) -> Request {
        self.request
    }
}

/// Calls one [`Server`]. Any number of threads may.
pub struct Client {
    peer: Peer,
    calls_made: AtomicU64,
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
        Ok(Self { peer, calls_made: 0.into(), is_cancelled: false.into(), _endpoint: endpoint })
    }

    /// Waits for the note and the tensors of an answer.
    ///
    /// The error is the server's own, [`Code::Cancelled`], or [`Code::NoRoute`] once the server is lost.
    pub fn call(&self, question: &[u8]) -> Result<(Bytes, Vec<Fetched>)> {
        let number = self.calls_made.fetch_add(1, Relaxed);
        let ask = |key: String| start(&self.peer, Fetch::new(key));
        let answer = ask(format!("call {number} {}", hex::encode(question)))().and_then(
            |Fetched { mut meta, .. }| {
                let count =
                    meta.try_get_u32_le().map_err(|_| Code::Internal.because("an answer is cut short"))?;
                let started: Vec<_> = (0..count).map(|_| ask(format!("tensor {number}"))).collect();
                Ok((meta, started.into_iter().map(|finish| finish()).collect::<Result<_>>()?))
            },
        );
        answer.map_err(|cause| self.explain(cause))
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
