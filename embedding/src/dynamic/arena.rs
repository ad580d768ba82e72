//! An array that grows without being copied, and takes memory only where it has been written.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut, RemapOptions};
use tfwire::{Code, Result};

const HUGE_PAGE: usize = 2 << 20;
/// Huge pages are used from this size on, beside which a half-empty last page is little waste.
const HUGE_FROM: usize = 4 << 20;

/// Its elements start as zeros.
pub(super) struct Arena<T> {
    mapping: Option<MmapMut>,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { mapping: None, len: 0, element: PhantomData }
    }
}

impl<T: Pod> Arena<T> {
    /// Makes it at least this long.
    pub(super) fn grow_to(&mut self, len: usize) -> Result<()> {
        self.reserve(len)?;
        self.len = self.len.max(len);
        Ok(())
    }

    /// Reserves the address space for this length.
    pub(super) fn reserve(&mut self, len: usize) -> Result<()> {
        let bytes = len.saturating_mul(size_of::<T>());
        if bytes > self.mapping.as_ref().map_or(0, |it| it.len()) {
            self.map(bytes).ok_or_else(|| {
                Code::ResourceExhausted.because(format!("no memory for {bytes} bytes of a dynamic table"))
            })?;
        }
        Ok(())
    }

    fn map(&mut self, needed: usize) -> Option<()> {
        let bytes = needed.checked_add(needed / 4)?;
        let bytes = bytes.checked_next_multiple_of(if needed < HUGE_FROM { 4096 } else { HUGE_PAGE })?;
        match &mut self.mapping {
            // SAFETY: the mapping is anonymous, so all of the longer one is valid, and nothing borrows it.
            Some(mapping) => unsafe { mapping.remap(bytes, RemapOptions::new().may_move(true)) }.ok()?,
            None => self.mapping = Some(MmapMut::map_anon(bytes).ok()?),
        }
        let advice = if needed < HUGE_FROM { Advice::NoHugePage } else { Advice::HugePage };
        // Huge pages make random reads miss the TLB less. If there are none, small pages work too.
        let _ = self.mapping.as_ref()?.advise(advice);
        Some(())
    }
}

impl<T: Pod> Deref for Arena<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.mapping.as_ref().map_or(&[], |it| bytemuck::cast_slice(&it[..self.len * size_of::<T>()]))
    }
}

impl<T: Pod> DerefMut for Arena<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let bytes = self.len * size_of::<T>();
        self.mapping.as_mut().map_or(&mut [], |it| bytemuck::cast_slice_mut(&mut it[..bytes]))
    }
}
