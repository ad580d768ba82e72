//! The process's one place in its job.

use std::sync::Arc;

use tfwire::api::fork::{self, Origin, PerProcess};
use tfwire::api::sync::Mutex;
use tfwire::{Code, Result, Settings};
use tfwire_collectives::World;

use crate::pointer::{array, into_handle, output};
use crate::runtime::runtime;
use crate::{guard, tfwire_group, tfwire_status};

/// With the process that joined it. A forked child has none of its threads.
type Joined = (Origin, Arc<World>);

/// A forked child reads it too, for its parent's rank.
fn with_world<T>(action: impl FnOnce(&mut Option<Joined>) -> T) -> T {
    static WORLD: Mutex<Option<Joined>> = Mutex::new(None);
    let _forks = fork::postpone();
    action(&mut WORLD.lock())
}

/// Where a rank is.
#[repr(C)]
pub struct tfwire_place {
    /// Among all ranks.
    pub rank: usize,
    /// Their number.
    pub size: usize,
    /// Among the ranks of its host.
    pub local_rank: usize,
    /// Their number.
    pub local_size: usize,
    /// Among the ranks with its local rank.
    pub cross_rank: usize,
    /// Their number.
    pub cross_size: usize,
}

/// Finds the job's other ranks from the variables of `tfwire run`, `TF_CONFIG`, mpirun or Slurm, and
/// waits for them. With none of those the process is alone. It does nothing if the process has joined.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_join() -> tfwire_status {
    static JOINING: PerProcess<Mutex<()>> = PerProcess::new();
    guard(|| {
        let _turn = JOINING.get().lock();
        if with_world(|joined| joined.is_some()) {
            return active_world().map(drop);
        }
        // Programs set TF_CONFIG themselves, and perhaps only after their first call into tfwire.
        let world = Arc::new(World::join_by(runtime()?, &Settings::from_env()?)?);
        with_world(|joined| *joined = Some((Origin::here(), world)));
        Ok(())
    })
}

/// Ends the job's groups, and waits for the collectives that are running. All may then join again.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_leave() -> tfwire_status {
    guard(|| {
        let joined = with_world(|joined| joined.take_if(|(origin, _)| !origin.is_inherited()));
        joined.inspect(|(_, world)| world.leave());
        Ok(())
    })
}

/// Says where this rank is. Before joining, the status is `TFWIRE_FAILED_PRECONDITION`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_world_place(place: *mut tfwire_place) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let (out, (_, world)) = (unsafe { output(place, "place") }?, joined_world()?);
        let (local, cross) = (world.local_ranks(), world.cross_ranks());
        let among = |ranks: &[usize]| ranks.iter().position(|&rank| rank == world.rank()).unwrap_or_default();
        out.write(tfwire_place {
            rank: world.rank(),
            size: world.size(),
            local_rank: among(local),
            local_size: local.len(),
            cross_rank: among(cross),
            cross_size: cross.len(),
        });
        Ok(())
    })
}

/// Gives whether every host of the job has the same number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_world_is_homogeneous(is_homogeneous: *mut bool) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        unsafe { output(is_homogeneous, "is_homogeneous") }?.write(joined_world()?.1.is_homogeneous());
        Ok(())
    })
}

/// Gives the group of these ranks, which rise and include this one, or of all if `count` is zero.
///
/// The first call forms it. Have all ranks pass a barrier between that and its first collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_world_group(
    ranks: *const usize,
    count: usize,
    group: *mut *mut tfwire_group,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes that many ranks and a place for the result, or null.
        let (ranks, out) = unsafe { (array(ranks, count, "ranks")?, output(group, "group")?) };
        let world = active_world()?;
        let group = if ranks.is_empty() { world.group().clone() } else { world.subset(ranks)? };
        out.write(into_handle(tfwire_group(group)));
        Ok(())
    })
}

/// Gives whether `TFWIRE_CHECK_SYNC` asks a trainer to check that the ranks' weights stay equal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_wants_sync_checks(is_wanted: *mut bool) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        unsafe { output(is_wanted, "is_wanted") }?.write(runtime()?.settings().check_sync);
        Ok(())
    })
}

pub(crate) fn joined_world() -> Result<Joined> {
    let joined = with_world(|joined| joined.clone());
    joined.ok_or_else(|| {
        Code::FailedPrecondition.because("the group has not been initialized: call init() first")
    })
}

fn active_world() -> Result<Arc<World>> {
    let (origin, world) = joined_world()?;
    if origin.is_inherited() {
        return Err(Code::FailedPrecondition.because("a forked process cannot use its parent's group"));
    }
    Ok(world)
}
