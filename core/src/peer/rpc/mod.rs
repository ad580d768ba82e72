//! Remote procedure calls. The request (`question`) and the response (`answer`) are each a header (`note`)
//! and any number of tensors.
//!
//! They are made of fetches, so every transport carries them. A call is one fetch, with the request in its
//! key and the response in its description. Parts that do not fit there are kept as [`attachments`], which
//! the other side fetches.

mod attachments;
mod client;
mod packing;
mod server;

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tfwire_api::sync::Mutex;

pub use self::client::CallId;
pub use self::server::Call;
use crate::codec::Reader;
use crate::{Code, Request, Result};

/// The most tensors in a question or an answer.
pub const MAX_TENSORS: usize = 1 << 18;
/// The longest name of a method, in bytes.
pub const MAX_METHOD: usize = 256;

/// A key is one of these, a method's name, a zero byte, and then fields.
const CALL: &str = "tfwire/call ";
const FETCH_PART: &str = "tfwire/part of ";
const CANCEL: &str = "tfwire/end of ";

/// A question or an answer. Its tensors are [`Part`]s on the way out, and [`Fetched`](crate::Fetched)
/// on the way in.
#[derive(Debug)]
pub struct Message<T> {
    /// Whatever is not a tensor, at any length.
    pub note: Bytes,
    /// At most [`MAX_TENSORS`].
    pub tensors: Vec<T>,
}

impl<T> Message<T> {
    /// A message without tensors.
    pub fn new(note: impl Into<Bytes>) -> Self {
        Self { note: note.into(), tensors: Vec::new() }
    }
}

/// A tensor to send, as for [`Request::reply`].
#[derive(Debug, Default)]
pub struct Part {
    /// Its description.
    pub meta: Bytes,
    /// Its bytes, which are dropped once the peer has them, has hung up or is lost.
    pub data: Bytes,
}

pub(crate) type CallHandler = Arc<dyn Fn(Call) + Send + Sync>;

/// The calls on one connection, both ways.
#[derive(Default)]
pub(crate) struct Calls {
    client: Mutex<client::ClientCalls>,
    server: Mutex<server::ServerCalls>,
    attachments: attachments::Attachments,
}

impl Calls {
    /// The peer has gone. The calls to it fail by their fetches.
    pub(crate) fn abandon(&self) {
        self.attachments.close();
        server::hang_up_all(self);
    }
}

/// Handles a request that belongs to a call, and returns any other.
pub(crate) fn serve_calls(request: Request, handler: &OnceLock<CallHandler>) -> Option<Request> {
    let key = request.key().clone();
    let Some((kind, rest)) = [CALL, FETCH_PART, CANCEL]
        .into_iter()
        .find_map(|kind| Some((kind, key.strip_prefix(kind.as_bytes())?)))
    else {
        return Some(request);
    };
    let mut halves = rest.splitn(2, |&byte| byte == 0);
    let method = String::from_utf8_lossy(halves.next().unwrap_or_default());
    let fields = Reader(halves.next().unwrap_or_default());
    match (kind, handler.get()) {
        (CALL, Some(handler)) => server::receive(request, method.into(), fields, handler),
        (CALL, None) => request.fail(Code::Unimplemented.because("it takes no calls")),
        (FETCH_PART, _) => attachments::serve(request, fields),
        _ => server::hung_up(request, fields),
    }
    None
}

fn key(kind: &str, method: &str, fields: &[u64]) -> Vec<u8> {
    let mut key = [kind.as_bytes(), method.as_bytes(), &[0]].concat();
    key.extend(fields.iter().flat_map(|field| field.to_le_bytes()));
    key
}

fn fields<const N: usize>(reader: &mut Reader<'_>) -> Result<[u64; N]> {
    let mut fields = [0; N];
    for field in &mut fields {
        *field = reader.u64()?;
    }
    Ok(fields)
}
