//! The group of all the processes of a job, and its subsets.

mod bootstrap;
mod deadline;
mod deadlock;
mod launch;
mod reform;
mod task;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tfwire::api::sync::Mutex;
use tfwire::{Code, Error, Result, Runtime, Settings};

use self::deadline::Deadline;
use self::deadlock::{Groups, Watchdog};
use self::launch::Launch;
use self::task::Task;
use crate::elastic::Generation;
use crate::member::Names;
use crate::monitor::timeline;
use crate::schedule::topology;
use crate::{Collective, Group, Member, Operation, Rank};

/// This process's place in its job, for one generation of that. Dropping the latest leaves.
pub struct World {
    task: Arc<Task>,
    generation: u64,
    step: u64,
    rank: Rank,
    members: Vec<Member>,
    local_ranks: Vec<usize>,
    cross_ranks: Vec<usize>,
    group: Arc<Group>,
    groups: Arc<Groups>,
    is_newcomer: bool,
    is_replaced: AtomicBool,
    _watchdog: Arc<Watchdog>,
}

impl World {
    /// Finds the other ranks from the variables of `tfwire run`, `TF_CONFIG`, mpirun, Slurm, torchrun or
    /// horovodrun, and waits for them. With none of those it is alone, and with another launcher's it fails.
    ///
    /// If they are an elastic job that is running already, it returns at once as a
    /// [newcomer](Self::is_newcomer).
    pub fn join(runtime: &Runtime) -> Result<Self> {
        Self::join_by(runtime, runtime.settings())
    }

    /// As [`join`](Self::join), by variables that may be newer than the runtime's.
    pub fn join_by(runtime: &Runtime, settings: &Settings) -> Result<Self> {
        let (task, generation, trace) = Task::start(runtime, settings)?;
        let mut world = Self::form(&task, &generation)?;
        if world.is_newcomer {
            return Ok(world);
        }
        match world.pass_first_barrier() {
            Err(cause) if task.launch.arbiter.is_some() && reform::is_recoverable(&cause) => {
                world = world.reform(Some(0))?;
            }
            result => result?,
        }
        if let Some(trace) = trace {
            world.group.write_timeline(trace)?;
            timeline::wait_for_start();
        }
        Ok(world)
    }

    /// A process that is not among the members comes last, in a group that has ended from the start.
    fn form(task: &Arc<Task>, generation: &Generation) -> Result<Self> {
        let (node, own) = (&task.node, task.node.member());
        let mut members =
            generation.members.iter().map(|member| member.parse()).collect::<Result<Vec<Member>>>()?;
        let is_newcomer = !members.contains(own);
        let group = if is_newcomer {
            members.push(own.clone());
            let group = Group::form(node, "newcomer", vec![own.clone()])?;
            group.abort(not_admitted());
            Arc::new(group)
        } else {
            Arc::new(Group::form(node, &format!("world-{}", generation.number), members.clone())?)
        };
        let rank = members.iter().position(|member| member == own).unwrap_or_default();
        let hosts = topology::by_host(members.iter().map(|member| &member.host));
        let local_ranks = hosts.iter().find(|ranks| ranks.contains(&rank)).cloned().unwrap_or_default();
        let local_rank = local_ranks.partition_point(|&other| other < rank);
        let groups = Arc::new(Mutex::new([(Vec::new(), group.clone())].into()));
        let timeout = node.runtime.settings().deadlock_timeout;
        Ok(Self {
            task: task.clone(),
            generation: generation.number,
            step: generation.step,
            rank,
            cross_ranks: hosts.iter().filter_map(|ranks| ranks.get(local_rank).copied()).collect(),
            local_ranks,
            _watchdog: Watchdog::start(&group, &groups, Names::of(&members), timeout),
            members,
            group,
            groups,
            is_newcomer,
            is_replaced: AtomicBool::new(false),
        })
    }

    /// So that a rank that cannot be reached is named here, and not in the first step.
    fn pass_first_barrier(&self) -> Result<()> {
        self.group.run(Collective::new("init", Operation::Barrier)).map(drop)
    }

    /// Tells the other ranks, in place of joining them, why this one cannot. It takes a few seconds at most.
    pub fn announce_failure(settings: &Settings, cause: &Error) {
        if let Ok(launch) = Launch::find(settings, &Deadline::silent(Duration::ZERO)) {
            bootstrap::announce_failure(&launch, settings, cause);
        }
    }

    /// The launcher that [`join`](Self::join) would go by, as `TFWIRE_LAUNCHER` names it, and its number of
    /// ranks.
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
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The ranks on this host, rising.
    pub fn local_ranks(&self) -> &[usize] {
        &self.local_ranks
    }

    /// Whether every host has the same number of ranks.
    pub fn is_homogeneous(&self) -> bool {
        let hosts = topology::by_host(self.members.iter().map(|member| &member.host));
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
        // A group that is formed now would never be ended.
        if self.is_newcomer || self.is_replaced.load(SeqCst) {
            return Ok(self.group.clone());
        }
        let mut subsets = self.groups.lock();
        if let Some(group) = subsets.get(ranks) {
            return Ok(group.clone());
        }
        let members = ranks.iter().map(|&rank| self.members[rank].clone()).collect();
        let id = format!("subset-{}-{:x}", self.generation, fingerprint(ranks));
        let group = Arc::new(Group::form(&self.task.node, &id, members)?);
        Ok(subsets.entry(ranks.to_vec()).or_insert(group).clone())
    }

    /// Ends every group, lets the collectives that are running finish, and closes the endpoint.
    pub fn leave(&self) {
        self.all_groups().iter().for_each(|group| group.leave());
        self.task.close();
    }

    fn all_groups(&self) -> Vec<Arc<Group>> {
        self.groups.lock().values().cloned().collect()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if !self.is_replaced.load(SeqCst) {
            self.leave();
        }
    }
}

fn not_admitted() -> Error {
    Code::FailedPrecondition.because(
        "this process has come to a running elastic job, and is let in only when it calls the function that \
         has @hvd.elastic.run, or reform(). It can take part in no collective before that",
    )
}

/// A short name for something long, the same in every build (FNV-1a of its debug form).
fn fingerprint(value: impl std::fmt::Debug) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{value:?}").bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
