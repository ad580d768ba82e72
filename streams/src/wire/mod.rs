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
//! Pass               -->                 It has no room for now, so others should be offered the elements.
//!                   <--      HasEpochs   As soon as the publisher knows.
//!                   <--      EndEpoch    Answered once all its producers have asked. Until then it gets
//! nothing.
//!                   <--      Turns       To the first reader, for equal shares: see `dispatcher`.
//!                   <--      End         Answered once the reader has all that it took.
//! ```
//!
//! An offer reserves nothing: an element stays available to every reader until one takes it. So a reader
//! that stalls or dies delays no element that it has not taken, a waiting `Offer` holds no memory, and no
//! element is sent twice.

mod dispatcher;
mod message;
mod queues;
mod receiver;
mod session;

pub(crate) use self::dispatcher::Dispatcher;
pub(crate) use self::message::fetch_and_wait;
pub(crate) use self::receiver::receive;
pub(crate) use self::session::dialing_endpoint;
