//! A collective and its outcome, between C's form and Rust's.

use std::ffi::{c_char, c_void};
use std::ptr;

use tfwire::{Code, Result};
use tfwire_collectives::{Collective, Operation, Outcome, Reduction};

use crate::pointer::{Context, array, into_handle, null, text};
use crate::request::Receipt;
use crate::{TFWIRE_OK, tfwire_buffer, tfwire_bytes, tfwire_release, tfwire_status};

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
    /// Called exactly once, when `data` is no longer read, even if the start fails. It may be null.
    pub release: tfwire_release,
    /// Called exactly once, unless the start fails. After a success, `release` comes first.
    pub done: Option<unsafe extern "C" fn(context: *mut c_void, outcome: *const tfwire_outcome)>,
    /// For `release`.
    pub release_context: *mut c_void,
    /// For `done`.
    pub done_context: *mut c_void,
}

/// How a collective ended. All but `buffer` and its bytes is valid only during the callback.
#[repr(C)]
pub struct tfwire_outcome {
    /// `TFWIRE_FAILED_PRECONDITION` if the ranks disagree, and `TFWIRE_UNAVAILABLE` if one has gone.
    pub status: tfwire_status,
    /// After a failure: the collective, the ranks and the first cause, in UTF-8.
    pub message: tfwire_bytes,
    /// The result, aligned to 64. After a join it is an int32: the rank that joined last.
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
    pub(crate) unsafe fn read(&self) -> Result<(Collective, impl FnOnce(Result<Outcome>) + Send + use<>)> {
        let receipt = Receipt::new(self.release, self.release_context);
        // SAFETY: by the caller, who lends `data` until the receipt is dropped.
        let collective = unsafe {
            let shape = array(self.shape, self.shape_len, "shape")?;
            let (dtype, data) = (text(self.dtype, "dtype")?.parse()?, receipt.lend(self.data.get("data")?));
            Collective::new(text(self.name, "name")?, self.operation()?).tensor(dtype, shape, data)
        };
        let (done, context) = (self.done.ok_or_else(|| null("done"))?, Context::new(self.done_context));
        // SAFETY: the caller vouches for its callback.
        let done = move |result| with_outcome(result, |outcome| unsafe { done(context.get(), outcome) });
        Ok((if self.is_blocking { collective.blocking() } else { collective }, done))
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

fn with_outcome(result: Result<Outcome>, call: impl FnOnce(&tfwire_outcome)) {
    let (Outcome { data, shape, counts }, error) = match result {
        Ok(outcome) => (outcome, None),
        Err(error) => (Outcome::default(), Some(error)),
    };
    let memory = data.segment();
    call(&tfwire_outcome {
        status: error.as_ref().map_or(TFWIRE_OK, |error| error.code as tfwire_status),
        message: tfwire_bytes::lend(error.as_ref().map_or(&[], |error| error.message.as_bytes())),
        data: memory.data.cast(),
        len: memory.len,
        buffer: if error.is_some() { ptr::null_mut() } else { into_handle(tfwire_buffer::new(data)) },
        shape: shape.as_ptr(),
        shape_len: shape.len(),
        counts: counts.as_ptr(),
        counts_len: counts.len(),
    });
}
