//! A message as it starts its journey: how many pieces it has, and then those that fit, each as its
//! index, its description and its bytes. The note is piece 0.

use std::sync::Arc;
use std::{iter, mem};

use bytes::{BufMut, Bytes};
use tfwire_api::sync::Mutex;

use super::shelf::Label;
use super::{MAX_TENSORS, Message, Part, TAKE, key};
use crate::codec::{COUNT, Reader, put_counted};
use crate::{Code, Error, Fetch, FetchId, Fetched, MAX_META, Peer, Result};

pub(super) struct Packed {
    pub(super) envelope: Vec<u8>,
    /// The pieces that did not fit, by index.
    pub(super) rest: Vec<(u64, Part)>,
    /// The sizes of the tensors that did.
    pub(super) enclosed: Vec<u64>,
}

pub(super) fn pack(Message { note, tensors }: Message<Part>, room: usize) -> Result<Packed> {
    let refuse = |problem| Err(Code::InvalidArgument.because(problem));
    if tensors.len() > MAX_TENSORS {
        return refuse(format!("a call has {} tensors, and the limit is {MAX_TENSORS}", tensors.len()));
    }
    if let Some(len) = tensors.iter().map(|tensor| tensor.meta.len()).find(|&len| len > MAX_META) {
        return refuse(format!("a tensor's description has {len} bytes, and the limit is {MAX_META}"));
    }
    let (mut envelope, mut rest, mut enclosed) = (Vec::new(), Vec::new(), Vec::new());
    envelope.put_u64_le(tensors.len() as u64 + 1);
    for (index, piece) in (0..).zip(iter::once(Part { meta: Bytes::new(), data: note }).chain(tensors)) {
        if envelope.len() + size_of::<u64>() + 2 * COUNT + piece.meta.len() + piece.data.len() > room {
            rest.push((index, piece));
            continue;
        }
        envelope.put_u64_le(index);
        put_counted(&mut envelope, &piece.meta);
        put_counted(&mut envelope, &piece.data);
        enclosed.extend((index > 0).then_some(piece.data.len() as u64));
    }
    Ok(Packed { envelope, rest, enclosed })
}

/// A message whose other pieces are being fetched.
struct Gathering<F> {
    pieces: Vec<Option<Fetched>>,
    missing: usize,
    done: Option<F>,
}

/// Passes the whole message to `done`: at once, or after the fetches that it returns.
pub(super) fn gather<F: FnOnce(Result<Message<Fetched>>) + Send + 'static>(
    peer: &Peer,
    method: &str,
    label: Label,
    envelope: Reader<'_>,
    done: F,
) -> Vec<FetchId> {
    let pieces = match open(peer, envelope) {
        Ok(pieces) if pieces.iter().any(Option::is_none) => pieces,
        whole => {
            done(whole.map(assemble));
            return Vec::new();
        }
    };
    let absent: Vec<_> = (0..pieces.len()).filter(|&index| pieces[index].is_none()).collect();
    let gathering = Arc::new(Mutex::new(Gathering { pieces, missing: absent.len(), done: Some(done) }));
    let fetch = |index: usize| {
        let mut fetch = Fetch::new(key(TAKE, method, &[label.0, index as u64]));
        fetch.is_tensor = index > 0;
        let shared = gathering.clone();
        let started = peer.fetch(fetch, move |piece| add(&shared, index, piece));
        started.map_err(|cause| add(&gathering, index, Err(cause))).ok()
    };
    absent.into_iter().filter_map(fetch).collect()
}

fn open(peer: &Peer, mut envelope: Reader<'_>) -> Result<Vec<Option<Fetched>>> {
    let count = envelope.u64()?;
    if !(1..=MAX_TENSORS as u64 + 1).contains(&count) {
        return Err(Error::violation(format!("a call has {count} pieces")));
    }
    let meter = peer.meter().ok_or_else(|| Code::Internal.because("a call came by no transport"))?;
    let mut pieces: Vec<_> = (0..count).map(|_| None).collect();
    while !envelope.0.is_empty() {
        let (index, meta, bytes) = (envelope.u64()?, envelope.counted()?, envelope.counted()?);
        let place = usize::try_from(index).ok().and_then(|index| pieces.get_mut(index));
        let place = place.ok_or_else(|| Error::violation(format!("piece {index} of a call of {count}")))?;
        let mut data = meter.pool().take(bytes.len())?;
        data.copy_from_slice(bytes);
        *place = Some(Fetched { meta: Bytes::copy_from_slice(meta), data });
        if index > 0 {
            meter.counters.received(bytes.len() as u64);
        }
    }
    Ok(pieces)
}

fn add(
    gathering: &Mutex<Gathering<impl FnOnce(Result<Message<Fetched>>)>>,
    index: usize,
    piece: Result<Fetched>,
) {
    let mut state = gathering.lock();
    let outcome = piece.map(|piece| state.pieces[index] = Some(piece));
    state.missing -= 1;
    if (outcome.is_err() || state.missing == 0)
        && let Some(done) = state.done.take()
    {
        let outcome = outcome.map(|()| assemble(mem::take(&mut state.pieces)));
        drop(state);
        done(outcome);
    }
}

fn assemble(pieces: Vec<Option<Fetched>>) -> Message<Fetched> {
    let mut pieces = pieces.into_iter().flatten();
    let note = pieces.next().map_or_else(Bytes::new, |note| Bytes::from_owner(note.data));
    Message { note, tensors: pieces.collect() }
}
