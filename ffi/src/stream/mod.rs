//! Streams of tensors. Options and signatures are JSON, so that they can grow without a change of ABI.

mod element;
mod publisher;
mod reserved;
mod service;
mod subscriber;
mod wait;

pub use self::element::*;
pub use self::publisher::*;
pub use self::reserved::*;
pub use self::service::*;
pub use self::subscriber::*;
pub use self::wait::*;
use crate::types::tfwire_status;

/// A message of a stream is malformed.
pub const TFWIRE_DATA_LOSS: tfwire_status = 15;
