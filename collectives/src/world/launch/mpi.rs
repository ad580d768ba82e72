//! The `mpirun` of Open MPI and of MPICH.

use std::os::fd::BorrowedFd;

use tfwire::Settings;

use super::{FirstHost, Found, joined, numbers};

pub(super) fn read_open_mpi(settings: &Settings) -> Found {
    let Some(mut hints) = numbers(settings, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")? else {
        return Ok(None);
    };
    hints.job = joined(settings, &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]);
    // Version 4 has one such as "1531576320.0;tcp://10.0.0.5,172.17.0.1:43915".
    let uri = settings.variable("OMPI_MCA_orte_hnp_uri").and_then(|uri| uri.split_once("tcp://"));
    let mpirun = uri.and_then(|(_, addresses)| addresses.split([',', ':']).next());
    hints.first_host = FirstHost::Pmix { mpirun: mpirun.map(str::to_owned) };
    Ok(Some(hints.local_if_all_are(settings, "OMPI_COMM_WORLD_LOCAL_SIZE")))
}

pub(super) fn read_mpich(settings: &Settings) -> Found {
    let Some(hints) = numbers(settings, "PMI_RANK", "PMI_SIZE")? else { return Ok(None) };
    let mut hints = hints.local_if_all_are(settings, "MPI_LOCALNRANKS");
    if let FirstHost::Named(_) = hints.first_host {
        // Its launcher gives a job no name, but on one machine all ranks have a socket to one process.
        let descriptor = settings.variable("PMI_FD").and_then(|it| it.parse().ok()).filter(|&it| it >= 0);
        // SAFETY: it is only asked a question, which a closed or foreign descriptor refuses.
        let ask =
            |descriptor| rustix::net::sockopt::socket_peercred(unsafe { BorrowedFd::borrow_raw(descriptor) });
        let launcher = descriptor.and_then(|it| ask(it).ok());
        hints.job = format!("{:?}", launcher.map(|launcher| launcher.pid.as_raw_nonzero()));
    }
    Ok(Some(hints))
}

/// Open MPI, started in a process that no launcher has started, sets some of a launcher's variables itself.
pub(super) fn is_singleton(settings: &Settings) -> bool {
    settings.variable("OMPI_MCA_ess") == Some("singleton")
        || settings.variable("PMIX_NAMESPACE").is_some_and(|name| name.starts_with("singleton"))
}
