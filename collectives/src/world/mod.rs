//! The group of all the processes of a job, and its subsets.

mod bootstrap;
mod deadline;
mod deadlock;
mod launch;

use std::sync::Arc;
use std::time::Duration;

use tfwire::api::sync::Mutex;
use tfwire::{Code, Error, Options, Result, Runtime, Settings};

use self::deadline::Deadline;
use self::deadlock::{Groups, Watchdog};
use self::launch::Launch;
use crate::member::Names;
use crate::monitor::timeline::{self, TraceFile};
use crate::{Collective, Group, Member, Node, Operation, layout};

/// This process's place in its job. Dropping it leaves.
pub struct World {
    node: Arc<Node>,
    members: Vec<Member>,
    local_ranks: Vec<usize>,
    cross_ranks: Vec<usize>,
    group: Arc<Group>,
    groups: Arc<Groups>,
    _watchdog: Arc<Watchdog>,
}

impl World {
    /// Finds the other ranks from the variables of `tfwire run`, `TF_CONFIG`, mpirun, Slurm, torchrun or
    /// horovodrun, and waits for them. With none of those it is alone, and with another launcher's it fails.
    pub fn join(runtime: &Runtime) -> Result<Self> {
        Self::join_by(runtime, runtime.settings())
    }

    /// As [`join`](Self::join), by variables that may be newer than the runtime's.
    pub fn join_by(runtime: &Runtime, settings: &Settings) -> Result<Self> {
        let deadline = Deadline::new(settings.init_timeout);
        let launch = Launch::find(settings, &deadline)?;
        let own_host = bootstrap::own_host(&launch, &deadline)?;
        let (node, trace) = prepare(runtime, settings, &launch, own_host)
            .inspect_err(|cause| bootstrap::announce_failure(&launch, runtime.settings(), cause))?;
        let members = bootstrap::exchange_members(&launch, node.member(), runtime.settings(), &deadline)?;
        let group = Arc::new(Group::form(&node, "world", members.clone())?);
        let hosts = layout::by_host(members.iter().map(|member| &member.host));
        let local_ranks =
            hosts.iter().find(|ranks| ranks.contains(&launch.rank)).cloned().unwrap_or_default();
        let local_rank = local_ranks.partition_point(|&rank| rank < launch.rank);
        let cross_ranks = hosts.iter().filter_map(|ranks| ranks.get(local_rank).copied()).collect();
        let groups = Arc::new(Mutex::new([(Vec::new(), group.clone())].into()));
        let _watchdog =
            Watchdog::start(&group, &groups, Names::of(&members), runtime.settings().deadlock_timeout);
        let world = Self { node, members, local_ranks, cross_ranks, group, groups, _watchdog };
        // So that a rank that cannot be reached is named here, and not in the first step.
        world.group.run(Collective::new("init", Operation::Barrier))?;
        if let Some(trace) = trace {
            world.group.write_timeline(trace)?;
            timeline::wait_for_start();
        }
        Ok(world)
    }

    /// Tells the other ranks, in place of joining them, why this one cannot. It takes a few seconds at most.
    pub fn announce_failure(settings: &Settings, cause: &Error) {
        if let Ok(launch) = Launch::find(settings, &Deadline::silent(Duration::ZERO)) {
            bootstrap::announce_failure(&launch, settings, cause);
        }
    }

    /// The launcher that [`join`](Self::join) would go by, as `TFWIRE_LAUNCHER` names it, and its number of ranks.
    pub fn launcher(settings: &Settings) -> Result<(&'static str, usize)> {
        launch::identify(settings)
    }

    /// The ranks that any of the groups knows to be lost, or to have left, rising.
    pub fn lost_ranks(&self) -> Vec<usize> {
        let mut lost = Vec::new();
        for (members, group) in self.groups.lock().clone() {
            lost.extend(
                group.lost_ranks().into_iter().map(|rank| members.get(rank).copied().unwrap_or(rank)),
            );
        }
        lost.sort_unstable();
        lost.dedup();
        lost
    }

    /// The group of all ranks.
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// The ranks on this host, rising.
    pub fn local_ranks(&self) -> &[usize] {
        &self.local_ranks
    }

    /// Whether every host has the same number of ranks.
    pub fn is_homogeneous(&self) -> bool {
        let hosts = layout::by_host(self.members.iter().map(|member| &member.host));
        hosts.iter().all(|ranks| ranks.len() == self.local_ranks.len())
    }

    /// The ranks that have the same place on their hosts as this one has on its own.
    pub fn cross_ranks(&self) -> &[usize] {
        &self.cross_ranks
    }

    /// The group of these ranks, in rising order and with this one among them.
    ///
    /// It is formed at the first call. Have all ranks pass a barrier between that and its first use:
    /// a member that has not formed it cannot be told of a stall, and so holds up the others.
    pub fn subset(&self, ranks: &[usize]) -> Result<Arc<Group>> {
        if !ranks.is_sorted_by(|a, b| a < b) || ranks.last() >= Some(&self.size()) {
            let problem = format!("{ranks:?} are not rising ranks from 0 to {}", self.size() - 1);
            return Err(Code::InvalidArgument.because(problem));
        }
        if !ranks.contains(&self.rank()) {
            return Err(
                Code::InvalidArgument.because(format!("rank {} is not in the subset {ranks:?}", self.rank()))
            );
        }
        let mut subsets = self.groups.lock();
        if let Some(group) = subsets.get(ranks) {
            return Ok(group.clone());
        }
        let members = ranks.iter().map(|&rank| self.members[rank].clone()).collect();
        let group = Arc::new(Group::form(&self.node, &format!("subset-{:x}", fingerprint(ranks)), members)?);
        Ok(subsets.entry(ranks.to_vec()).or_insert(group).clone())
    }

    /// Ends every group, lets the collectives that are running finish, and closes the endpoint.
    pub fn leave(&self) {
        let groups: Vec<_> = self.groups.lock().values().cloned().collect();
        groups.iter().for_each(|group| group.leave());
        timeline::stop_for(&self.node);
        self.node.directory().endpoint().close();
    }
}

/// Does what may fail at this rank alone.
fn prepare(
    runtime: &Runtime,
    settings: &Settings,
    launch: &Launch,
    host: String,
) -> Result<(Arc<Node>, Option<TraceFile>)> {
    let mut options = Options::new(format!("rank {}", launch.rank), host);
    if let Some(transport) = &launch.transport {
        options = options.transport(transport);
    }
    let node = Node::open(runtime, options, drop).map_err(|error| match error.code {
        Code::NoRoute => {
            Code::FailedPrecondition.because(format!("collectives cannot go round tfwire: {error}"))
        }
        _ => error,
    })?;
    let trace = if launch.rank == 0 { timeline::file_by_setting(settings)? } else { None };
    Ok((node, trace))
}

impl Drop for World {
    fn drop(&mut self) {
        self.leave();
    }
}

/// A short name for something long, the same in every build (FNV-1a of its debug form).
fn fingerprint(value: impl std::fmt::Debug) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{value:?}").bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
