//! A blocking RPC client with an endpoint of its own, and its server, for the tf.data service.
//!
//! A client on the server's host gets large tensors in shared memory. Such a tensor is sent
//! with no bytes, and with a trailer on its metadata: the client's token, the slot's number and the length.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use bytes::Buf;
use tfwire::api::fork::PerProcess;
use tfwire::api::sync::Mutex;
use tfwire::{Bytes, Code, Endpoint, Error, Fetch, Fetched, Message, Options, Part, Peer, Request};
use tfwire::{Call, Result, Runtime, Ticket};

use crate::shared::{MAX_COPIED, SlotAddress, SlotReader, SlotWriter};
use crate::wire::{dialing_endpoint, fetch_and_wait};

const HANDSHAKE: &str = "service/3";
/// Followed by a [`SlotAddress`].
const SHARE: &str = "share ";
/// The limit on shared memory for each client, beyond the few tensors that always fit.
const SHARED_BYTES: usize = 128 << 20;
const TRAILER: usize = 3 * size_of::<u64>();

/// A client that takes shared memory, with its token.
type LocalClient = (Peer, u64, Arc<SlotWriter>);

static LOCAL_CLIENTS: PerProcess<Mutex<Vec<LocalClient>>> = PerProcess::new();

/// Opens an endpoint that only takes calls, as by [`Endpoint::take_calls`].
pub fn open(
    runtime: &Runtime,
    options: Options,
    handler: impl Fn(Call) + Send + Sync + 'static,
) -> Result<Endpoint> {
    let endpoint = Endpoint::open(runtime, options, handle_handshake)?;
    endpoint.take_calls(handler)?;
    Ok(endpoint)
}

fn handle_handshake(request: Request) {
    let key = String::from_utf8_lossy(request.key()).into_owned();
    match key.strip_prefix(SHARE).map(str::parse) {
        Some(Ok(slot_address)) => add_local_client(request.peer(), slot_address),
        _ if key == HANDSHAKE => {}
        _ => {
            return request
                .fail(Code::FailedPrecondition.because("the server runs another version of tfwire"));
        }
    }
    request.reply(Bytes::new(), Bytes::new());
}

fn add_local_client(peer: &Peer, slot_address: SlotAddress) {
    let Ok(slot_writer) = SlotWriter::connect(slot_address, SHARED_BYTES) else { return };
    let mut clients = LOCAL_CLIENTS.get().lock();
    if peer.on_close(|closed| LOCAL_CLIENTS.get().lock().retain(|(peer, ..)| peer != closed)).is_ok() {
        clients.push((peer.clone(), slot_address.token, Arc::new(slot_writer)));
    }
}

/// As [`Call::answer`]. For a client on this host it copies the large tensors to shared memory, on this
/// thread.
pub fn answer(call: Call, mut answer: Message<Part>) {
    let found = LOCAL_CLIENTS.get().lock().iter().find(|(peer, ..)| peer == call.peer()).cloned();
    if let Some((peer, token, slot_writer)) = found {
        for Part { meta, data } in answer.tensors.iter_mut().filter(|part| part.data.len() > MAX_COPIED) {
            let Some(mut slot) = slot_writer.take(data.len()) else { continue };
            slot.as_mut().copy_from_slice(data);
            let len = std::mem::take(data).len() as u64;
            if let Some(counters) = peer.shared_memory_counters() {
                counters.sent(len);
            }
            let number = slot.hand_over();
            *meta = [meta, [token, number, len].map(u64::to_le_bytes).as_flattened()].concat().into();
        }
    }
    call.answer(answer);
}

/// Calls one endpoint that was made by [`open`]. Any number of threads may.
pub struct Client {
    peer: Peer,
    runtime: Runtime,
    slot_reader: Option<SlotReader>,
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
        fetch_and_wait(&peer, Fetch::new(HANDSHAKE))
            .map_err(|cause| peer.failure().cloned().unwrap_or(cause))?;
        let slot_reader = SlotReader::for_peer(&peer, runtime.settings());
        if let Some(slot_reader) = &slot_reader {
            fetch_and_wait(&peer, Fetch::new(format!("{SHARE}{}", slot_reader.slot_address())))?;
        }
        Ok(Self {
            peer,
            runtime: runtime.clone(),
            slot_reader,
            is_cancelled: false.into(),
            _endpoint: endpoint,
        })
    }

    /// Waits for an answer.
    ///
    /// The error is the server's own, [`Code::Cancelled`], or [`Code::NoRoute`] once the server is lost.
    pub fn call(&self, method: &str, request: &[u8]) -> Result<Message<Fetched>> {
        let mut answer = self.call_and_wait(method, request)?;
        for tensor in &mut answer.tensors {
            if let Some(shared) = self.read_slot(tensor)? {
                tensor.data = self.runtime.pool().take(shared.len())?;
                tensor.data.copy_from_slice(&shared);
            }
        }
        Ok(answer)
    }

    /// As [`call`](Self::call), but tensors that are in shared memory stay there.
    pub fn call_in_place(&self, method: &str, request: &[u8]) -> Result<Message<Part>> {
        let Message { note, tensors } = self.call_and_wait(method, request)?;
        let in_place = |mut tensor: Fetched| {
            let shared = self.read_slot(&mut tensor)?;
            Ok(Part { meta: tensor.meta, data: shared.unwrap_or_else(|| Bytes::from_owner(tensor.data)) })
        };
        Ok(Message { note, tensors: tensors.into_iter().map(in_place).collect::<Result<_>>()? })
    }

    /// The bytes of a tensor, if they are in shared memory. Removes the trailer from its metadata.
    fn read_slot(&self, tensor: &mut Fetched) -> Result<Option<Bytes>> {
        let (Some(slot_reader), Some(end)) = (&self.slot_reader, tensor.meta.len().checked_sub(TRAILER))
        else {
            return Ok(None);
        };
        let mut trailer = tensor.meta.slice(end..);
        if !tensor.data.is_empty() || trailer.get_u64_le() != slot_reader.slot_address().token {
            return Ok(None);
        }
        tensor.meta.truncate(end);
        let (slot, len) = (trailer.get_u64_le(), trailer.get_u64_le());
        if let Some(counters) = self.peer.shared_memory_counters() {
            counters.received(len);
        }
        slot_reader.read_slot(slot, len as usize).map(Some)
    }

    fn call_and_wait(&self, method: &str, request: &[u8]) -> Result<Message<Fetched>> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let request = Message::new(request.to_vec());
        let started = self.peer.call(method, 0, request, move |answer| _ = sender.send(answer));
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
