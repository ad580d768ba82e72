//! How a group comes to use NCCL: every rank has it, all connect, and an all-reduce matches the host's.
//!
//! The ranks exchange their status at each step, so all reach the same decision and none waits in NCCL for
//! one that has given up.

use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tfwire::Result;
use tfwire::api::{self, ErrorKind};
use tfwire_cuda::nccl::{Arithmetic, Communicator, Number, Operator, Step};
use tfwire_cuda::{Gpu, GpuMemory};

use super::find_nccl;
use super::host::HostCollectives;
use super::launch_lock::LaunchLock;
use crate::{Collective, DType, Operation, Reduction};

const NAME: &str = "NCCL's start";
const PROBE_ELEMENTS: usize = 4099;
const STATUS_INTERVAL: Duration = Duration::from_millis(20);

/// What the ranks have decided.
pub(super) enum Path {
    Nccl {
        communicator: Communicator,
        version: String,
    },
    Staged(String),
    /// NCCL cannot be used, and a rank's setting allows nothing else.
    Refused(String),
}

#[derive(Serialize, Deserialize)]
struct NcclSupport {
    /// Or why it has no NCCL.
    version: std::result::Result<String, String>,
    is_required: bool,
    /// The first rank's.
    id: Vec<u8>,
}

/// Why the group cannot use NCCL, unless it is an error that has ended the group.
type Attempt<T> = Result<std::result::Result<T, String>>;

/// An error has ended the group.
pub(super) fn choose(host: &mut HostCollectives, gpu: Option<Gpu>) -> Result<Path> {
    let rank = host.group.rank;
    let own = find_nccl(host.settings()).map_err(|cause| cause.message).and_then(|nccl| {
        let id = if rank == 0 { nccl.unique_id().map_err(|cause| cause.message)? } else { Vec::new() };
        // If its first tensor is empty, a rank has no GPU to go by.
        let gpu = gpu.or_else(|| Gpu::in_use().ok()?.first().copied()).ok_or("it has no GPU")?;
        Ok((nccl, id, gpu))
    });
    let offer = NcclSupport {
        version: own.as_ref().map(|(nccl, ..)| nccl.version()).map_err(Clone::clone),
        is_required: host.settings().uses_nccl == Some(true),
        id: own.as_ref().map(|(_, id, _)| id.clone()).unwrap_or_default(),
    };
    let offers = host.gather(NAME, &offer)?;
    let versions: Vec<_> = offers.iter().map(|it| it.version.clone()).collect();
    let why = match own {
        Ok((nccl, _, gpu)) if versions.iter().all(|version| *version == offer.version) => {
            let version = nccl.version();
            let joined = Communicator::join(nccl, gpu, &offers[0].id, rank, host.names.len());
            match verify(host, joined)? {
                Ok(communicator) => return Ok(Path::Nccl { communicator, version }),
                Err(why) => why,
            }
        }
        _ => first_problem(host, &versions).unwrap_or_else(|| {
            let each = versions.iter().flatten().cloned().enumerate();
            format!("the ranks' versions of NCCL differ: {}", host.names.contrast(each))
        }),
    };
    Ok(if offers.iter().any(|it| it.is_required) { Path::Refused(why) } else { Path::Staged(why) })
}

/// The first problem, with the ranks that have it.
fn first_problem<T>(host: &HostCollectives, states: &[std::result::Result<T, String>]) -> Option<String> {
    let first = states.iter().find_map(|state| state.as_ref().err())?;
    let ranks = (0..states.len()).filter(|&rank| states[rank].as_ref().err() == Some(first));
    Some(format!("at {}, {first}", host.names.list(ranks)))
}

/// Its fields are dropped in this order, so the memory outlives the kernel.
struct Probe {
    communicator: Communicator,
    memory: GpuMemory,
}

fn verify(host: &mut HostCollectives, joined: api::Result<Communicator>) -> Attempt<Communicator> {
    let deadline = Instant::now() + host.settings().nccl_timeout;
    // Whole numbers, whose sum is the same in any order.
    let element = |index: usize| ((index + 1) * (host.group.rank + 1) % 251) as f32;
    let input: Vec<f32> = (0..PROBE_ELEMENTS).map(element).collect();
    let input: &[u8] = bytemuck::cast_slice(&input);
    let probe = joined.and_then(|communicator| {
        let memory = GpuMemory::allocate(communicator.stream().gpu(), input.len())?;
        // SAFETY: both are that long.
        unsafe { communicator.stream().copy_and_wait(input.into(), memory.segment()) }?;
        Ok(Probe { communicator, memory })
    });
    let is_ready = || probe.as_ref().map_err(Clone::clone)?.communicator.is_ready();
    if let Err(why) = agree(host, deadline, "connecting", is_ready)? {
        return Ok(Err(why));
    }
    let Ok(probe) = probe else { unreachable!("this rank has reported its failure") };
    let sum = Collective::new(NAME, Operation::AllReduce(Reduction::Sum));
    let expected = host.run(sum.tensor(DType::F32, [PROBE_ELEMENTS], input.to_vec()))?.data;

    let (communicator, memory) = (&probe.communicator, probe.memory.segment());
    let (_lock, _) = LaunchLock::agree(host, NAME, communicator.stream().gpu(), 1)?;
    let step = Step::AllReduce { input: memory, output: memory, how: Arithmetic(Number::F32, Operator::Sum) };
    // SAFETY: it is ready, and the memory outlives the communicator or the kernel.
    let launched = unsafe { communicator.launch(&[step]) };
    let mut end = None;
    let has_matched = || {
        launched.clone()?;
        if !communicator.is_ready()? {
            return Ok(false);
        }
        let end = end.get_or_insert_with(|| communicator.stream().mark());
        if !end.as_ref().map_err(Clone::clone)?.is_reached()? {
            return Ok(false);
        }
        let mut found = vec![0; memory.len];
        // SAFETY: both are that long.
        unsafe { communicator.stream().copy_and_wait(memory, (&mut found[..]).into()) }?;
        if found != *expected {
            return Err(ErrorKind::Broken.because("NCCL's first all-reduce differs from the host's"));
        }
        Ok(true)
    };
    Ok(agree(host, deadline, "its first all-reduce", has_matched)?.map(|()| probe.communicator))
}

/// Polls until every rank is done, or any has failed.
fn agree(
    host: &mut HostCollectives,
    deadline: Instant,
    doing: &str,
    mut is_done: impl FnMut() -> api::Result<bool>,
) -> Attempt<()> {
    let mut state = Ok(false);
    loop {
        let start = Instant::now();
        while state == Ok(false) && start.elapsed() < STATUS_INTERVAL {
            thread::sleep(Duration::from_micros(200));
            state = is_done().map_err(|cause| cause.message);
        }
        if state == Ok(false) && Instant::now() >= deadline {
            let limit = host.settings().nccl_timeout;
            state = Err(format!("NCCL took more than {limit:?} for {doing} (TFWIRE_NCCL_TIMEOUT)"));
        }
        let states = host.gather(NAME, &state)?;
        if let Some(why) = first_problem(host, &states) {
            return Ok(Err(why));
        }
        if states.iter().all(|state| *state == Ok(true)) {
            return Ok(Ok(()));
        }
    }
}
