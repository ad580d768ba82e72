//! What the [protocol](crate::protocol) needs from the world: real links, or a simulator's.

pub(crate) mod control;

use tfwire::api::Segment;

use crate::monitor::Time;
use crate::network::control::Control;
use crate::reduce::Fold;
use crate::{CollectiveId, Rank};

/// What a message of data is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Header {
    /// The view in which its collective was started.
    pub(crate) view: u64,
    /// The same at the ranks that have started the same collective, and only at those.
    pub(crate) collective: u64,
    /// Its place in the schedule.
    pub(crate) message_id: u64,
}

/// A rank fits in this many bits.
pub(crate) const RANK_BITS: u32 = 20;

/// The latest start of a collective that a rank knows of, and whose it is, in one word.
///
/// The time is by the group's common clock. It wraps round after 203 days.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LastStart(pub(crate) u64);

impl LastStart {
    pub(crate) fn new(time: Time, rank: Rank) -> Self {
        Self(time << RANK_BITS | rank as u64)
    }

    pub(crate) fn rank(self) -> Rank {
        self.0 as Rank % (1 << RANK_BITS)
    }

    /// Zero, if it is the earlier one.
    pub(crate) fn micros_after(self, other: Self) -> u64 {
        let time = |start: Self| start.0 >> RANK_BITS << RANK_BITS;
        (time(self).wrapping_sub(time(other)) as i64 >> RANK_BITS).max(0) as u64
    }

    /// Keeps the later of the two.
    pub(crate) fn merge(&mut self, other: Self) {
        if other.micros_after(*self) > 0 {
            *self = other;
        }
    }
}

/// Names the sequence that a transfer belongs to, when that ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token {
    pub(crate) id: CollectiveId,
    pub(crate) run: usize,
    pub(crate) sequence: usize,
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

    /// By this process's own clock.
    fn now(&self) -> Time;

    /// Connects to a rank, if that is yet to be done, so that its loss is noticed.
    fn connect(&mut self, rank: Rank);

    /// The ranks that this one has connected to, or heard from.
    fn contacts(&self) -> Vec<Rank>;

    /// Messages of data may overtake each other.
    ///
    /// # Safety
    /// `data` is readable and does not change until the send has ended.
    unsafe fn send(
        &mut self,
        to: Rank,
        header: Header,
        last_start: LastStart,
        data: Segment,
        token: Token,
    ) -> Sending;

    /// [`Protocol::fetched`](crate::protocol::Protocol::fetched) will follow, unless this fails.
    ///
    /// # Safety
    /// `into` is writable, has the message's length, and is left alone until then.
    unsafe fn fetch(&mut self, message: Self::Message, into: Segment, token: Token) -> tfwire::Result<()>;

    /// How many bytes of sends must be under way to keep the link to a rank busy, beyond those that it has
    /// taken.
    fn window(&self, _to: Rank) -> usize {
        0
    }

    /// Has another thread do a fold, if this one has enough to do with the links, and says whether it does.
    /// Then [`Protocol::fetched`](crate::protocol::Protocol::fetched) will follow.
    ///
    /// # Safety
    /// As for [`Fold::run`], until then.
    unsafe fn offload(&mut self, _fold: Fold, _peers: &[Rank], _token: Token) -> bool {
        false
    }

    /// These arrive in order, and after the data whose sends had ended.
    fn send_control(&mut self, to: Rank, control: Control);

    /// Ends the connection to a rank, and with it every transfer.
    fn disconnect(&mut self, rank: Rank);
}
