use sha2::{Digest, Sha256};

/// What the processes of a job prove to each other that they know. It cannot be printed.
///
/// Those that have none share the empty one, so there is one handshake for both cases.
#[derive(Clone)]
pub struct Secret {
    pub(crate) key: [u8; 32],
    is_set: bool,
}

impl Secret {
    pub(crate) fn new(text: &str) -> Self {
        let key = Sha256::new().chain_update("tfwire secret\0").chain_update(text).finalize().into();
        Self { key, is_set: !text.is_empty() }
    }

    /// Whether it keeps anybody out.
    pub fn is_set(&self) -> bool {
        self.is_set
    }
}
