use std::ops::{Deref, DerefMut};
use std::{fmt, mem, ptr, slice};

use tfwire_api::Segment;
use tfwire_api::fork::Origin;

use super::block::Block;
use super::{ALIGNMENT, Pool, Purpose};

/// Memory from a [`Pool`], which gets it back when this is dropped. It is aligned to [`ALIGNMENT`].
#[derive(Default)]
pub struct Buffer {
    /// An empty buffer has none.
    loan: Option<Loan>,
    len: usize,
}

struct Loan {
    pool: Pool,
    block: Block,
    purpose: Purpose,
    origin: Origin,
}

impl Buffer {
    pub(super) fn new(pool: Pool, block: Block, purpose: Purpose, len: usize) -> Self {
        Self { loan: Some(Loan { pool, block, purpose, origin: Origin::here() }), len }
    }

    /// The addresses, which do not change when the buffer is moved.
    pub fn segment(&self) -> Segment {
        let nowhere = Segment::host(ptr::without_provenance_mut(ALIGNMENT), 0);
        self.loan.as_ref().map_or(nowhere, |loan| loan.block.memory().slice(0, self.len))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: a block is initialised, and this buffer alone has it.
        unsafe { slice::from_raw_parts(self.segment().data, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.segment().data, self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(Loan { pool, block, purpose, origin }) = self.loan.take() else { return };
        if origin.is_inherited() {
            // Registered pages may not have been inherited, and then their addresses are another mapping's.
            mem::forget(block);
        } else {
            pool.give_back(block, purpose);
        }
    }
}
