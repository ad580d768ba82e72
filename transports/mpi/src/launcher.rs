//! What the launcher has told this process, read without touching MPI.

use std::os::unix::process::parent_id;
use std::{env, fs, iter};

use tfwire_api::{ErrorKind, Result};

/// One of these is set by Open MPI's mpirun, by MPICH's, and by srun with either kind of PMI.
const RANK: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"];
const SIZE: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];
/// Each is the same throughout a job.
const NAME: [&str; 3] = ["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "PMI_JOBID"];

pub(crate) struct Job {
    /// Tells jobs apart. MPI has no such name, and testing a rank through MPI would disturb an unrelated
    /// process whenever the peer is in another job.
    pub(crate) name: String,
    /// How many ranks were launched, if the launcher says.
    pub(crate) size: Option<i32>,
}

impl Job {
    pub(crate) fn of_this_process() -> Result<Self> {
        let values = |names: &'static [&str]| names.iter().filter_map(|name| env::var(name).ok());
        if values(&RANK).next().is_none() {
            return Err(ErrorKind::Unusable.because(
                "this process is not a rank of an MPI job: start every task with one mpirun, mpiexec or srun",
            ));
        }
        Ok(Self {
            name: values(&NAME).chain(hydra_control_port()).collect::<Vec<_>>().join(" "),
            size: values(&SIZE).find_map(|size| size.parse().ok()),
        })
    }
}

/// MPICH's launcher names no job, but tells each of its proxies the one address to report to.
fn hydra_control_port() -> Option<String> {
    iter::successors(Some(parent_id()), |&process| parent_of(process)).find_map(|process| {
        let command = fs::read_to_string(format!("/proc/{process}/cmdline")).ok()?;
        let mut words = command.split('\0');
        words.next().filter(|program| program.ends_with("pmi_proxy"))?;
        words.skip_while(|&word| word != "--control-port").nth(1).map(str::to_owned)
    })
}

fn parent_of(process: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
