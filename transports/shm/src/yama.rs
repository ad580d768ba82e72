//! Lets the other tasks of a job read this process where Yama would forbid it.
//!
//! With `kernel.yama.ptrace_scope` at 1, as on Ubuntu, only a process's ancestors may read it, and the
//! descendants of one process that it names. Naming its launcher admits the job's tasks and nobody else.

use std::{fs, io, iter, process};

use tfwire_api::fork::PerProcess;

/// What MPI's launchers and Slurm call the process that starts the ranks of one host.
const LAUNCHERS: &[&str] =
    &["mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra_pmi_proxy", "slurmstepd"];

struct Ancestor {
    id: u32,
    name: String,
    parent: u32,
}

/// Lets the descendants of `launcher` read this process, or else those of the nearest ancestor in
/// `LAUNCHERS`. Only the first call in a process has an effect.
pub(crate) fn admit_job(launcher: Option<u32>) -> io::Result<()> {
    static IS_DONE: PerProcess<()> = PerProcess::new();
    let mut result = Ok(());
    IS_DONE.get_or_init(|| result = admit(launcher));
    result
}

fn admit(launcher: Option<u32>) -> io::Result<()> {
    if !fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() == "1") {
        return Ok(());
    }
    // The variable may have come from another host, or outlived its process.
    let named = ancestors().find(|it| Some(it.id) == launcher);
    let Some(ancestor) = named.or_else(|| ancestors().find(Ancestor::is_launcher)) else { return Ok(()) };
    // SAFETY: the call takes only numbers.
    match unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(ancestor.id), 0, 0, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// From the parent upwards.
fn ancestors() -> impl Iterator<Item = Ancestor> {
    iter::successors(Ancestor::read(process::id()), |child| Ancestor::read(child.parent)).skip(1)
}

impl Ancestor {
    fn read(id: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Some(Self { id, name: field("Name:")?.to_owned(), parent: field("PPid:")?.parse().ok()? })
    }

    /// Debian adds a suffix, as in `mpirun.openmpi`.
    fn is_launcher(&self) -> bool {
        self.name.split('.').next().is_some_and(|name| LAUNCHERS.contains(&name))
    }
}
