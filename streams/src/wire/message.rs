//! The keys and answers of a stream. Keys are text, because errors quote them.

use std::sync::mpsc;

use bytes::{Buf, Bytes};
use tfwire::{Code, Fetch, Fetched, Peer, Request, Result};

use crate::url::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ask {
    Join(Role),
    Offer,
    /// An element of over `limit` bytes is dropped, and answered with its size.
    Take {
        room: usize,
        limit: usize,
    },
    Pass,
    End,
}

impl Ask {
    pub(super) fn fetch(self) -> Fetch {
        let (key, most): (Bytes, _) = match self {
            Self::Join(Role::Reader) => ("stream/1 reader".into(), 0),
            Self::Join(Role::Publisher) => ("stream/1 publisher".into(), 0),
            Self::Offer => ("offer".into(), 0),
            Self::Take { room, limit } => (format!("take {room} {limit}").into(), room),
            Self::Pass => ("pass".into(), 0),
            Self::End => ("end".into(), 0),
        };
        Fetch::new(key).at_most(most)
    }

    pub(super) fn parse(key: &[u8]) -> Option<Self> {
        Some(match str::from_utf8(key).ok()? {
            "stream/1 reader" => Self::Join(Role::Reader),
            "stream/1 publisher" => Self::Join(Role::Publisher),
            "offer" => Self::Offer,
            "pass" => Self::Pass,
            "end" => Self::End,
            key => {
                let (room, limit) = key.strip_prefix("take ")?.split_once(' ')?;
                Self::Take { room: room.parse().ok()?, limit: limit.parse().ok()? }
            }
        })
    }
}

/// Answers with no element, but the sizes of some or of none.
pub(super) fn answer(request: Request, sizes: impl IntoIterator<Item = usize>) {
    let sizes = sizes.into_iter().flat_map(|size| (size as u64).to_le_bytes());
    request.reply(Bytes::from_iter(sizes), Bytes::new());
}

/// The sizes in an [`answer`].
pub(super) fn sizes(answer: &Fetched) -> impl Iterator<Item = usize> {
    answer
        .meta
        .chunks_exact(size_of::<u64>())
        .map(|mut size| size.get_u64_le().try_into().unwrap_or(usize::MAX))
}

pub(super) fn refuse(request: Request) {
    request.fail(Code::FailedPrecondition.because("that is out of turn, or of another version of tfwire"));
}

/// Starts a fetch, and returns what waits for it.
pub(crate) fn start(peer: &Peer, fetch: Fetch) -> impl FnOnce() -> Result<Fetched> + use<> {
    let (sender, receiver) = mpsc::sync_channel(1);
    let started = peer.fetch(fetch, move |result| _ = sender.send(result));
    move || {
        started.and_then(|_| receiver.recv().map_err(|_| Code::Aborted.because("the endpoint is closed"))?)
    }
}
