//! A collective's result, which NumPy and TensorFlow take without a copy.

use std::slice;
use std::sync::Arc;

use numpy::PyArray1;
use numpy::ndarray::ArrayView1;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::abi::Handle;
use crate::bindings::{Library, tfwire_buffer, tfwire_outcome, tfwire_output};
use crate::dlpack;

/// Memory from libtfwire's pool.
pub(crate) struct Buffer {
    library: &'static Library,
    handle: Handle<tfwire_buffer>,
    pub(crate) memory: tfwire_output,
}

// SAFETY: the memory belongs to the handle, which may be freed on any thread.
unsafe impl Send for Buffer {}
// SAFETY: nothing here reads or writes the memory.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the handle is this object's own.
        unsafe { self.library.tfwire_buffer_free(self.handle.get()) }
    }
}

/// The result of one collective.
#[pyclass(frozen, module = "tfwire._extension")]
pub(crate) struct Outcome {
    buffer: Arc<Buffer>,
    #[pyo3(get)]
    shape: Vec<usize>,
    /// As in `tfwire_outcome`.
    #[pyo3(get)]
    counts: Vec<usize>,
}

impl Outcome {
    /// # Safety
    /// libtfwire has just given `outcome`, and its buffer has no other owner.
    pub(crate) unsafe fn new(library: &'static Library, outcome: &tfwire_outcome) -> Self {
        let memory = tfwire_output { data: outcome.data, len: outcome.len };
        let buffer = Arc::new(Buffer { library, handle: Handle(outcome.buffer), memory });
        // SAFETY: by the caller. Neither pointer is null, even for no elements.
        let (shape, counts) = unsafe {
            (
                slice::from_raw_parts(outcome.shape, outcome.shape_len),
                slice::from_raw_parts(outcome.counts, outcome.counts_len),
            )
        };
        Self { buffer, shape: shape.to_vec(), counts: counts.to_vec() }
    }
}

#[pymethods]
impl Outcome {
    /// Its bytes, as an array of uint8.
    fn bytes<'py>(this: &Bound<'py, Self>) -> Bound<'py, PyArray1<u8>> {
        let tfwire_output { data, len } = this.get().buffer.memory;
        if len == 0 {
            return PyArray1::from_slice(this.py(), &[]);
        }
        // SAFETY: the array keeps this object, and so the memory.
        unsafe {
            let view = ArrayView1::from_shape_ptr(len, data.cast_const().cast());
            PyArray1::borrow_from_array(&view, this.clone().into_any())
        }
    }

    /// A DLPack capsule of a tensor with its shape, and the dtype of that name.
    fn dlpack<'py>(&self, py: Python<'py>, dtype: &str) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::capsule(py, self.buffer.clone(), &self.shape, dtype)
    }
}
