//! What the launcher's variables say: this process's rank, the job's size, and where its ranks meet.

mod horovod;
mod mpi;
mod pmix;
mod slurm;
#[cfg(test)]
mod tests;
mod tf_config;
mod torch;

use std::collections::BTreeMap;

use tfwire::{Code, Result, Settings};

use super::deadline::Deadline;
use super::fingerprint;

pub(super) const LOOPBACK: &str = "127.0.0.1";
const MAX_RANKS: usize = 1 << 16;
const TRAIN_ALONE: &str = "set TFWIRE_LAUNCHER=none for each process to work alone";

type Problem = String;
type Found = std::result::Result<Option<Hints>, Problem>;
type Reader = fn(&Settings) -> Found;

/// Innermost first: `tfwire run` or torchrun may be started by mpirun, and mpirun inside a Slurm job.
const LAUNCHERS: [(&str, Reader); 7] = [
    ("tf_config", tf_config::read),
    ("horovodrun", horovod::read),
    ("torchrun", torch::read_agent),
    ("openmpi", mpi::read_open_mpi),
    ("slurm", slurm::read),
    ("mpich", mpi::read_mpich),
    // An operator sets these for a whole pod, in which any of the above may then run.
    ("torchrun", torch::read),
];

/// Variables of launchers that cannot be used, or what is left of one that can, and the most that a process
/// which is alone has in each. Shells often export a rank of 0, but not those of a launcher's daemon.
const SIGNS: [(&str, Option<usize>); 16] = [
    ("ALPS_APP_PE", None),
    ("FLUX_JOB_SIZE", Some(1)),
    ("HOROVOD_LOCAL_RANK", Some(0)),
    ("HOROVOD_SIZE", Some(1)),
    ("JSM_NAMESPACE_SIZE", Some(1)),
    ("LOCAL_RANK", Some(0)),
    ("LOCAL_WORLD_SIZE", Some(1)),
    ("MP_PROCS", Some(1)),
    ("MV2_COMM_WORLD_SIZE", Some(1)),
    ("OMPI_COMM_WORLD_SIZE", Some(1)),
    ("PALS_RANKID", None),
    ("PMIX_RANK", None),
    ("PMI_ID", None),
    ("PMI_SIZE", Some(1)),
    ("RANK", Some(0)),
    ("WORLD_SIZE", Some(1)),
];

#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Tells this job's ranks from those of another that has strayed to the same port.
    pub(super) job: u64,
    /// Where rank 0 listens until all have come.
    pub(super) rendezvous: (String, u16),
    /// The name by which the others know this machine, if the launcher says.
    pub(super) own_host: Option<String>,
    pub(super) transport: Option<String>,
    /// By rank, where the members of an elastic job listen for restarted tasks, if the launcher says.
    pub(super) addresses: BTreeMap<usize, (String, u16)>,
    pub(super) arbiter: Option<ArbiterAddress>,
}

/// Under `tfwire run --min-np` a task is alone in its `TF_CONFIG`, and learns of the others from the
/// launcher.
#[derive(Debug, PartialEq)]
pub(super) struct ArbiterAddress {
    /// An abstract Unix socket.
    pub(super) socket: String,
    /// The number by which the launcher labels this task's output.
    pub(super) task: String,
}

/// What one launcher says.
#[derive(Default)]
struct Hints {
    rank: usize,
    size: usize,
    job: String,
    first_host: FirstHost,
    first_port: Option<u16>,
    own_host: Option<String>,
    transport: Option<String>,
    addresses: BTreeMap<usize, (String, u16)>,
    /// It is one rank on purpose, whatever has started it.
    is_alone: bool,
}

/// How to learn where rank 0 is.
#[derive(Default)]
enum FirstHost {
    #[default]
    Unknown,
    Named(String),
    /// From the launcher's daemon. If that cannot be asked, it is probably on mpirun's machine.
    Pmix {
        mpirun: Option<String>,
    },
    /// Through horovodrun's key-value store, at this address.
    Store(String, u16),
}

impl Launch {
    pub(super) fn find(settings: &Settings, deadline: &Deadline) -> Result<Self> {
        let (name, hints) = choose(settings).map_err(|problem| Code::InvalidArgument.because(problem))?;
        let Hints { rank, size, job, first_host, first_port, own_host, transport, addresses, .. } = hints;
        let (host, port) = settings.coordinator.clone().unzip();
        let host = match (host, first_host) {
            (Some(host), _) | (None, FirstHost::Named(host)) => Some(host),
            _ if size == 1 => Some(LOOPBACK.to_owned()),
            (None, FirstHost::Pmix { mpirun }) => pmix::first_host().or(mpirun),
            (None, FirstHost::Store(host, port)) => Some(horovod::first_host((&host, port), rank, deadline)?),
            (None, FirstHost::Unknown) => None,
        };
        let unknown = "the launcher does not say where rank 0 is: set TFWIRE_COORDINATOR to its host";
        let host = host.ok_or_else(|| Code::InvalidArgument.because(unknown))?;
        let job = fingerprint(job);
        // Below the ports that Linux hands out by itself.
        let port = port.flatten().or(first_port).unwrap_or(20_000 + (job % 12_000) as u16);
        let arbiter =
            settings.variable("TFWIRE_ELASTIC_SOCKET").zip(settings.variable("TFWIRE_ELASTIC_TASK"));
        // A task may have started a job of its own, whose processes inherit the variables.
        let arbiter = arbiter.filter(|_| name == "tf_config" && size == 1);
        let arbiter =
            arbiter.map(|(socket, task)| ArbiterAddress { socket: socket.into(), task: task.into() });
        Ok(Self { rank, size, job, rendezvous: (host, port), own_host, transport, addresses, arbiter })
    }
}

/// The name of the launcher whose variables count, and the number of ranks.
pub(super) fn identify(settings: &Settings) -> Result<(&'static str, usize)> {
    let (name, hints) = choose(settings).map_err(|problem| Code::InvalidArgument.because(problem))?;
    Ok((name, hints.size))
}

fn choose(settings: &Settings) -> std::result::Result<(&'static str, Hints), Problem> {
    let (name, hints) = match settings.launcher.as_deref() {
        Some(name) => read_named(settings, name)?,
        None => detect(settings)?,
    };
    if hints.rank >= hints.size {
        return Err(format!("the launcher calls this rank {} of {}", hints.rank, hints.size));
    }
    if hints.size > MAX_RANKS {
        return Err(format!("the launcher has {} ranks, and the limit is {MAX_RANKS}", hints.size));
    }
    Ok((name, hints))
}

fn alone() -> (&'static str, Hints) {
    ("none", Hints { size: 1, ..Hints::default() })
}

fn read_named(settings: &Settings, wanted: &str) -> std::result::Result<(&'static str, Hints), Problem> {
    if wanted == "none" {
        return Ok(alone());
    }
    let Some(&(name, read)) = LAUNCHERS.iter().rfind(|(name, _)| *name == wanted) else {
        let names: Vec<_> = LAUNCHERS[..LAUNCHERS.len() - 1].iter().map(|(name, _)| *name).collect();
        return Err(format!("TFWIRE_LAUNCHER={wanted}: expected {} or none", names.join(", ")));
    };
    let hints = read(settings)?.ok_or(format!("TFWIRE_LAUNCHER={wanted}, but its variables are not set"))?;
    Ok((name, hints))
}

/// The innermost launcher. If that has one rank, no other may have started several copies of it.
fn detect(settings: &Settings) -> std::result::Result<(&'static str, Hints), Problem> {
    let mut single = None;
    for (name, read) in LAUNCHERS {
        let Some(hints) = read(settings)? else { continue };
        match single {
            None if hints.size != 1 || hints.is_alone => return Ok((name, hints)),
            None => single = Some((name, hints)),
            Some((inner, _)) if hints.size > 1 => {
                return Err(format!(
                    "the variables of {inner} make this process the only rank, and those of {name} one of {}: \
                     set TFWIRE_LAUNCHER to the one that counts",
                    hints.size
                ));
            }
            Some(_) => {}
        }
    }
    if let Some(single) = single {
        return Ok(single);
    }
    match SIGNS.iter().find(|(name, most)| is_sign(settings, name, *most)) {
        Some((name, _)) => Err(format!(
            "{name}={} shows a launcher that tfwire cannot use, so this process does not know its rank. Set RANK, \
             WORLD_SIZE and MASTER_ADDR for each process, or {TRAIN_ALONE}",
            settings.variable(name).unwrap_or_default()
        )),
        None => Ok(alone()),
    }
}

fn is_sign(settings: &Settings, name: &str, most: Option<usize>) -> bool {
    let value = settings.variable(name).and_then(|value| value.parse::<usize>().ok());
    value > most && !(name == "PMIX_RANK" && mpi::is_singleton(settings))
}

impl Hints {
    /// The ranks meet on the loopback device, if the variable says that all are on this host.
    fn local_if_all_are(mut self, settings: &Settings, local_size: &str) -> Self {
        if settings.variable(local_size).is_some_and(|count| count.parse() == Ok(self.size)) {
            self.first_host = FirstHost::Named(LOOPBACK.to_owned());
        }
        self
    }
}

/// Nothing, unless the rank is set.
fn numbers(settings: &Settings, rank: &str, size: &str) -> Found {
    let number = |name: &str| {
        let value = settings.variable(name).ok_or_else(|| format!("{rank} is set, but {name} is not"))?;
        value.parse().map_err(|_| format!("{name}={value}: expected a whole number"))
    };
    let hints = |_| Ok(Hints { rank: number(rank)?, size: number(size)?, ..Hints::default() });
    settings.variable(rank).map(hints).transpose()
}

fn port(settings: &Settings, name: &str) -> std::result::Result<Option<u16>, Problem> {
    let parse = |value: &str| value.parse().map_err(|_| format!("{name}={value}: expected a port"));
    settings.variable(name).map(parse).transpose()
}

fn joined(settings: &Settings, names: &[&str]) -> String {
    names.iter().filter_map(|name| settings.variable(name)).collect::<Vec<_>>().join(" ")
}
