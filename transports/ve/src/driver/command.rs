//! What other threads ask of the driver's.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tfwire_api::{Result, Segment};

use super::card::Card;
use super::health::stopped;

pub(crate) enum Command {
    Copy(CopyRequest),
    Run(Box<dyn FnOnce(&Card) + Send>),
    /// Fail what is waiting, and end the VE process.
    Stop,
}

/// Its memory must stay valid until its callback has run.
pub(crate) struct CopyRequest {
    pub(crate) from: Segment,
    pub(crate) to: Segment,
    /// Once this is set, no further chunk is started, and the result says nothing about the bytes.
    pub(crate) abandoned: Option<Arc<AtomicBool>>,
    pub(crate) callback: Callback,
}

/// Is called exactly once with a copy's result: with an error if it is dropped, as when the driver has
/// stopped.
pub(crate) struct Callback(Option<Box<dyn FnOnce(Result<()>) + Send>>);

impl Callback {
    pub(crate) fn new(callback: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        Self(Some(Box::new(callback)))
    }

    pub(crate) fn call(mut self, result: Result<()>) {
        self.deliver(result);
    }

    fn deliver(&mut self, result: Result<()>) {
        if let Some(callback) = self.0.take() {
            callback(result);
        }
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.deliver(Err(stopped()));
        }
    }
}
