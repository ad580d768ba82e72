//! A collective and its outcome, between C's form and Rust's.

use std::ffi::{c_char, c_void};
use std::ptr;

use tfwire::api::Segment;
use tfwire::{Code, Result, lend};
use tfwire_collectives::{Collective, Operation, Outcome, Reduction};

use crate::types::{
    Context, ReleaseGuard, TFWIRE_OK, array, into_handle, null, text, tfwire_buffer, tfwire_bytes,
    tfwire_release, tfwire_status,
};

/// One rank's part in an operation. A row is a slice along the first dimension.
#[repr(C)]
pub struct tfwire_collective {
    /// It is matched with the other ranks' collectives of this name: each rank's oldest first.
    pub name: *const c_char,
    /// "allreduce", "reducescatter", "allgather", "broadcast", "alltoall", "barrier" or "join".
    pub operation: *const c_char,
    /// For the first two: "sum", "average", "min", "max" or "product".
    pub reduction: *const c_char,
    /// For a broadcast, the root, of which it is enough that the root itself knows. For an all-to-all,
    /// the rows that go to each rank, unless they are equally many.
    pub arguments: *const i64,
    /// Their number, which may be zero.
    pub arguments_len: usize,
    /// NumPy's name for the type of the elements, or "bfloat16".
    pub dtype: *const c_char,
    /// The dimensions.
    pub shape: *const usize,
    /// Their number.
    pub shape_len: usize,
    /// The elements, in row-major order. They are only read, and a broadcast needs only the root's.
    pub data: tfwire_bytes,
    /// Says that this rank starts nothing else meanwhile, so that a deadlock is reported sooner.
    pub is_blocking: bool,
    /// Called exactly once, when `data` is no longer read, even if the start fails. It may be null, and then
    /// `data` is read only until the collective completes.
    pub release: tfwire_release,
    /// Called exactly once, unless the start fails. After a success, `release` comes first.
    /// It is null for `tfwire_group_submit`.
    pub done: Option<unsafe extern "C" fn(context: *mut c_void, outcome: *const tfwire_outcome)>,
    /// For `release`.
    pub release_context: *mut c_void,
    /// For `done`.
    pub done_context: *mut c_void,
}

/// The caller's own memory for a collective's result, which it leaves alone until that completes.
///
/// It may be the input. After a failure its contents are unspecified, unless the collective was cancelled or
/// the ranks disagreed: then it is untouched.
#[repr(C)]
pub struct tfwire_output {
    /// If it is null, the result goes into the pool.
    pub data: *mut c_void,
    /// Any other than the result's is an error at this rank.
    pub len: usize,
}

/// How a collective ended. All but `buffer` and its bytes is valid only during the callback.
#[repr(C)]
pub struct tfwire_outcome {
    /// `TFWIRE_FAILED_PRECONDITION` if the ranks disagree, and `TFWIRE_UNAVAILABLE` if one has gone.
    pub status: tfwire_status,
    /// After a failure: the collective, the ranks and the first cause, in UTF-8.
    pub message: tfwire_bytes,
    /// The result, aligned to 64, or nothing if it went to a `tfwire_output`. After a join it is an int32:
    /// the rank that joined last.
    pub data: *mut c_void,
    /// Its bytes.
    pub len: usize,
    /// Owns `data`; the callee must free it. Null after a failure.
    pub buffer: *mut tfwire_buffer,
    /// The result's dimensions.
    pub shape: *const usize,
    /// Their number.
    pub shape_len: usize,
    /// For each rank: the rows that came from it in an all-gather or an all-to-all, or the collectives
    /// that it has missed before a join.
    pub counts: *const usize,
    /// Their number, which is zero after any other operation.
    pub counts_len: usize,
}

impl tfwire_collective {
    /// # Safety
    /// Its pointers are null or as their fields say.
    pub(crate) unsafe fn read_with_callback(
        &self,
    ) -> Result<(Collective, impl FnOnce(Result<Outcome>) + Send + use<>)> {
        // SAFETY: by the caller.
        let collective = unsafe { self.read() }?;
        let (done, context) = (self.done.ok_or_else(|| null("done"))?, Context::new(self.done_context));
        // SAFETY: the caller vouches for its callback.
        Ok((collective, move |result| unsafe { done(context.get(), &OwnedOutcome::new(result).outcome) }))
    }

    /// # Safety
    /// The pointers of both are null or as their fields say.
    pub(crate) unsafe fn read_with_output(&self, output: Option<&tfwire_output>) -> Result<Collective> {
        // SAFETY: by the caller.
        let collective = unsafe { self.read() }?;
        self.refuse_callback()?;
        let Some(&tfwire_output { data, len }) = output.filter(|it| !it.data.is_null()) else {
            return Ok(collective);
        };
        tfwire_bytes { data, len }.check("output")?;
        // SAFETY: by the caller.
        Ok(unsafe { collective.into_memory(Segment::host(data.cast(), len)) })
    }

    pub(crate) fn refuse_callback(&self) -> Result<()> {
        if self.done.is_some() {
            return Err(Code::InvalidArgument.because("done must be null, since the request has the outcome"));
        }
        Ok(())
    }

    unsafe fn read(&self) -> Result<Collective> {
        let release_guard = ReleaseGuard::new(self.release, self.release_context);
        // SAFETY: by the caller, who lends `data` until the guard is dropped, or else until the end.
        unsafe {
            let shape = array(self.shape, self.shape_len, "shape")?;
            let (dtype, data) = (text(self.dtype, "dtype")?.parse()?, self.data.get("data")?);
            let collective = self.without_tensor()?;
            Ok(match self.release {
                Some(_) => collective.tensor(dtype, shape, lend(data, release_guard)),
                None => collective.borrowed_tensor(dtype, shape, data.into()),
            })
        }
    }

    /// # Safety
    /// Its pointers are null or as their fields say.
    pub(crate) unsafe fn without_tensor(&self) -> Result<Collective> {
        // SAFETY: by the caller.
        let collective = unsafe { Collective::new(text(self.name, "name")?, self.operation()?) };
        Ok(if self.is_blocking { collective.blocking() } else { collective })
    }

    unsafe fn operation(&self) -> Result<Operation> {
        // SAFETY: as for `read`.
        let (operation, arguments, reduction) = unsafe {
            let arguments = array(self.arguments, self.arguments_len, "arguments")?;
            (text(self.operation, "operation")?, arguments, || {
                text(self.reduction, "reduction")?.parse::<Reduction>()
            })
        };
        Ok(match (operation, arguments) {
            ("allreduce", []) => Operation::AllReduce(reduction()?),
            ("reducescatter", []) => Operation::ReduceScatter(reduction()?),
            ("allgather", []) => Operation::AllGather,
            ("broadcast", [] | [_]) => Operation::Broadcast { root: arguments.first().copied() },
            ("alltoall", splits) => {
                Operation::AllToAll { splits: (!splits.is_empty()).then(|| splits.to_vec()) }
            }
            ("barrier", []) => Operation::Barrier,
            ("join", []) => Operation::Join,
            _ => {
                let problem =
                    format!("there is no operation {operation:?} with {} arguments", arguments.len());
                return Err(Code::InvalidArgument.because(problem));
            }
        })
    }
}

/// An outcome in C's form, with what that points to.
pub(crate) struct OwnedOutcome {
    pub(crate) outcome: tfwire_outcome,
    _storage: (Vec<usize>, Vec<usize>, String),
}

// SAFETY: its pointers lead to its own storage, and to a buffer that is the caller's.
unsafe impl Send for OwnedOutcome {}

impl OwnedOutcome {
    pub(crate) fn new(result: Result<Outcome>) -> Self {
        let (Outcome { data, shape, counts }, status, message) = match result {
            Ok(outcome) => (outcome, TFWIRE_OK, String::new()),
            Err(error) => (Outcome::default(), error.code as tfwire_status, error.message),
        };
        let memory = data.segment();
        let outcome = tfwire_outcome {
            status,
            message: tfwire_bytes::lend(message.as_bytes()),
            data: memory.data.cast(),
            len: memory.len,
            buffer: if status == TFWIRE_OK { into_handle(tfwire_buffer::new(data)) } else { ptr::null_mut() },
            shape: shape.as_ptr(),
            shape_len: shape.len(),
            counts: counts.as_ptr(),
            counts_len: counts.len(),
        };
        Self { outcome, _storage: (shape, counts, message) }
    }
}
