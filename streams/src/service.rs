//! A client that waits for its calls, on an endpoint of its own: what the tf.data service needs.
//!
//! A client on the server's host gets large tensors in [shared memory](crate::shared). In place of its bytes such a
//! tensor has the client's token, its slot and its length at the end of its description.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use bytes::Buf;
use tfwire::api::fork::PerProcess;
use tfwire::api::sync::Mutex;
use tfwire::{Bytes, Code, Endpoint, Error, Fetch, Fetched, Message, Options, Part, Peer, Request};
use tfwire::{Call, Result, Runtime, Ticket};

use crate::shared::{Borrower, Invitation, LONGEST_COPIED, Lender};
use crate::wire::{dialing_endpoint, start};

const GREETING: &str = "service/3";
/// Followed by an invitation.
const SHARE: &str = "share ";
/// For each client, beyond the few tensors that always fit.
const SHARED_BYTES: usize = 128 << 20;
const TRAILER: usize = 3 * size_of::<u64>();

/// A client that takes shared memory, with its token.
type LocalClient = (Peer, u64, Arc<Lender>);

static LENDERS: PerProcess<Mutex<Vec<LocalClient>>> = PerProcess::new();

/// Opens an endpoint that only takes calls, as by [`Endpoint::take_calls`].
pub fn open(
    runtime: &Runtime,
    options: Options,
    handler: impl Fn(Call) + Send + Sync + 'static,
) -> Result<Endpoint> {
    let endpoint = Endpoint::open(runtime, options, greet)?;
    endpoint.take_calls(handler).map(|()| endpoint)
}

fn greet(request: Request) {
    let key = String::from_utf8_lossy(request.key()).into_owned();
    match key.strip_prefix(SHARE).map(str::parse) {
        Some(Ok(invitation)) => add_lender(request.peer(), invitation),
        _ if key == GREETING => {}
        _ => return request.fail(Code::FailedPrecondition.because("it is of another version of tfwire")),
    }
    request.reply(Bytes::new(), Bytes::new());
}

fn add_lender(peer: &Peer, invitation: Invitation) {
    let Ok(lender) = Lender::connect(invitation, SHARED_BYTES) else { return };
    let mut lenders = LENDERS.get().lock();
    if peer.on_close(|closed| LENDERS.get().lock().retain(|(peer, ..)| peer != closed)).is_ok() {
        lenders.push((peer.clone(), invitation.token, Arc::new(lender)));
    }
}

/// As [`Call::answer`]. For a client on this host it copies the large tensors to shared memory, on this thread.
pub fn answer(call: Call, mut answer: Message<Part>) {
    let found = LENDERS.get().lock().iter().find(|(peer, ..)| peer == call.peer()).cloned();
    if let Some((peer, token, lender)) = found {
        for Part { meta, data } in answer.tensors.iter_mut().filter(|part| part.data.len() > LONGEST_COPIED) {
            let Some(mut slot) = lender.take(data.len()) else { continue };
            slot.as_mut().copy_from_slice(data);
            let len = std::mem::take(data).len() as u64;
            peer.shared_memory_counters().inspect(|counters| counters.sent(len));
            *meta = [meta, [token, slot.lend(), len].map(u64::to_le_bytes).as_flattened()].concat().into();
        }
    }
    call.answer(answer);
}

/// Calls one endpoint that was made by [`open`]. Any number of threads may.
pub struct Client {
    peer: Peer,
    runtime: Runtime,
    borrower: Option<Borrower>,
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
        let borrower = Borrower::for_peer(&peer, runtime.settings());
        if let Some(borrower) = &borrower {
            start(&peer, Fetch::new(format!("{SHARE}{}", borrower.invitation())))()?;
        }
        Ok(Self { peer, runtime: runtime.clone(), borrower, is_cancelled: false.into(), _endpoint: endpoint })
    }

    /// Waits for an answer.
    ///
    /// The error is the server's own, [`Code::Cancelled`], or [`Code::NoRoute`] once the server is lost.
    pub fn call(&self, method: &str, question: &[u8]) -> Result<Message<Fetched>> {
        let mut answer = self.ask(method, question)?;
        for tensor in &mut answer.tensors {
            if let Some(shared) = self.borrow(tensor)? {
                tensor.data = self.runtime.pool().take(shared.len())?;
                tensor.data.copy_from_slice(&shared);
            }
        }
        Ok(answer)
    }

    /// As [`call`](Self::call), but tensors that are in shared memory stay there.
    pub fn call_in_place(&self, method: &str, question: &[u8]) -> Result<Message<Part>> {
        let Message { note, tensors } = self.ask(method, question)?;
        let in_place = |mut tensor: Fetched| {
            let shared = self.borrow(&mut tensor)?;
            Ok(Part { meta: tensor.meta, data: shared.unwrap_or_else(|| Bytes::from_owner(tensor.data)) })
        };
        Ok(Message { note, tensors: tensors.into_iter().map(in_place).collect::<Result<_>>()? })
    }

    /// The bytes of a tensor that is in shared memory. Its description is left as the server's caller gave it.
    fn borrow(&self, tensor: &mut Fetched) -> Result<Option<Bytes>> {
        let (Some(borrower), Some(end)) = (&self.borrower, tensor.meta.len().checked_sub(TRAILER)) else {
            return Ok(None);
        };
        let mut trailer = tensor.meta.slice(end..);
        if !tensor.data.is_empty() || trailer.get_u64_le() != borrower.invitation().token {
            return Ok(None);
        }
        tensor.meta.truncate(end);
        let (slot, len) = (trailer.get_u64_le(), trailer.get_u64_le());
        self.peer.shared_memory_counters().inspect(|counters| counters.received(len));
        borrower.borrow(slot, len as usize).map(Some)
    }

    fn ask(&self, method: &str, question: &[u8]) -> Result<Message<Fetched>> {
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
