//! A job that outlives the loss of ranks, and takes new ones.

use std::sync::Arc;

use tfwire::{Code, Result};
use tfwire_collectives::World;

use super::{active_world, replace_world};
use crate::types::{guard, output, tfwire_status};

/// The members of a job between two changes.
#[repr(C)]
pub struct tfwire_generation {
    /// From 0. It rises with each change, perhaps by more than one.
    pub number: u64,
    /// The last step that all members had finished when it was agreed.
    pub step: u64,
    /// This process has come to a running job. Its collectives fail until `tfwire_world_reform` has let it
    /// in.
    pub is_newcomer: bool,
    /// A newcomer waits for all ranks to call `tfwire_world_reform`. Only rank 0 knows, and must tell the
    /// others.
    pub has_newcomers: bool,
    /// A group has ended because a rank is lost or is re-forming, and `tfwire_world_reform` would mend that.
    pub needs_reforming: bool,
}

/// Describes this process's generation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_world_generation(generation: *mut tfwire_generation) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let (out, world) = (unsafe { output(generation, "generation") }?, active_world()?);
        out.write(tfwire_generation {
            number: world.generation(),
            step: world.step(),
            is_newcomer: world.is_newcomer(),
            has_newcomers: world.has_newcomers(),
            needs_reforming: world.needs_reforming(),
        });
        Ok(())
    })
}

/// Lets restarted tasks find the job through this rank, or stops that. They need the job's `TFWIRE_SECRET`.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_admit_newcomers(admits: bool) -> tfwire_status {
    guard(|| active_world().map(|world| world.admit_newcomers(admits)))
}

/// Ends the job's groups, waits until the other living ranks have too, and forms the next generation with
/// them.
///
/// `step` is the last that this rank has finished, or -1 if it lacks the job's state. Newcomers are let in,
/// and get the highest ranks. The others keep their order, so rank 0 has the state. Get the groups and the
/// place anew afterwards. After an error this process has left the job: the others have gone on without it,
/// or too few were left for `TFWIRE_ELASTIC_TIMEOUT`. `tfwire_world_leave` ends the wait.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_reform(step: i64) -> tfwire_status {
    guard(|| {
        if step < -1 {
            return Err(Code::InvalidArgument.because(format!("the step is {step}, and the least is -1")));
        }
        change(|world| world.reform(step.try_into().ok()).map(Some))
    })
}

/// Takes part in the others' `tfwire_world_reform` only to leave, so that they need not count it as lost.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_retire(step: u64) -> tfwire_status {
    guard(|| change(|world| world.retire(step).map(|()| None)))
}

/// After an error the old world stays, so that the program can still ask for its rank.
fn change(action: impl FnOnce(&World) -> Result<Option<World>>) -> Result<()> {
    let old = active_world()?;
    if let Some(next) = action(&old)? {
        replace_world(&old, Arc::new(next))?;
    }
    Ok(())
}
