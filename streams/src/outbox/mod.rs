//! A publisher's messages, from the time that they are written until they are sent.

mod budget;
mod message;
mod sink;

pub(crate) use self::budget::Budget;
pub use self::message::Reserved;
pub(crate) use self::message::{MessageMemory, Outgoing};
pub(crate) use self::sink::Sink;
