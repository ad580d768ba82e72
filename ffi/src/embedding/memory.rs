use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use tfwire::{Buffer, Result};

use crate::runtime::runtime;
use crate::types::{array, into_handle, tfwire_buffer};

/// A result in the pool's memory.
#[repr(C)]
pub struct tfwire_memory {
    /// Aligned to 64.
    pub data: *mut c_void,
    /// Its bytes.
    pub len: usize,
    /// Owns `data`; the caller must free it.
    pub buffer: *mut tfwire_buffer,
}

impl From<Buffer> for tfwire_memory {
    fn from(buffer: Buffer) -> Self {
        let memory = buffer.segment();
        Self { data: memory.data.cast(), len: memory.len, buffer: into_handle(tfwire_buffer::new(buffer)) }
    }
}

pub(super) fn pooled(bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = runtime()?.pool().take(bytes.len())?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}

/// # Safety
/// `first` is null, or points to `len` elements that nothing else uses during `'a`.
pub(super) unsafe fn array_mut<'a, T>(first: *mut T, len: usize, name: &str) -> Result<&'a mut [T]> {
    // SAFETY: by the caller, and `array` checks the pointer.
    unsafe {
        let is_empty = array(first, len, name)?.is_empty();
        Ok(if is_empty { &mut [] } else { slice::from_raw_parts_mut(first, len) })
    }
}

/// # Safety
/// `first` is null, or a place for `len` elements during `'a`.
pub(super) unsafe fn outputs<'a, T>(
    first: *mut T,
    len: usize,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    // SAFETY: by the caller.
    unsafe { array_mut(first.cast(), len, name) }
}
