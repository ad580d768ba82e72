//! The keys and answers of a stream. Keys are text, because errors quote them.

use std::sync::mpsc;

use bytes::{Buf, Bytes};
use tfwire::{Code, Fetch, Fetched, Peer, Request, Result};

use crate::shared::Invitation;
use crate::url::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ask {
    Join(Role),
    Hello {
        /// The same for all of a reader's producers, which put their readers in its order.
        id: u64,
        buffer_bytes: usize,
        message_bytes: usize,
        invitation: Option<Invitation>,
    },
    Offer,
    /// An element of over `limit` bytes is dropped, and answered with its size.
    Take {
        room: usize,
        limit: usize,
    },
    Pass,
    HasEpochs,
    EndEpoch,
    Turns(u64),
    End,
}

impl Ask {
    pub(super) fn fetch(self) -> Fetch {
        let key: Bytes = match self {
            Self::Join(Role::Reader) => "stream/2 reader".into(),
            Self::Join(Role::Publisher) => "stream/2 publisher".into(),
            Self::Hello { id, buffer_bytes, message_bytes, invitation } => {
                let invitation = invitation.map_or("none".into(), |it| it.to_string());
                format!("hello {id} {buffer_bytes}/{message_bytes} {invitation}").into()
            }
            Self::Offer => "offer".into(),
            Self::Take { room, limit } => format!("take {room} {limit}").into(),
            Self::Pass => "pass".into(),
            Self::HasEpochs => "epochs".into(),
            Self::EndEpoch => "end-epoch".into(),
            Self::Turns(count) => format!("turns {count}").into(),
            Self::End => "end".into(),
        };
        Fetch::new(key).at_most(if let Self::Take { room, .. } = self { room } else { 0 })
    }

    pub(super) fn parse(key: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(key).ok()?.split(' ');
        Some(match [(); 4].map(|()| words.next().unwrap_or_default()) {
            ["stream/2", "reader", "", ""] => Self::Join(Role::Reader),
            ["stream/2", "publisher", "", ""] => Self::Join(Role::Publisher),
            ["hello", id, limits, invitation] => {
                let (buffer_bytes, message_bytes) = limits.split_once('/')?;
                Self::Hello {
                    id: id.parse().ok()?,
                    buffer_bytes: buffer_bytes.parse().ok()?,
                    message_bytes: message_bytes.parse().ok()?,
                    invitation: invitation.parse().ok(),
                }
            }
            ["offer", "", "", ""] => Self::Offer,
            ["take", room, limit, ""] => Self::Take { room: room.parse().ok()?, limit: limit.parse().ok()? },
            ["pass", "", "", ""] => Self::Pass,
            ["epochs", "", "", ""] => Self::HasEpochs,
            ["end-epoch", "", "", ""] => Self::EndEpoch,
            ["turns", count, "", ""] => Self::Turns(count.parse().ok()?),
            ["end", "", "", ""] => Self::End,
            _ => return None,
        })
    }
}

/// Answers with no element, but some numbers or none.
pub(crate) fn answer(request: Request, numbers: impl IntoIterator<Item = u64>) {
    request.reply(Bytes::from_iter(numbers.into_iter().flat_map(u64::to_le_bytes)), Bytes::new());
}

/// Those of an [`answer`].
pub(super) fn numbers(answer: &Fetched) -> impl Iterator<Item = u64> {
    answer.meta.chunks_exact(size_of::<u64>()).map(|mut number| number.get_u64_le())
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
