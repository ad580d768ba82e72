//! Exports pool memory by DLPack. NumPy's export would take the GIL on whichever thread frees the tensor.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::outcome::Buffer;

/// Whoever takes the tensor renames its capsule.
const UNUSED: &CStr = c"dltensor";
const CPU: [i32; 2] = [1, 0];
const TYPE_CODES: [(&str, u8); 5] = [("int", 0), ("uint", 1), ("float", 2), ("bfloat", 4), ("complex", 5)];
const BOOL: (u8, u8) = (6, 8);

/// A `DLManagedTensor`, followed by what it points to.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    owned: (Arc<Buffer>, Vec<i64>),
}

pub(crate) fn capsule<'py>(
    py: Python<'py>,
    buffer: Arc<Buffer>,
    shape: &[usize],
    dtype: &str,
) -> PyResult<Bound<'py, PyCapsule>> {
    let len = |bits: u8| shape.iter().product::<usize>() * usize::from(bits / 8);
    let (code, bits) = (parse(dtype).filter(|&(_, bits)| len(bits) == buffer.memory.len))
        .ok_or_else(|| PyValueError::new_err(format!("the result is not of {dtype}")))?;
    let shape: Vec<_> = shape.iter().map(|&size| size as i64).collect();
    let managed = Box::new(Managed {
        data: buffer.memory.data,
        device: CPU,
        dimensions: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: ptr::null(),
        byte_offset: 0,
        context: ptr::null_mut(),
        deleter: delete,
        owned: (buffer, shape),
    });
    let pointer = NonNull::from(Box::leak(managed)).cast();
    // SAFETY: the tensor lives until its deleter is called, by its taker or else by the capsule.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, pointer, UNUSED, Some(delete_if_unused)) }
}

/// The code and the bits.
fn parse(dtype: &str) -> Option<(u8, u8)> {
    if dtype == "bool" {
        return Some(BOOL);
    }
    TYPE_CODES.iter().find_map(|&(kind, code)| Some((code, dtype.strip_prefix(kind)?.parse().ok()?)))
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it was leaked in `capsule`, and DLPack has this called once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, which owns the tensor for as long as it has its first name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}
