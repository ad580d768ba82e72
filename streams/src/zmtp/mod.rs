//! ZeroMQ's PUSH, PULL, PUB and SUB sockets, as version 3.0 of its wire protocol without security.
//!
//! libzmq allocates a message before its reader can see the size, limits its queues by count alone, and
//! aligns nothing. Here a frame is first checked against the limit and the cap, and then goes from the
//! kernel straight into a pool buffer that a tensor can keep.
//!
//! Each connection has a thread that blocks on it, and a second if it sends.

mod codec;
mod heartbeat;
mod receiver;
mod sender;
mod socket;

pub(crate) use self::receiver::receive;
pub(crate) use self::sender::Sender;
