//! Slurm's `srun`.

use tfwire::Settings;

use super::{FirstHost, Found, joined, numbers};

pub(super) fn read(settings: &Settings) -> Found {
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
    if let Some(nodes) = nodes.and_then(|name| settings.variable(name)) {
        hints.first_host = FirstHost::Named(first_node(nodes));
    }
    Ok(Some(hints.local_if_all_are(settings, "SLURM_STEP_TASKS_PER_NODE")))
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
