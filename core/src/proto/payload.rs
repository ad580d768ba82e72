//! The bytes of a tensor that is being sent, wherever they live.

use std::sync::Arc;

use bytes::Bytes;
use tfwire_api::Segment;

use crate::lend;

/// Its owner learns that it has been sent when the last slice of it is dropped.
#[derive(Clone)]
pub(crate) enum Payload {
    Host(Bytes),
    /// Never empty.
    Device {
        memory: Segment,
        owner: Arc<dyn Send + Sync>,
    },
}

impl Payload {
    pub(super) fn segment(&self) -> Segment {
        match self {
            Self::Host(bytes) => bytes[..].into(),
            Self::Device { memory, .. } => *memory,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.segment().len
    }

    pub(super) fn slice(&self, offset: usize, len: usize) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(bytes.slice(offset..offset + len)),
            Self::Device { memory, owner } => {
                Self::Device { memory: memory.slice(offset, len), owner: owner.clone() }
            }
        }
    }

    /// The same bytes in `copy`. The original is kept until they have been sent, since its owner may then
    /// exit.
    pub(super) fn copied_to(self, copy: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self::Host(lend(copy, self))
    }
}
