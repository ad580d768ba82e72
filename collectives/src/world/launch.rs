//! What the launcher's variables say: this process's rank, the job's size, and where its ranks meet.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use serde::Deserialize;
use tfwire::address::parse_host_and_port;
use tfwire::{Code, Result, Settings};

use super::fingerprint;

pub(super) const LOOPBACK: &str = "127.0.0.1";
const MAX_RANKS: usize = 1 << 16;

#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Tells this job's ranks from those of another that has strayed to the same port.
    pub(super) job: u64,
    /// Where rank 0 listens until all have come.
    pub(super) meeting: (String, u16),
    /// The name by which the others know this machine, if the launcher says.
    pub(super) own_host: Option<String>,
    pub(super) transport: Option<String>,
}

/// What one launcher says.
#[derive(Default)]
struct Hints {
    rank: usize,
    size: usize,
    job: String,
    first_host: Option<String>,
    first_port: Option<u16>,
    own_host: Option<String>,
    transport: Option<String>,
}

type Found = std::result::Result<Option<Hints>, String>;

impl Launch {
    pub(super) fn find(settings: &Settings) -> Result<Self> {
        Self::read(settings).map_err(|problem| Code::InvalidArgument.because(problem))
    }

    fn read(settings: &Settings) -> std::result::Result<Self, String> {
        // Innermost first: `tfwire run` may be started by mpirun, and mpirun inside a Slurm job.
        let launchers = [tf_config, open_mpi, slurm, mpich];
        let found = launchers.iter().find_map(|launcher| launcher(settings).transpose()).transpose()?;
        let Hints { rank, size, job, first_host, first_port, own_host, transport } =
            found.unwrap_or(Hints { size: 1, ..Hints::default() });
        if rank >= size {
            return Err(format!("the launcher calls this rank {rank} of {size}"));
        }
        if size > MAX_RANKS {
            return Err(format!("the launcher has {size} ranks, and the limit is {MAX_RANKS}"));
        }
        let (host, port) = settings.coordinator.clone().unzip();
        let host = host.or(first_host).or_else(|| (size == 1).then(|| LOOPBACK.to_owned()));
        let host =
            host.ok_or("the launcher does not say where rank 0 is: set TFWIRE_COORDINATOR to its host")?;
        let job = fingerprint(job);
        // Below the ports that Linux hands out by itself.
        let port = port.flatten().or(first_port).unwrap_or(20_000 + (job % 12_000) as u16);
        Ok(Self { rank, size, job, meeting: (host, port), own_host, transport })
    }
}

fn tf_config(settings: &Settings) -> Found {
    #[derive(Deserialize)]
    struct Config {
        #[serde(default)]
        cluster: BTreeMap<String, Vec<String>>,
        task: Option<Task>,
        rpc_layer: Option<String>,
    }
    #[derive(Deserialize)]
    struct Task {
        r#type: String,
        /// Some operators write it as a string.
        index: serde_json::Value,
    }

    let Some(text) = settings.variable("TF_CONFIG") else { return Ok(None) };
    let wrong = |why: String| format!("TF_CONFIG: {why}");
    let Config { cluster, task, rpc_layer } =
        serde_json::from_str(text).map_err(|it| wrong(it.to_string()))?;
    let task = match task {
        _ if cluster.is_empty() => return Ok(None),
        None => return Err(wrong("it has a cluster but no task".into())),
        Some(task) if task.r#type == "evaluator" => return Ok(Some(Hints { size: 1, ..Hints::default() })),
        Some(task) => task,
    };
    let index = task.index.as_str().map_or_else(|| task.index.to_string(), str::to_owned);
    let of_job =
        |job| cluster.get(job).into_iter().flatten().enumerate().map(move |(index, at)| (job, index, at));
    let ranks: Vec<_> = ["chief", "master", "worker"].into_iter().flat_map(of_job).collect();
    let rank = ranks.iter().position(|it| it.0 == task.r#type && it.1.to_string() == index);
    let rank =
        rank.ok_or_else(|| wrong(format!("{} {index} is not among its chief and workers", task.r#type)))?;
    let address = |rank: usize| parse_host_and_port(ranks[rank].2).map_err(wrong);
    let (first_host, first_port) = address(0)?;
    let transport = rpc_layer.as_deref().and_then(|it| it.strip_prefix("grpc+")).filter(|&it| it != "wire");
    Ok(Some(Hints {
        rank,
        size: ranks.len(),
        job: format!("{ranks:?}"),
        first_host: Some(first_host),
        first_port,
        own_host: Some(address(rank)?.0),
        transport: transport.map(str::to_owned),
    }))
}

fn open_mpi(settings: &Settings) -> Found {
    let Some(mut hints) = numbers(settings, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")? else {
        return Ok(None);
    };
    hints.job = joined(settings, &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]);
    // As in "1531576320.0;tcp://10.0.0.5,172.17.0.1:43915". Rank 0 is mostly on mpirun's machine.
    let mpirun =
        || settings.variable("OMPI_MCA_orte_hnp_uri")?.split_once("tcp://")?.1.split([',', ':']).next();
    hints.first_host =
        loopback_if_local(settings, "OMPI_COMM_WORLD_LOCAL_SIZE", &hints).or(mpirun().map(Into::into));
    Ok(Some(hints))
}

fn mpich(settings: &Settings) -> Found {
    let Some(mut hints) = numbers(settings, "PMI_RANK", "PMI_SIZE")? else { return Ok(None) };
    hints.first_host = loopback_if_local(settings, "MPI_LOCALNRANKS", &hints);
    if hints.first_host.is_some() {
        // Its launcher gives a job no name, but on one machine all ranks have a socket to one process.
        let descriptor = settings.variable("PMI_FD").and_then(|it| it.parse().ok()).filter(|&it| it >= 0);
        // SAFETY: it is only asked a question, which a closed or foreign descriptor refuses.
        let ask =
            |descriptor| rustix::net::sockopt::socket_peercred(unsafe { BorrowedFd::borrow_raw(descriptor) });
        hints.job = format!(
            "{:?}",
            descriptor.and_then(|it| ask(it).ok()).map(|launcher| launcher.pid.as_raw_nonzero())
        );
    }
    Ok(Some(hints))
}

fn slurm(settings: &Settings) -> Found {
    // srun sets MPICH's variables too, but not this one. With it, srun has only started MPICH's proxies.
    if settings.variable("MPI_LOCALNRANKS").is_some() {
        return Ok(None);
    }
    let first_of =
        |names: &[&'static str]| names.iter().copied().find(|name| settings.variable(name).is_some());
    // A batch script has a rank and a size as well, but it is one process.
    let step = first_of(&["SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"]);
    let Some(size) = step.and(first_of(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"])) else { return Ok(None) };
    let Some(mut hints) = numbers(settings, "SLURM_PROCID", size)? else { return Ok(None) };
    hints.job = joined(settings, &["SLURM_JOB_ID", "SLURM_STEP_ID"]);
    let nodes = first_of(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"]);
    hints.first_host = loopback_if_local(settings, "SLURM_STEP_TASKS_PER_NODE", &hints)
        .or(nodes.and_then(|name| settings.variable(name)).map(first_node));
    Ok(Some(hints))
}

/// The first name of a list such as "rack[1-2]-node[03-08,11],login".
fn first_node(mut list: &str) -> String {
    let mut name = String::new();
    while let Some((plain, (choices, rest))) = list
        .split_once('[')
        .filter(|it| !it.0.contains(','))
        .and_then(|it| Some((it.0, it.1.split_once(']')?)))
    {
        name.extend([plain].into_iter().chain(choices.split([',', '-']).take(1)));
        list = rest;
    }
    name + list.split(',').next().unwrap_or_default()
}

fn numbers(settings: &Settings, rank: &str, size: &str) -> Found {
    let number = |name: &str| {
        let value = settings.variable(name).ok_or_else(|| format!("{rank} is set, but {name} is not"))?;
        value.parse().map_err(|_| format!("{name}={value}: expected a whole number"))
    };
    let hints = |_| Ok(Hints { rank: number(rank)?, size: number(size)?, ..Hints::default() });
    settings.variable(rank).map(hints).transpose()
}

fn loopback_if_local(settings: &Settings, local_size: &str, hints: &Hints) -> Option<String> {
    (settings.variable(local_size)?.parse() == Ok(hints.size)).then(|| LOOPBACK.to_owned())
}

fn joined(settings: &Settings, names: &[&str]) -> String {
    names.iter().filter_map(|name| settings.variable(name)).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From "NAME=VALUE NAME=VALUE".
    fn launch(variables: &str) -> Result<Launch> {
        Launch::find(&Settings::from_variables(variables.split(' ').filter_map(|it| it.split_once('=')))?)
    }

    const CLUSTER: &str =
        r#"TF_CONFIG={"cluster":{"worker":["w0:1","[::1]:2"],"chief":["c:3"],"ps":["p:4"]}"#;

    #[test]
    fn each_launcher_gives_rank_size_and_first_host() {
        let srun = "SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=r[1-2]-n[03-08,11],x";
        for (variables, rank, size, host) in [
            ("TF_CONFIG={}", 0, 1, LOOPBACK),
            (&format!(r#"{CLUSTER},"task":{{"type":"worker","index":"1"}}}} {srun}"#), 2, 3, "c"),
            (&format!(r#"{CLUSTER},"task":{{"type":"evaluator","index":0}}}}"#), 0, 1, LOOPBACK),
            ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2", 1, 2, LOOPBACK),
            (
                "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_MCA_orte_hnp_uri=9.0;tcp://a,b:1",
                1,
                2,
                "a",
            ),
            ("PMI_RANK=3 PMI_SIZE=8 MPI_LOCALNRANKS=4 TFWIRE_COORDINATOR=head", 3, 8, "head"),
            (&format!("{srun} PMI_RANK=1 PMI_SIZE=4"), 1, 4, "r1-n03"),
            (&format!("{srun} PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=6"), 5, 6, LOOPBACK),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=a,b[1-2]", 0, 2, "a"),
            ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=n[1-4]", 0, 1, LOOPBACK),
        ] {
            let found = launch(variables).unwrap();
            assert_eq!((found.rank, found.size, &*found.meeting.0), (rank, size, host), "{variables}");
        }
    }

    #[test]
    fn what_is_wrong_is_named() {
        for (variables, complaint) in [
            ("TF_CONFIG={", "TF_CONFIG: EOF"),
            (&format!("{CLUSTER}}}"), "no task"),
            (&format!(r#"{CLUSTER},"task":{{"type":"ps","index":0}}}}"#), "ps 0 is not among"),
            (&format!(r#"{CLUSTER},"task":{{"type":"worker","index":2}}}}"#), "worker 2 is not among"),
            ("PMI_RANK=x PMI_SIZE=2", "PMI_RANK=x"),
            ("PMI_RANK=0", "PMI_SIZE is not"),
            ("PMI_RANK=2 PMI_SIZE=2", "rank 2 of 2"),
            ("PMI_RANK=0 PMI_SIZE=1000000000000", "the limit is 65536"),
            ("PMI_RANK=0 PMI_SIZE=2", "set TFWIRE_COORDINATOR"),
        ] {
            let error = launch(variables).unwrap_err();
            assert!(error.message.contains(complaint), "{variables}: {error}");
        }
    }
}
