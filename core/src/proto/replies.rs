//! The serving half of a connection: the peer's requests, from arrival until their tensors have gone.

use std::collections::hash_map::Entry;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tfwire_api::{Access, ErrorKind, Link, MemoryKind};

use super::frame::{Frame, RequestId};
use super::messages::OFFERED;
use super::outbox::Outbox;
use super::stager::explain_staging;
use super::{Event, MAX_ERROR, MAX_PENDING_KEYS, Payload, Reply, checksum};
use crate::{Code, Counters, Error, Result, Settings, codec};

/// Beyond the requests that a peer may have waiting, room for the refusals of a burst that is over that.
const SPARE_ANSWERS: usize = 1 << 16;

pub(super) struct Replies {
    requests: FxHashMap<RequestId, Waiting>,
    /// Of all the requests together.
    key_bytes: usize,
    inline: usize,
    max_pending: usize,
    pub(super) sends_checksums: bool,
    pub(super) counters: Counters,
}

struct Waiting {
    key_len: usize,
    may_push: bool,
    /// Without one it is parked with the application.
    tensor: Option<Described>,
}

struct Described {
    data: Payload,
    exposed: Option<u64>,
    pulled: usize,
    is_tensor: bool,
}

impl Replies {
    pub(super) fn new(settings: &Settings) -> Self {
        let (inline, max_pending) = (settings.inline, settings.max_pending);
        let (requests, counters) = Default::default();
        Self { requests, key_bytes: 0, inline, max_pending, sends_checksums: false, counters }
    }

    pub(super) fn requested(
        &mut self,
        id: RequestId,
        key: &[u8],
        may_push: bool,
        outbox: &mut Outbox,
    ) -> Result<Option<Event>> {
        if outbox.answers > self.max_pending.saturating_add(SPARE_ANSWERS) {
            let problem =
                format!("it goes on asking while {} answers are unread (TFWIRE_MAX_PENDING)", outbox.answers);
            return Err(Code::ResourceExhausted.because(problem));
        }
        if id & OFFERED != 0 {
            return Err(Error::violation("it gave a request an offer's id"));
        }
        if let Some(limit) = self.limit_against(key, outbox) {
            outbox.push(id, failure(Code::ResourceExhausted.because(limit)));
            return Ok(None);
        }
        let Entry::Vacant(entry) = self.requests.entry(id) else {
            return Err(Error::violation("it used a request's id twice"));
        };
        entry.insert(Waiting { key_len: key.len(), may_push, tensor: None });
        self.key_bytes += key.len();
        Ok(Some(Event::Requested { id, key: Bytes::copy_from_slice(key) }))
    }

    fn limit_against(&self, key: &[u8], outbox: &Outbox) -> Option<String> {
        if self.requests.len() + outbox.backlog.len() >= self.max_pending {
            return Some(format!("{} requests are waiting already (TFWIRE_MAX_PENDING)", self.max_pending));
        }
        (self.key_bytes + key.len() > MAX_PENDING_KEYS)
            .then(|| format!("requests with {} MiB of keys are waiting already", MAX_PENDING_KEYS >> 20))
    }

    /// Whether the CPU must see all of a device's tensor, to pack it into a batch or to compute its checksum.
    pub(super) fn needs_whole_on_host(&self, id: RequestId, Reply { data, .. }: &Reply) -> bool {
        matches!(data, Payload::Device { .. })
            && (data.len() <= self.inline || self.sends_checksums)
            && self.requests.contains_key(&id)
    }

    pub(super) fn reply(
        &mut self,
        id: RequestId,
        reply: Result<Reply>,
        link: &mut dyn Link,
        outbox: &mut Outbox,
    ) -> Result<()> {
        // It is gone if the peer has cancelled.
        let Entry::Occupied(entry) = self.requests.entry(id) else { return Ok(()) };
        if let (true, Ok(Reply { meta, data: Payload::Host(data), .. })) = (self.sends_checksums, &reply) {
            outbox.push(id, Frame::Checksum { sum: checksum::of(id, meta, data) });
        }
        let frame = match reply {
            Err(error) => failure(error),
            Ok(Reply { meta, data: Payload::Host(data), is_tensor }) if data.len() <= self.inline => {
                if is_tensor {
                    self.counters.sent(data.len() as u64);
                }
                Frame::Inline { meta, data }
            }
            Ok(Reply { meta, data, is_tensor }) => {
                let (waiting, len) = (entry.into_mut(), data.len() as u64);
                let described =
                    waiting.tensor.insert(Described { data, exposed: None, pulled: 0, is_tensor });
                let remote_key = described.expose(link)?;
                let is_pushed = waiting.may_push && remote_key.is_empty();
                outbox.push(id, Frame::Describe { meta, len, is_pushed, remote_key });
                if is_pushed {
                    self.pull(id, 0, len, link, outbox)?;
                }
                return Ok(());
            }
        };
        self.key_bytes -= entry.remove().key_len;
        outbox.push(id, frame);
        Ok(())
    }

    /// Holds a message until the peer takes or declines it, and returns the key for the peer to read by.
    pub(super) fn offer(&mut self, id: RequestId, data: Bytes, link: &mut dyn Link) -> Result<Bytes> {
        let described = Described { data: Payload::Host(data), exposed: None, pulled: 0, is_tensor: true };
        let waiting =
            self.requests.entry(id).or_insert(Waiting { key_len: 0, may_push: false, tensor: None });
        let described = waiting.tensor.insert(described);
        if described.data.len() == 0 { Ok(Bytes::new()) } else { described.expose(link) }
    }

    pub(super) fn pull(
        &mut self,
        id: RequestId,
        offset: u64,
        len: u64,
        link: &mut dyn Link,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let Some(Waiting { tensor: Some(tensor), .. }) = self.requests.get_mut(&id) else {
            return Err(Error::violation("it pulled a tensor that was not described"));
        };
        let most = (tensor.data.len() - tensor.pulled) as u64;
        if len == 0 || len > most || offset > tensor.data.len() as u64 - len {
            return Err(Error::violation(format!(
                "it pulled {len} bytes at {offset} of {}",
                tensor.data.len()
            )));
        }
        outbox.push_data(id, offset as usize, tensor.data.slice(offset as usize, len as usize), link);
        if let Payload::Device { memory, .. } = tensor.data
            && link.capabilities().messages.contains(memory.kind)
        {
            self.counters.direct(len);
        }
        tensor.pulled += len as usize;
        if tensor.pulled == tensor.data.len() {
            self.complete(id, link);
        }
        Ok(())
    }

    pub(super) fn confirm(&mut self, id: RequestId, link: &mut dyn Link, outbox: &mut Outbox) -> Result<()> {
        let data =
            self.complete(id, link).ok_or_else(|| Error::violation("it read a tensor that is not held"))?;
        outbox.push_holding(id, Frame::Confirmed, data);
        Ok(())
    }

    /// Forgets a request, and what has been pulled of its tensor and not sent.
    pub(super) fn cancel(&mut self, id: RequestId, link: &mut dyn Link, outbox: &mut Outbox) {
        // One that is gone may have been pulled whole.
        if self.requests.get(&id).is_none_or(|it| it.tensor.as_ref().is_some_and(|it| it.pulled > 0)) {
            outbox.backlog.cancel(id);
        }
        self.release(id, link);
    }

    /// Releases a tensor that the peer has all of, or has asked for all of.
    fn complete(&mut self, id: RequestId, link: &mut dyn Link) -> Option<Payload> {
        let described = self.requests.get(&id).and_then(|request| request.tensor.as_ref());
        if let Some(Described { data: data @ Payload::Device { .. }, pulled, .. }) = described {
            self.counters.direct((data.len() - pulled) as u64);
        }
        if let Some(tensor @ Described { is_tensor: true, .. }) = described {
            self.counters.sent(tensor.data.len() as u64);
        }
        self.release(id, link)
    }

    /// Forgets a request, and returns its tensor if it had one.
    pub(super) fn release(&mut self, id: RequestId, link: &mut dyn Link) -> Option<Payload> {
        if let Some(exposed) = self.requests.get(&id)?.tensor.as_ref().and_then(|tensor| tensor.exposed) {
            link.withdraw(exposed);
        }
        let Waiting { key_len, tensor, .. } = self.requests.remove(&id)?;
        self.key_bytes -= key_len;
        Some(tensor?.data)
    }
}

impl Described {
    /// The key for the peer to read by, which is empty if it must pull.
    fn expose(&mut self, link: &mut dyn Link) -> Result<Bytes> {
        let memory = self.data.segment();
        if memory.kind != MemoryKind::Host && !link.capabilities().read.contains(memory.kind) {
            return Ok(Bytes::new());
        }
        // SAFETY: the tensor is kept until `release` withdraws it, or the link is quiet.
        match unsafe { link.expose(memory, Access::Read) } {
            Ok(exposed) if exposed.key.len() > tfwire_api::MAX_KEY => {
                Err(Code::Internal.because("the transport made a key that is too long"))
            }
            Ok(exposed) => {
                self.exposed = Some(exposed.id);
                Ok(exposed.key.into())
            }
            Err(error) if error.kind == ErrorKind::Refused => {
                explain_staging(memory.kind, &error.message);
                Ok(Bytes::new())
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn failure(Error { code, message, details }: Error) -> Frame<Bytes> {
    let message = codec::truncated(&message, MAX_ERROR).to_owned();
    // Part of a message still helps; part of the details would not parse.
    let details = if details.len() <= MAX_ERROR { details } else { Bytes::new() };
    Frame::Fail { error: codec::encode(&Error { code, message, details }).into() }
}
