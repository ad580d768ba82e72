//! The commands of a stream, which are the keys of fetches, and their responses. Keys are text because errors
//! quote them.

use std::sync::mpsc;

use bytes::{Buf, Bytes};
use tfwire::{Code, Fetch, Fetched, Peer, Request, Result};

use crate::net::url::Role;
use crate::shared::SlotAddress;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    Join(Role),
    Hello {
        /// Identifies the reader to all its producers, which sort their readers by it.
        id: u64,
        buffer_bytes: usize,
        message_bytes: usize,
        slot_address: Option<SlotAddress>,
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

impl Command {
    pub(super) fn fetch(self) -> Fetch {
        let key: Bytes = match self {
            Self::Join(Role::Reader) => "stream/2 reader".into(),
            Self::Join(Role::Publisher) => "stream/2 publisher".into(),
            Self::Hello { id, buffer_bytes, message_bytes, slot_address } => {
                let slot_address = slot_address.map_or("none".into(), |it| it.to_string());
                format!("hello {id} {buffer_bytes}/{message_bytes} {slot_address}").into()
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
            ["hello", id, limits, slot_address] => {
                let (buffer_bytes, message_bytes) = limits.split_once('/')?;
                Self::Hello {
                    id: id.parse().ok()?,
                    buffer_bytes: buffer_bytes.parse().ok()?,
                    message_bytes: message_bytes.parse().ok()?,
                    slot_address: slot_address.parse().ok(),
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

/// Responds with some numbers, or none, in place of an element.
pub(super) fn respond(request: Request, numbers: impl IntoIterator<Item = u64>) {
    request.reply(Bytes::from_iter(numbers.into_iter().flat_map(u64::to_le_bytes)), Bytes::new());
}

/// The numbers in a response that [`respond`] made.
pub(super) fn numbers(response: &Fetched) -> impl Iterator<Item = u64> {
    response.meta.chunks_exact(size_of::<u64>()).map(|mut number| number.get_u64_le())
}

pub(super) fn refuse(request: Request) {
    request.fail(
        Code::FailedPrecondition.because("unexpected request; do both sides run the same version of tfwire?"),
    );
}

pub(crate) fn fetch_and_wait(peer: &Peer, fetch: Fetch) -> Result<Fetched> {
    let (sender, receiver) = mpsc::sync_channel(1);
    peer.fetch(fetch, move |result| _ = sender.send(result))?;
    receiver.recv().map_err(|_| Code::Aborted.because("the endpoint is closed"))?
}
