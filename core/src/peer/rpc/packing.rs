//! Packs a call's request or response into a header, and reassembles it at the other side.
//!
//! The header has the number of parts, and then those that fit, each as its index, its description and its
//! bytes. The note is part 0.

use std::sync::Arc;
use std::{iter, mem};

use bytes::{BufMut, Bytes};
use tfwire_api::sync::Mutex;

use super::attachments::MessageId;
use super::{FETCH_PART, MAX_TENSORS, Message, Part, key};
use crate::codec::{COUNT, Reader, put_counted};
use crate::{Code, Error, Fetch, FetchId, Fetched, MAX_META, Peer, Result};

pub(super) struct Packed {
    pub(super) header: Vec<u8>,
    /// The parts that did not fit, by index.
    pub(super) attached: Vec<(u64, Part)>,
    /// The sizes of the tensors that did.
    pub(super) inline_sizes: Vec<u64>,
}

pub(super) fn pack(Message { note, tensors }: Message<Part>, room: usize) -> Result<Packed> {
    let refuse = |problem| Err(Code::InvalidArgument.because(problem));
    if tensors.len() > MAX_TENSORS {
        return refuse(format!("a call has {} tensors, and the limit is {MAX_TENSORS}", tensors.len()));
    }
    if let Some(len) = tensors.iter().map(|tensor| tensor.meta.len()).find(|&len| len > MAX_META) {
        return refuse(format!("a tensor's description has {len} bytes, and the limit is {MAX_META}"));
    }
    let (mut header, mut attached, mut inline_sizes) = (Vec::new(), Vec::new(), Vec::new());
    header.put_u64_le(tensors.len() as u64 + 1);
    for (index, part) in (0..).zip(iter::once(Part { meta: Bytes::new(), data: note }).chain(tensors)) {
        if header.len() + size_of::<u64>() + 2 * COUNT + part.meta.len() + part.data.len() > room {
            attached.push((index, part));
            continue;
        }
        header.put_u64_le(index);
        put_counted(&mut header, &part.meta);
        put_counted(&mut header, &part.data);
        if index > 0 {
            inline_sizes.push(part.data.len() as u64);
        }
    }
    Ok(Packed { header, attached, inline_sizes })
}

/// A message whose other parts are being fetched.
struct Reassembly<F> {
    parts: Vec<Option<Fetched>>,
    missing: usize,
    done: Option<F>,
}

/// Passes the whole message to `done`: at once, or after the fetches that it returns.
pub(super) fn reassemble<F: FnOnce(Result<Message<Fetched>>) + Send + 'static>(
    peer: &Peer,
    method: &str,
    message_id: MessageId,
    header: Reader<'_>,
    done: F,
) -> Vec<FetchId> {
    let parts = match unpack(peer, header) {
        Ok(parts) if parts.iter().any(Option::is_none) => parts,
        whole => {
            done(whole.map(assemble));
            return Vec::new();
        }
    };
    let absent: Vec<_> = (0..parts.len()).filter(|&index| parts[index].is_none()).collect();
    let reassembly = Arc::new(Mutex::new(Reassembly { parts, missing: absent.len(), done: Some(done) }));
    let mut fetches = Vec::new();
    for index in absent {
        let mut fetch = Fetch::new(key(FETCH_PART, method, &[message_id.0, index as u64]));
        fetch.is_tensor = index > 0;
        let shared = reassembly.clone();
        match peer.fetch(fetch, move |part| add(&shared, index, part)) {
            Ok(id) => fetches.push(id),
            Err(cause) => add(&reassembly, index, Err(cause)),
        }
    }
    fetches
}

fn unpack(peer: &Peer, mut header: Reader<'_>) -> Result<Vec<Option<Fetched>>> {
    let count = header.u64()?;
    if !(1..=MAX_TENSORS as u64 + 1).contains(&count) {
        return Err(Error::violation(format!("a call has {count} parts")));
    }
    let meter = peer.meter().ok_or_else(|| Code::Internal.because("a call came by no transport"))?;
    let mut parts: Vec<_> = (0..count).map(|_| None).collect();
    while !header.0.is_empty() {
        let (index, meta, bytes) = (header.u64()?, header.counted()?, header.counted()?);
        let place = usize::try_from(index).ok().and_then(|index| parts.get_mut(index));
        let place = place.ok_or_else(|| Error::violation(format!("part {index} of a call of {count}")))?;
        let mut data = meter.pool().take(bytes.len())?;
        data.copy_from_slice(bytes);
        *place = Some(Fetched { meta: Bytes::copy_from_slice(meta), data });
        if index > 0 {
            meter.counters.received(bytes.len() as u64);
        }
    }
    Ok(parts)
}

fn add(
    reassembly: &Mutex<Reassembly<impl FnOnce(Result<Message<Fetched>>)>>,
    index: usize,
    part: Result<Fetched>,
) {
    let mut state = reassembly.lock();
    state.missing -= 1;
    let outcome = match part {
        Ok(part) => {
            state.parts[index] = Some(part);
            if state.missing > 0 {
                return;
            }
            Ok(())
        }
        Err(cause) => Err(cause),
    };
    // It is gone if an earlier part has failed.
    let Some(done) = state.done.take() else { return };
    let outcome = outcome.map(|()| assemble(mem::take(&mut state.parts)));
    drop(state);
    done(outcome);
}

fn assemble(parts: Vec<Option<Fetched>>) -> Message<Fetched> {
    let mut parts = parts.into_iter().flatten();
    let note = parts.next().map_or_else(Bytes::new, |note| Bytes::from_owner(note.data));
    Message { note, tensors: parts.collect() }
}
