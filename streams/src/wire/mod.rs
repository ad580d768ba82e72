//! Streams on `wire://`, as fetches between two [`Endpoint`](tfwire::Endpoint)s.
//!
//! ```text
//! reader                     publisher
//! Join              <-->     Join        Never answered: its failure says that the other has gone.
//! Hello              -->                 Who it is, and whether it can map shared memory.
//! Offer              -->                 Parked until there are elements. The answer has the time that the
//!                                        publisher was blocked, and their sizes.
//! Take {room, limit} -->                 The oldest element, if it fits, or else the number of its slot. The
//!                                        reader has the room already.
//! Pass               -->                 It has none for now, so others should be offered the elements.
//!                   <--      HasEpochs   As soon as the publisher knows.
//!                   <--      EndEpoch    Answered once all its producers have asked. Until then it gets nothing.
//!                   <--      Turns       To the first reader, for equal shares: see `dealer`.
//!                   <--      End         Answered once the reader has all that it took.
//! ```
//!
//! An offer binds nothing. So a reader that stalls or dies holds up no element that it has not taken, a
//! parked request holds no room, and no element is sent twice.

mod dealer;
mod feed;
mod meeting;
mod message;
mod queues;

pub(crate) use self::dealer::Dealer;
pub(crate) use self::feed::receive;
pub(crate) use self::meeting::dialing_endpoint;
pub(crate) use self::message::{answer, start};
