//! What the [protocol](crate::protocol) needs from the world: real links, or a simulator's.

use tfwire::api::Segment;

use crate::message::Control;
use crate::{CollectiveId, Rank};

/// What a message of data is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Header {
    /// The view in which its collective was started.
    pub(crate) view: u64,
    /// The same at the ranks that have started the same collective, and only at those.
    pub(crate) collective: u64,
    /// Its place in the schedule.
    pub(crate) part: u64,
}

/// Names the lane that a transfer belongs to, when that ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token {
    pub(crate) id: CollectiveId,
    pub(crate) run: usize,
    pub(crate) lane: usize,
}

/// A message that has arrived. Dropping it discards it.
pub(crate) trait Message {
    fn len(&self) -> usize;

    /// Its bytes, which never move, unless they are still to be [fetched](Network::fetch).
    fn bytes(&self) -> Option<&[u8]>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sending {
    /// The bytes have been copied to where the peer finds them.
    Done,
    /// [`Protocol::sent`](crate::protocol::Protocol::sent) will follow.
    Pending,
    /// As `Pending`, but only because the arena was full. That says nothing of the link's length.
    Diverted,
}

/// No method calls back into the protocol. A send that fails says nothing, since the loss of the peer will.
pub(crate) trait Network {
    type Message: Message;

    /// Connects to a rank, if that is yet to be done, so that its loss is noticed.
    fn connect(&mut self, rank: Rank);

    /// The ranks that this one has connected to, or heard from.
    fn contacts(&self) -> Vec<Rank>;

    /// Messages of data may overtake each other.
    ///
    /// # Safety
    /// `data` is readable and does not change until the send has ended.
    unsafe fn send(&mut self, to: Rank, header: Header, data: Segment, token: Token) -> Sending;

    /// [`Protocol::fetched`](crate::protocol::Protocol::fetched) will follow, unless this fails.
    ///
    /// # Safety
    /// `into` is writable, has the message's length, and is left alone until then.
    unsafe fn fetch(&mut self, message: Self::Message, into: Segment, token: Token) -> tfwire::Result<()>;

    /// These arrive in order, and after the data whose sends had ended.
    fn send_control(&mut self, to: Rank, control: Control);

    /// Ends the connection to a rank, and with it every transfer.
    fn disconnect(&mut self, rank: Rank);
}
