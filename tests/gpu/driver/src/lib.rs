//! A stand-in for NVIDIA's driver, with two GPUs. It is strict, so that wrong code fails:
//!
//! - A GPU's addresses fault on the CPU, and are used again as soon as they are freed.
//! - A copy happens later, on its stream's thread.
//! - What the driver documents as an error is one. What it leaves undefined aborts the test.
//!
//! It also plays what stands on a real driver: the kernel's part of GPUDirect, NCCL, and a UCX and an MPI
//! that were built for CUDA. Each function's contract is that of the real one.

mod context;
mod libraries;
mod mapped;
mod memory;
mod modules;
mod nccl;
mod stream;
mod tensorflow;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use cudarc::driver::sys::CUresult;
use parking_lot::Mutex;

type Outcome<T = ()> = Result<T, CUresult>;

/// Switches that a test sets, and counts that it reads. The variable `STAND_IN` lists switches that start on.
static NUMBERS: LazyLock<Mutex<BTreeMap<String, i64>>> = LazyLock::new(|| {
    Mutex::new(env::var("STAND_IN").unwrap_or_default().split(',').map(|name| (name.into(), 1)).collect())
});

fn count(name: &str, change: i64) -> i64 {
    *NUMBERS.lock().entry(name.into()).and_modify(|number| *number += change).or_insert(change)
}

fn is_on(switch: &str) -> bool {
    count(switch, 0) != 0
}

/// Adds to a number, and returns it.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_count(name: *const c_char, change: i64) -> i64 {
    // SAFETY: the test passes a C string.
    count(&unsafe { CStr::from_ptr(name) }.to_string_lossy(), change)
}

/// Defines exports of the driver, each with a body that gives an [`Outcome`].
macro_rules! driver {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            // SAFETY: the caller keeps to the driver's contract for its pointers.
            #[allow(unused_unsafe)]
            let body = || -> $crate::Outcome { unsafe { $body } };
            $crate::context::may_call(stringify!($name)).and_then(|()| body()).err().unwrap_or(CUresult::CUDA_SUCCESS)
        }
    )*};
}
pub(crate) use driver;

fn require(holds: bool, or_else: CUresult) -> Outcome {
    holds.then_some(()).ok_or(or_else)
}

/// Of a call from one export to another.
fn outcome(result: CUresult) -> Outcome {
    require(result == CUresult::CUDA_SUCCESS, result)
}
