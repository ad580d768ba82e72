use std::sync::OnceLock;

use tfwire_api::{Error, ErrorKind, Result};

/// The card's first fault. The VE's memory is undefined after one, so all later work fails with it.
#[derive(Default)]
pub(crate) struct Health(OnceLock<Error>);

impl Health {
    pub(crate) fn status(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }

    pub(crate) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        let fault = |cause| ErrorKind::Broken.because(format!("the Vector Engine is out of use: {cause}"));
        result.map_err(|cause| self.0.get_or_init(|| fault(cause)).clone())
    }
}

pub(crate) fn stopped() -> Error {
    ErrorKind::Broken.because("the VE process has been ended")
}
