//! What handles and the control thread ask of the engine, which alone touches a connection.

use bytes::Bytes;
use tfwire_api::{Link, Segment, Side};

use super::message::OnSent;
use super::{Peer, PeerId};
use crate::proto::{Done, Offered, Reply, RequestId, StreamId};
use crate::{Error, Fetch, Result, Tag};

pub(crate) enum Command {
    Open(Peer),
    Attach {
        peer: Peer,
        link: Box<dyn Link>,
        transport: String,
        /// This side's part in opening streams, if the transport allows them.
        streams: Option<Side>,
    },
    /// Without a link, opening it has failed.
    AddStream {
        peer: Peer,
        id: StreamId,
        link: Option<Box<dyn Link>>,
    },
    Fetch {
        peer: Peer,
        id: RequestId,
        fetch: Fetch,
        done: Done,
    },
    Cancel {
        peer: PeerId,
        id: RequestId,
    },
    Place {
        peer: PeerId,
        id: RequestId,
        memory: Option<Segment>,
    },
    Reply {
        peer: PeerId,
        id: RequestId,
        reply: Result<Reply>,
    },
    Send {
        peer: Peer,
        tag: Tag,
        data: Bytes,
        sent: OnSent,
    },
    Sent(OnSent),
    Accept {
        peer: Peer,
        tag: Tag,
        offered: Offered,
        fetch: Fetch,
        done: Done,
    },
    Decline {
        peer: PeerId,
        id: RequestId,
    },
    Wake(PeerId),
    /// The peer has gone, but what it sent before that may still be on the link.
    Drain {
        peer: PeerId,
        cause: Error,
    },
    Fail {
        peer: PeerId,
        cause: Error,
    },
    /// Frees the pool's buffers that have long been idle.
    Trim,
    Stop,
}

impl Command {
    /// Whose connection it changes.
    pub(crate) fn peer(&self) -> Option<PeerId> {
        match self {
            Self::Open(peer)
            | Self::Attach { peer, .. }
            | Self::AddStream { peer, .. }
            | Self::Fetch { peer, .. }
            | Self::Send { peer, .. }
            | Self::Accept { peer, .. } => Some(peer.id()),
            Self::Cancel { peer, .. }
            | Self::Place { peer, .. }
            | Self::Reply { peer, .. }
            | Self::Decline { peer, .. }
            | Self::Wake(peer)
            | Self::Drain { peer, .. }
            | Self::Fail { peer, .. } => Some(*peer),
            Self::Sent(_) | Self::Trim | Self::Stop => None,
        }
    }
}
