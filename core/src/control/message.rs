//! What two endpoints say on their control socket, after the handshake.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use crate::codec::truncated;
use crate::proto::StreamId;
use crate::ticket::Token;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Message {
    /// Opens a session. The sender counts its peer as lost after `peer_timeout` without a heartbeat.
    Hello {
        token: Token,
        peer_timeout: Duration,
        name: String,
    },
    Welcome {
        incarnation: u64,
        peer_timeout: Duration,
    },
    /// Where the listener wants its streams to be dialed.
    Interfaces(Vec<SocketAddr>),
    /// A step in negotiating the main link.
    Link(Negotiate),
    /// A step in negotiating the link of a stream.
    Stream(StreamId, Negotiate),
    Heartbeat,
    /// The sender ends the session.
    Goodbye {
        #[serde(serialize_with = "serialize_reason")]
        reason: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Negotiate {
    Offer {
        transport: String,
        offer: Vec<u8>,
    },
    /// A link that needs a socket gets the one that is attached with this number.
    Answer {
        socket: u64,
        offer: Vec<u8>,
    },
    /// The sender's half of the link is connected.
    Up,
    /// The sender gives up on the transport that is being tried.
    Decline {
        #[serde(serialize_with = "serialize_reason")]
        reason: String,
    },
}

/// A message must fit in one record.
fn serialize_reason<S: Serializer>(reason: &str, serializer: S) -> Result<S::Ok, S::Error> {
    truncated(reason, 8 << 10).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{decode, encode};

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        let goodbye = |count| Message::Goodbye { reason: "€".repeat(count) };
        assert_eq!(decode(&encode(&goodbye(100_000))), Ok(goodbye((8 << 10) / 3)));
    }

    #[test]
    fn a_message_that_is_cut_short_is_refused() {
        let body = encode(&Message::Stream(7, Negotiate::Answer { socket: 1 << 40, offer: vec![1, 2, 3] }));
        assert!(decode::<Message>(&body).is_ok());
        assert!((0..body.len()).all(|len| decode::<Message>(&body[..len]).is_err()));
    }
}
