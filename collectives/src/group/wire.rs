//! A group's messages as the core carries them.

use serde::{Deserialize, Serialize};
use tfwire::{Bytes, Code, Error, Incoming, Result, Tag};
use twox_hash::XxHash3_64;

use crate::Rank;
use crate::arena::Invitation;
use crate::message::Control;
use crate::network::Header;

/// A tag's second word has the sender's rank in this many bits, and the view above them.
const RANK_BITS: u32 = 20;
pub(super) const MOST_RANKS: usize = 1 << RANK_BITS;
/// In place of the view, for an [`Envelope`].
const ORDERED: u64 = u64::MAX >> RANK_BITS;

/// What a rank sends in order, beside data.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Envelope {
    /// The first, by which the other side learns whose connection it is.
    Hello,
    Arena(Invitation),
    Control(Control),
    /// For whoever has formed the group.
    Note(Vec<u8>),
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Data(Header),
    /// With its number.
    Envelope(u64),
}

pub(super) fn channel(group: &str) -> u64 {
    XxHash3_64::oneshot(group.as_bytes())
}

pub(crate) fn channel_of(tag: Tag) -> u64 {
    tag[0]
}

pub(super) fn tag(channel: u64, from: Rank, kind: Kind) -> Tag {
    let Header { view, collective, part } = match kind {
        Kind::Data(header) => header,
        Kind::Envelope(number) => Header { view: ORDERED, collective: 0, part: number },
    };
    [channel, view << RANK_BITS | from as u64, collective, part]
}

/// The sender, and what the message is.
pub(super) fn parse([_, source, collective, part]: Tag) -> (Rank, Kind) {
    let (from, view) = (source as usize % MOST_RANKS, source >> RANK_BITS);
    (from, if view == ORDERED { Kind::Envelope(part) } else { Kind::Data(Header { view, collective, part }) })
}

impl Envelope {
    pub(super) fn encode(&self) -> Bytes {
        postcard::to_stdvec(self).expect("it is plain data").into()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes)
            .map_err(|cause| Code::Internal.because(format!("a rank's message is garbled: {cause}")))
    }
}

/// Answers a `Hello` for a group that has closed here. A rank that knows already ignores the repeated number.
pub(crate) fn refuse(message: &Incoming, rank: Rank, cause: &Error) {
    if let (_, Kind::Envelope(0)) = parse(message.tag) {
        let ending = Envelope::Control(Control::Ending { cause: cause.clone().into(), running: Vec::new() });
        let tag = tag(channel_of(message.tag), rank, Kind::Envelope(0));
        // If it cannot be sent, the rank hears of the end of the connection.
        let _ = message.peer.send(tag, ending.encode(), || {});
    }
}
