//! A group's messages as the core carries them.

use serde::{Deserialize, Serialize};
use tfwire::{Bytes, Code, Error, Incoming, Result, Tag};
use twox_hash::XxHash3_64;

use crate::Rank;
use crate::arena::RingAddress;
use crate::network::control::Control;
use crate::network::{Header, LastStart, RANK_BITS};

pub(super) const MOST_RANKS: usize = 1 << RANK_BITS;
/// A tag's second word has the view above the sender's rank. These stand in its place if there is none.
const ORDERED: u64 = u64::MAX >> RANK_BITS;
const TIMELINE: u64 = ORDERED - 1;

/// What a rank sends in order, beside data.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Ordered {
    /// The first, by which the other side learns whose connection it is.
    Hello,
    Arena(RingAddress),
    Control(Control),
    /// For whoever has formed the group.
    User(Vec<u8>),
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Data(Header, LastStart),
    /// With its number.
    Ordered(u64),
    /// For the [timeline](crate::monitor::timeline), which outlives the group.
    Timeline,
}

pub(super) fn channel(group: &str) -> u64 {
    XxHash3_64::oneshot(group.as_bytes())
}

pub(crate) fn channel_of(tag: Tag) -> u64 {
    tag[0]
}

pub(super) fn tag(channel: u64, from: Rank, kind: Kind) -> Tag {
    let source = |view: u64| view << RANK_BITS | from as u64;
    match kind {
        Kind::Data(Header { view, collective, message_id }, last_start) => {
            [channel, source(view), collective, message_id, last_start.0]
        }
        Kind::Ordered(number) => [channel, source(ORDERED), 0, number, 0],
        Kind::Timeline => [channel, source(TIMELINE), 0, 0, 0],
    }
}

/// The sender, and what the message is.
pub(crate) fn parse([_, source, collective, message_id, last_start]: Tag) -> (Rank, Kind) {
    let kind = match source >> RANK_BITS {
        ORDERED => Kind::Ordered(message_id),
        TIMELINE => Kind::Timeline,
        view => Kind::Data(Header { view, collective, message_id }, LastStart(last_start)),
    };
    (source as usize % MOST_RANKS, kind)
}

impl Ordered {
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
    if let (_, Kind::Ordered(0)) = parse(message.tag) {
        let ending =
            Ordered::Control(Control::Ending { cause: cause.clone(), running: Vec::new(), lost: Vec::new() });
        let tag = tag(channel_of(message.tag), rank, Kind::Ordered(0));
        // If it cannot be sent, the rank sees the end of the connection.
        let _ = message.peer.send(tag, ending.encode(), || {});
    }
}
