//! The process's one place in its job.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use tfwire::api::fork::{self, Origin, PerProcess};
use tfwire::api::sync::Mutex;
use tfwire::{Code, Error, Result, Settings};
use tfwire_collectives::World;

use super::give_ranks;
use super::tfwire_group;
use crate::runtime::runtime;
use crate::types::{array, guard, into_handle, output, text, tfwire_bytes, tfwire_status};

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

/// Finds the job's other ranks from the variables of `tfwire run`, `TF_CONFIG`, mpirun, Slurm, torchrun or
/// horovodrun, and waits for them. With none of those the process is alone. It does nothing if it has joined.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_join() -> tfwire_status {
    static JOINING: PerProcess<Mutex<()>> = PerProcess::new();
    guard(|| {
        let _turn = JOINING.get().lock();
        if with_world(|joined| joined.is_some()) {
            return active_world().map(drop);
        }
        // Programs set TF_CONFIG themselves, and perhaps only after their first call into tfwire.
        let prepared = runtime().and_then(|runtime| Ok((runtime, Settings::from_env()?)));
        let (runtime, settings) = prepared.inspect_err(announce_failure)?;
        let world = Arc::new(World::join_by(runtime, &settings)?);
        with_world(|joined| *joined = Some((Origin::here(), world)));
        Ok(())
    })
}

/// Tells the job's other ranks, in place of joining them, why this one cannot. It takes a few seconds at
/// most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_world_fail(cause: *const c_char) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string, or null.
        announce_failure(&Code::FailedPrecondition.because(unsafe { text(cause, "cause") }?));
        Ok(())
    })
}

/// The cause may be a bad setting, so it goes by those that are good.
fn announce_failure(cause: &Error) {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    let is_good = |it: &(String, String)| {
        !it.0.starts_with("TFWIRE_") || Settings::from_variables([it.clone()]).is_ok()
    };
    if let Ok(settings) = Settings::from_variables(variables.filter(is_good)) {
        World::announce_failure(&settings, cause);
    }
}

/// Gives the job's ranks that are known to be lost, or to have left, rising.
///
/// `count` gets their number, of which the first `capacity` are written to `ranks`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_world_lost_ranks(
    ranks: *mut usize,
    capacity: usize,
    count: *mut usize,
) -> tfwire_status {
    // SAFETY: the caller passes room for that many ranks and a place for the result, or null.
    guard(|| unsafe { give_ranks(&active_world()?.lost_ranks(), ranks, capacity, count) })
}

/// At rank 0, has the collectives of all ranks written to the file at `path`, as a Chrome trace.
///
/// That lasts until `tfwire_world_stop_timeline`, or the exit. At other ranks it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_world_start_timeline(path: tfwire_bytes) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes bytes, or null.
        let path = OsStr::from_bytes(unsafe { path.get("path") }?);
        active_world()?.group().start_timeline(path.as_ref())
    })
}

/// At rank 0, ends the timeline and waits until its file is complete.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_stop_timeline() -> tfwire_status {
    guard(|| active_world().map(|world| world.group().stop_timeline()))
}

/// Ends the job's groups, and waits for the collectives that are running. All may then join again.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_world_leave() -> tfwire_status {
    guard(|| {
        let joined = with_world(|joined| joined.take_if(|(origin, _)| !origin.is_inherited()));
        if let Some((_, world)) = joined {
            world.leave();
        }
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

/// Unless the process has left meanwhile.
pub(crate) fn replace_world(old: &Arc<World>, next: Arc<World>) -> Result<()> {
    with_world(|joined| match joined {
        Some((_, world)) if Arc::ptr_eq(world, old) => {
            world.clone_from(&next);
            Ok(())
        }
        _ => Err(Code::Cancelled.because("this process has left its job")),
    })
}

pub(crate) fn active_world() -> Result<Arc<World>> {
    let (origin, world) = joined_world()?;
    if origin.is_inherited() {
        return Err(Code::FailedPrecondition.because("a forked process cannot use its parent's group"));
    }
    Ok(world)
}
