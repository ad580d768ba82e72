use std::panic::{AssertUnwindSafe, catch_unwind};

use tfwire::{Code, Result};

use crate::Outcome;

/// A callback that is called exactly once: with a failure, if it is dropped before that.
pub(crate) struct Done<T = Outcome>(Option<Box<dyn FnOnce(Result<T>) + Send>>);

impl<T> Done<T> {
    pub(crate) fn new(done: impl FnOnce(Result<T>) + Send + 'static) -> Self {
        Self(Some(Box::new(done)))
    }

    pub(crate) fn complete(&mut self, result: Result<T>) {
        if let Some(done) = self.0.take() {
            let _ = catch_unwind(AssertUnwindSafe(|| done(result)));
        }
    }
}

impl<T> Drop for Done<T> {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.complete(Err(Code::Internal.because("the group has stopped after a fault in tfwire")));
        }
    }
}
