//! Streams on `wire://`, as fetches between two [`Endpoint`](tfwire::Endpoint)s.
//!
//! ```text
//! reader                           publisher
//! Join              <-->           Join       Never answered: its failure says that the other has gone.
//! Offer              -->                      Parked until there are elements, and answered with their sizes.
//! Take {room, limit} -->                      The oldest element, if it fits. The reader has the room already.
//! Pass               -->                      It has none for now, so others should be offered the elements.
//!                   <--            End        Answered once the reader has all that it took.
//! ```
//!
//! An offer binds nothing. So a reader that stalls or dies holds up no element that it has not taken, a
//! parked request holds no room, and no element is sent twice.

mod dealer;
mod feed;
mod meeting;
mod message;

pub(crate) use self::dealer::Dealer;
pub(crate) use self::feed::receive;
pub(crate) use self::meeting::dialing_endpoint;
pub(crate) use self::message::start;
