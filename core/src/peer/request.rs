use std::sync::Arc;

use bytes::Bytes;
use tfwire_api::sync::Mutex;
use tfwire_api::{MemoryKind, Segment};

use super::Command;
use crate::proto::{Payload, Reply, RequestId};
use crate::unwind::Contained;
use crate::{Code, Error, MAX_META, Peer, Result, lend};

/// A peer's request for a tensor. Answer it at any time, from any thread; dropping it fails it.
pub struct Request {
    peer: Peer,
    /// Gone once it is answered.
    id: Option<RequestId>,
    key: Bytes,
}

impl Request {
    pub(crate) fn new(peer: Peer, id: RequestId, key: Bytes) -> Self {
        Self { peer, id: Some(id), key }
    }

    /// What is asked for.
    pub fn key(&self) -> &Bytes {
        &self.key
    }

    /// Who asks. It can be fetched from in turn.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Sends a tensor, with at most [`MAX_META`] bytes that describe it.
    ///
    /// `data` is dropped once the peer has it, has cancelled or is lost. To send memory without a
    /// copy and to learn when that is, use [`lend`].
    pub fn reply(self, meta: impl Into<Bytes>, data: impl Into<Bytes>) {
        self.send(meta.into(), data.into(), true);
    }

    /// As [`reply`](Self::reply), from memory of any kind. `owner` is dropped where `data` would be.
    ///
    /// A transport that takes the kind moves it directly. For any other, it is staged in chunks.
    ///
    /// # Safety
    /// `memory` is readable and does not change while `owner` lives. On a device, the work that fills it
    /// has ended.
    pub unsafe fn reply_from(self, meta: impl Into<Bytes>, memory: Segment, owner: impl Send + 'static) {
        let data = if memory.kind == MemoryKind::Host || memory.len == 0 {
            // SAFETY: by the caller.
            Payload::Host(lend(unsafe { memory.as_bytes() }, owner))
        } else {
            Payload::Device { memory, owner: Arc::new(Mutex::new(Contained::new(owner))) }
        };
        self.send_payload(meta.into(), data, true);
    }

    pub(crate) fn send(self, meta: Bytes, data: Bytes, is_tensor: bool) {
        self.send_payload(meta, Payload::Host(lend(data, ())), is_tensor);
    }

    fn send_payload(mut self, meta: Bytes, data: Payload, is_tensor: bool) {
        self.answer(if meta.len() <= MAX_META {
            Ok(Reply { meta, data, is_tensor })
        } else {
            let problem = format!("its description has {} bytes, and the limit is {MAX_META}", meta.len());
            Err(Code::InvalidArgument.because(problem))
        });
    }

    /// Fails the peer's fetch with this code, message and details.
    pub fn fail(mut self, error: Error) {
        self.answer(Err(error));
    }

    fn answer(&mut self, reply: Result<Reply>) {
        if let Some(id) = self.id.take() {
            self.peer.engine().notify(Command::Reply { peer: self.peer.id(), id, reply });
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.id.is_some() {
            self.answer(Err(Code::Aborted.because("the request was dropped without an answer")));
        }
    }
}
