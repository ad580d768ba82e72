//! A group, and the ways to run collectives on it.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::abi::Handle;
use crate::array::Array;
use crate::bindings::{
    Library, TFWIRE_OK, tfwire_bytes, tfwire_collective, tfwire_exchange, tfwire_gpu_output, tfwire_group,
    tfwire_output, tfwire_status,
};
use crate::outcome::Outcome;
use crate::request::{Outputs, Request};

/// Collectives without a name are matched by their order, whatever they do.
const UNNAMED: &CStr = c"(unnamed)";

/// These ranks of the job, or all if there are none.
///
/// `error` makes an exception of a status and a message. `start_error` does so for a call that did not start.
#[pyclass(frozen, module = "tfwire._extension")]
pub(crate) struct Group {
    pub(crate) library: &'static Library,
    pub(crate) handle: Handle<tfwire_group>,
    error: Py<PyAny>,
    start_error: Py<PyAny>,
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>, ranks: Vec<usize>, error: Py<PyAny>, start_error: Py<PyAny>) -> PyResult<Self> {
        let mut group = Self { library: Library::get()?, handle: Handle::NULL, error, start_error };
        // SAFETY: the ranks are that many, and the handle is a place for the result.
        let status = unsafe {
            group.library.tfwire_world_group(ranks.as_ptr(), ranks.len(), group.handle.as_output())
        };
        group.check(py, status)?;
        Ok(group)
    }

    /// A fast path of `run` for an unnamed all-reduce between two plain arrays of one type and shape. For
    /// other arguments it does nothing and returns false.
    fn all_reduce_into(
        &self,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        reduction: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let py = input.py();
        let (Some(input), Some(output), Ok(reduction)) =
            (Array::of(input), Array::of(output), reduction.extract())
        else {
            return Ok(false);
        };
        let Some(dtype) = input.dtype() else { return Ok(false) };
        if output.dtype() != Some(dtype) || output.shape != input.shape || !output.is_writable {
            return Ok(false);
        }
        let call = Call { operation: c"allreduce", reduction, arguments: &[] };
        // SAFETY: the arrays outlive the request.
        let request = unsafe {
            Request::run(py, self, &[call.on(UNNAMED, &input, dtype)], Outputs::Host(&output.memory))
        }?;
        request.check(py, 0)?;
        Ok(true)
    }

    /// Runs a collective for each of `inputs`, which are arrays with the names of their dtypes.
    ///
    /// If there is an `output`, there is one input. `call` is the `operation`, `reduction` and `arguments` of
    /// a `tfwire_collective`.
    fn run<'py>(
        &self,
        py: Python<'py>,
        call: (CString, CString, Vec<i64>),
        naming: (Option<String>, Vec<String>),
        inputs: Vec<(Bound<'py, PyAny>, CString)>,
        output: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Outcome>> {
        let ((operation, reduction, arguments), (name, labels)) = (call, naming);
        let arrays = inputs.iter().map(|(input, _)| contiguous(input)).collect::<PyResult<Vec<_>>>()?;
        let output = output.map(contiguous).transpose()?;
        if output.as_ref().is_some_and(|output| !output.is_writable || inputs.len() != 1) {
            return Err(PyValueError::new_err("an output must be writable, and needs one input"));
        }
        let names = names(name.as_deref(), &labels, inputs.len())?;
        let call = Call { operation: &operation, reduction: &reduction, arguments: &arguments };
        let collectives: Vec<_> =
            (0..inputs.len()).map(|index| call.on(&names[index], &arrays[index], &inputs[index].1)).collect();
        let output = output.as_ref().map_or(ptr::null(), |output| &raw const output.memory);
        // SAFETY: the arrays outlive the request.
        let request = unsafe { Request::run(py, self, &collectives, Outputs::Host(output)) }?;
        (0..inputs.len()).map(|index| request.take(py, index)).collect()
    }

    /// Runs one collective on a GPU. The memory is given by address and length, and is the caller's to keep.
    fn run_on_gpu(
        &self,
        py: Python<'_>,
        call: (CString, CString, Vec<i64>),
        name: Option<&str>,
        tensor: (CString, Vec<usize>),
        memory: [(usize, usize); 2],
        stream: usize,
    ) -> PyResult<Outcome> {
        let ((operation, reduction, arguments), (dtype, shape)) = (call, tensor);
        let [input, output] =
            memory.map(|(at, len)| tfwire_output { data: ptr::with_exposed_provenance_mut(at), len });
        let name = names(name, &[], 1)?;
        let output = tfwire_gpu_output { data: output.data, len: output.len, ..Default::default() };
        let call = Call { operation: &operation, reduction: &reduction, arguments: &arguments };
        let outputs = Outputs::Gpu(&output, ptr::with_exposed_provenance_mut(stream));
        // SAFETY: libtfwire asks the driver about the memory, and the caller vouches for the stream.
        unsafe { Request::run(py, self, &[call.on_memory(&name[0], input, &shape, &dtype)], outputs) }?
            .take(py, 0)
    }

    /// As `tfwire_group_compare`.
    fn compare(&self, py: Python<'_>, name: &str, texts: [CString; 3]) -> PyResult<()> {
        let (name, [items, aliases, complaint]) = (c_string(name)?, texts);
        let mut interruption: Option<PyErr> = None;
        let status = py.detach(|| {
            let exchange = tfwire_exchange {
                group: self.handle.get(),
                name: name.as_ptr(),
                is_blocking: true,
                is_cancelled: Some(run_signal_handlers),
                context: (&raw mut interruption).cast(),
            };
            // SAFETY: all that it is given outlives the call.
            unsafe {
                self.library.tfwire_group_compare(
                    &exchange,
                    items.as_ptr(),
                    aliases.as_ptr(),
                    complaint.as_ptr(),
                )
            }
        });
        interruption.map_or_else(|| self.check(py, status), Err)
    }
}

impl Group {
    /// Raises the error of the call that this thread has just made, if it failed.
    pub(crate) fn check(&self, py: Python<'_>, status: tfwire_status) -> PyResult<()> {
        self.raise_unless_ok(self.error.bind(py), status)
    }

    pub(crate) fn check_start(&self, py: Python<'_>, status: tfwire_status) -> PyResult<()> {
        self.raise_unless_ok(self.start_error.bind(py), status)
    }

    fn raise_unless_ok(&self, exception: &Bound<'_, PyAny>, status: tfwire_status) -> PyResult<()> {
        if status == TFWIRE_OK {
            return Ok(());
        }
        Err(PyErr::from_value(exception.call1((status, self.library.error_message()))?))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: the handle is this object's own, or null.
        unsafe { self.library.tfwire_group_free(self.handle.get()) }
    }
}

struct Call<'a> {
    operation: &'a CStr,
    reduction: &'a CStr,
    arguments: &'a [i64],
}

impl Call<'_> {
    fn on(&self, name: &CStr, input: &Array<'_>, dtype: &CStr) -> tfwire_collective {
        self.on_memory(name, input.memory, &input.shape, dtype)
    }

    fn on_memory(
        &self,
        name: &CStr,
        data: tfwire_output,
        shape: &[usize],
        dtype: &CStr,
    ) -> tfwire_collective {
        tfwire_collective {
            name: name.as_ptr(),
            operation: self.operation.as_ptr(),
            reduction: self.reduction.as_ptr(),
            arguments: self.arguments.as_ptr(),
            arguments_len: self.arguments.len(),
            dtype: dtype.as_ptr(),
            shape: shape.as_ptr(),
            shape_len: shape.len(),
            data: tfwire_bytes { data: data.data, len: data.len },
            is_blocking: true,
            ..Default::default()
        }
    }
}

fn contiguous<'py>(object: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    Array::of(object).ok_or_else(|| PyValueError::new_err("an aligned and contiguous array is needed"))
}

/// Returns whether a signal handler has raised an exception, now or in an earlier call.
unsafe extern "C" fn run_signal_handlers(interruption: *mut c_void) -> bool {
    // SAFETY: it is the context that `compare` has passed, on this thread.
    let interruption = unsafe { &mut *interruption.cast::<Option<PyErr>>() };
    if interruption.is_none() {
        *interruption = Python::attach(|py| py.check_signals()).err();
    }
    interruption.is_some()
}

/// Names a list of collectives as the shim does: by their labels, or else by their index and count. The count
/// keeps a list from matching the start of a longer list at another rank.
fn names(name: Option<&str>, labels: &[String], count: usize) -> PyResult<Vec<CString>> {
    let name = name.map_or(UNNAMED.to_string_lossy(), Into::into);
    let full_name = |index: usize| match labels.get(index) {
        Some(label) => c_string(&format!("{name} {label}")),
        None if count == 1 => c_string(&name),
        None => c_string(&format!("{name} [{} of {count}]", index + 1)),
    };
    (0..count).map(full_name).collect()
}

fn c_string(name: &str) -> PyResult<CString> {
    Ok(CString::new(name.replace('\0', "\\0"))?)
}
