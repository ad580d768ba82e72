//! Collectives on tensors in a GPU's memory.
//!
//! NCCL needs every rank to launch in one order, so each such collective is matched by the coordinator. Its
//! [`Launch`](crate::network::control::Launch) takes it to the group's `tfwire-gpu` thread, which has NCCL
//! move the data or else stages it. What those threads need to tell each other, they send in collectives on
//! the [`host`].

mod host;
mod job;
mod launch_lock;
mod setup;
mod staging;
mod steps;
mod tensors;
mod worker;

use tfwire::{Code, Error, Result, Settings};
use tfwire_cuda::nccl::Nccl;

pub(crate) use self::job::Job;
pub(crate) use self::tensors::CheckedTensors;
pub use self::tensors::{GpuOutput, GpuTensors};
pub(crate) use self::worker::Worker;

/// The NCCL that groups would try with these settings, or why they would stage.
pub fn find_nccl(settings: &Settings) -> Result<Nccl> {
    if settings.uses_nccl == Some(false) {
        return Err(Code::FailedPrecondition.because("TFWIRE_GPU_COLLECTIVES is staged"));
    }
    Nccl::open(settings.nccl_library.as_deref())
        .map_err(|cause| Code::FailedPrecondition.because(cause.message))
}

/// A failure of the driver or of NCCL, which ends the group.
fn fault(cause: tfwire::api::Error) -> Error {
    let is_remote = cause.kind == tfwire::api::ErrorKind::Unreachable;
    if is_remote { Code::Unavailable } else { Code::Internal }.because(cause.message)
}
