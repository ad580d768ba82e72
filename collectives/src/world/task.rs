//! What a process keeps from one generation of its job to the next, and how it finds the first.

use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;

use tfwire::api::sync::Mutex;
use tfwire::{Code, Endpoint, Options, Result, Runtime, Settings};

use super::bootstrap;
use super::deadline::{Deadline, RETRY};
use super::launch::Launch;
use crate::Node;
use crate::elastic::{Arbiter, Config, Generation, Membership};
use crate::monitor::timeline::{self, TraceFile};

pub(super) struct Task {
    pub(super) node: Arc<Node>,
    pub(super) membership: Arc<Membership>,
    pub(super) launch: Launch,
    /// Where restarted tasks find the job, while it admits newcomers.
    listener: Mutex<Listener>,
}

#[derive(Default)]
struct Listener {
    is_wanted: bool,
    /// There is none if this task has no address, or cannot listen there.
    _endpoint: Option<Endpoint>,
}

impl Task {
    /// Returns with the job's first generation or, for a newcomer, its current one.
    pub(super) fn start(
        runtime: &Runtime,
        settings: &Settings,
    ) -> Result<(Arc<Self>, Generation, Option<TraceFile>)> {
        let deadline = Deadline::new(settings.init_timeout);
        let launch = Launch::find(settings, &deadline)?;
        let own_host = bootstrap::own_host(&launch, &deadline)?;
        let (node, mut trace) = prepare(runtime, settings, &launch, own_host)
            .inspect_err(|cause| bootstrap::announce_failure(&launch, runtime.settings(), cause))?;

        let arbiter =
            launch.arbiter.as_ref().map(|it| Arbiter::connect(&it.socket, node.member())).transpose()?;
        let generation = match &arbiter {
            None => bootstrap::exchange_members(&launch, node.member(), runtime.settings(), &deadline)?,
            Some((_, generations)) => loop {
                match generations.recv_timeout(RETRY) {
                    Ok(generation) => break generation,
                    Err(RecvTimeoutError::Timeout) => deadline.check(|| "the job's other tasks".into())?,
                    Err(_) => return Err(Code::Unavailable.because("lost the launcher during init")),
                }
            },
        };
        let is_first = generation.members.first() == Some(&node.member().to_string());
        if is_first && trace.is_none() {
            trace = timeline::file_by_setting(settings)?;
        }

        let (task, tasks, has_arbiter) = (launch.rank, launch.size, arbiter.is_some());
        let config = Config { task, tasks, min_ranks: settings.min_ranks, has_arbiter };
        let membership = Membership::start(&node, settings, config, generation.clone(), arbiter);
        let this = Self { node, membership, launch, listener: Mutex::default() };
        Ok((Arc::new(this), generation, trace.filter(|_| is_first)))
    }

    /// Under `tfwire run` newcomers learn of the job from the launcher, and need no listener.
    pub(super) fn admit_newcomers(&self, admits: bool) {
        let mut listener = self.listener.lock();
        if !admits || self.launch.arbiter.is_some() {
            *listener = Listener::default();
        } else if !listener.is_wanted {
            let opened = bootstrap::listen(&self.launch, self.node.runtime.settings(), &self.membership);
            if let Err(cause) = &opened {
                tracing::warn!("a restarted task cannot join through rank {}: {cause}", self.launch.rank);
            }
            *listener = Listener { is_wanted: true, _endpoint: opened.ok().flatten() };
        }
    }

    pub(super) fn close(&self) {
        self.admit_newcomers(false);
        self.membership.close();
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
    let name = match &launch.arbiter {
        Some(arbiter) => format!("worker {}", arbiter.task),
        None => format!("rank {}", launch.rank),
    };
    let mut options = Options::new(name, host);
    if let Some(transport) = &launch.transport {
        options = options.transport(transport);
    }
    let node = Node::open(runtime, options, drop).map_err(|error| match error.code {
        Code::NoRoute => Code::FailedPrecondition
            .because(format!("collectives need tfwire, and cannot fall back on gRPC: {error}")),
        _ => error,
    })?;
    // Under an arbiter it is not known yet who is first.
    let is_first = launch.rank == 0 && launch.arbiter.is_none();
    let trace = if is_first { timeline::file_by_setting(settings)? } else { None };
    Ok((node, trace))
}
