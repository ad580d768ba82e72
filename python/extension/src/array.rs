//! A NumPy array's memory and type, as libtfwire takes them.

use std::ffi::CStr;

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::bindings::tfwire_output;

/// An array whose elements lie in row-major order, with no gaps.
pub(crate) struct Array<'py> {
    /// NumPy does not move the memory of an array that is referred to.
    object: Bound<'py, PyUntypedArray>,
    pub(crate) memory: tfwire_output,
    /// A copy, since another thread may reshape the array.
    pub(crate) shape: SmallVec<[usize; 4]>,
    pub(crate) is_writable: bool,
}

impl<'py> Array<'py> {
    /// There is none for any other object.
    pub(crate) fn of(object: &Bound<'py, PyAny>) -> Option<Self> {
        let object = object.cast::<PyUntypedArray>().ok()?;
        let dtype = object.dtype();
        if !object.is_c_contiguous() || !object.is_aligned() || dtype.has_object() {
            return None;
        }
        // SAFETY: it is an array, and this thread holds the GIL.
        let fields = unsafe { &*_PyArray_GET_ITEM_DATA(object.as_array_ptr()) };
        Some(Self {
            object: object.clone(),
            memory: tfwire_output { data: fields.data.cast(), len: object.len() * dtype.itemsize() },
            shape: SmallVec::from_slice(object.shape()),
            is_writable: fields.flags & NPY_ARRAY_WRITEABLE != 0,
        })
    }

    /// Its dtype's name, if that is one of NumPy's own which collectives carry.
    pub(crate) fn dtype(&self) -> Option<&'static CStr> {
        let dtype = self.object.dtype();
        if dtype.is_native_byteorder() == Some(false) {
            return None;
        }
        Some(match (dtype.kind(), dtype.itemsize()) {
            (b'b', 1) => c"bool",
            (b'i', 1) => c"int8",
            (b'i', 2) => c"int16",
            (b'i', 4) => c"int32",
            (b'i', 8) => c"int64",
            (b'u', 1) => c"uint8",
            (b'u', 2) => c"uint16",
            (b'u', 4) => c"uint32",
            (b'u', 8) => c"uint64",
            (b'f', 2) => c"float16",
            (b'f', 4) => c"float32",
            (b'f', 8) => c"float64",
            (b'c', 8) => c"complex64",
            (b'c', 16) => c"complex128",
            _ => return None,
        })
    }
}
