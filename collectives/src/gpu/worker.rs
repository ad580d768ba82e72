//! The thread that runs a group's jobs, in the coordinator's order.
//!
//! ```text
//! wait    for the caller's stream to reach the first job
//! vote    on how many jobs are ready at every rank, and whether every GPU is free of other groups' kernels
//! launch  those as one group of NCCL's, and wait for it
//! confirm that it has succeeded everywhere: the kernels of a rank that aborts pass wrong data on
//! ```
//!
//! So no kernel waits on a GPU for a rank that is still computing, and a late rank is named as on the host.

use std::collections::{BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tfwire::{Code, Error, Result};
use tfwire_cuda::nccl::Communicator;

use super::host::HostCollectives;
use super::launch_lock::LaunchLock;
use super::setup::{self, Path};
use super::staging::Pipeline;
use super::{Job, fault, steps};
use crate::group::{Shared, panicked};
use crate::monitor::{self, GpuPath};

/// NCCL may notice a lost rank before tfwire does, which knows its name.
const NAMING_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a rank that leaves waits for NCCL to let go, since its exit would unload CUDA under that.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The group's handle on its thread.
pub(crate) struct Worker {
    jobs: Option<mpsc::Sender<Job>>,
    /// The thread holds the other end.
    exit: Option<mpsc::Receiver<()>>,
}

impl Worker {
    pub(crate) fn spawn(group: Arc<Shared>) -> Result<Self> {
        let ((jobs, incoming), (running, exit)) = (mpsc::channel(), mpsc::channel());
        let work = move || {
            let host = HostCollectives::new(group);
            let (pipeline, queue, explained) = Default::default();
            Thread { host, path: None, pipeline, queue, explained }.run(&incoming);
            drop(running);
        };
        match thread::Builder::new().name("tfwire-gpu".into()).spawn(work) {
            Ok(_) => Ok(Self { jobs: Some(jobs), exit: Some(exit) }),
            Err(cause) => Err(Code::ResourceExhausted.because(format!("cannot start a thread: {cause}"))),
        }
    }

    /// The thread takes jobs until it is [stopped](Self::stop), which is after the group's last.
    pub(crate) fn send(&self, job: Job) {
        if let Some(jobs) = &self.jobs {
            let _ = jobs.send(job);
        }
    }

    pub(crate) fn stop(&mut self) {
        self.jobs = None;
    }

    /// What waits for the thread's end.
    pub(crate) fn exit(&mut self) -> impl FnOnce() + use<> {
        let exit = self.exit.take();
        move || {
            if let Some(exit) = exit {
                let _ = exit.recv_timeout(EXIT_TIMEOUT);
            }
        }
    }
}

struct Thread {
    host: HostCollectives,
    /// It is chosen for the first job that NCCL could run.
    path: Option<Path>,
    pipeline: Pipeline,
    queue: VecDeque<Job>,
    explained: BTreeSet<&'static str>,
}

impl Thread {
    fn run(mut self, incoming: &mpsc::Receiver<Job>) {
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(incoming)));
        let Err(cause) = served.unwrap_or_else(|_| Err(panicked())) else { return };
        self.end_group(cause);
        // Each waits until its work on the GPU has ended.
        drop((self.path, self.pipeline));
        for job in self.queue.into_iter().chain(incoming) {
            let id = job.id;
            let _ = catch_unwind(AssertUnwindSafe(|| drop(job)));
            self.host.group.finish_on_gpu(id, None);
        }
    }

    /// Until the group has closed. After an error it cannot go on.
    fn serve(&mut self, incoming: &mpsc::Receiver<Job>) -> Result<()> {
        let (rank, size) = (self.host.group.rank, self.host.names.len());
        loop {
            let prepared = self.queue.len();
            if prepared == 0 {
                let Ok(job) = incoming.recv() else { return Ok(()) };
                self.queue.push_back(job);
            }
            self.queue.extend(incoming.try_iter());
            self.queue.range_mut(prepared..).try_for_each(|job| job.prepare(rank, size))?;
            let first = &self.queue[0];
            self.host.wait(&first.signature.name, "the work on its stream", || first.is_ready())?;
            if size == 1 && !first.memory.overlaps() {
                let copied = self.pipeline.copy(first)?;
                let is_copied = || copied.as_ref().map_or(Ok(true), |it| it.is_reached().map_err(fault));
                self.host.wait(&first.signature.name, "a copy of its GPU", is_copied)?;
                self.finish(1);
            } else if size > 1 && first.launch.is_on_all_gpus {
                self.run_on_all_gpus()?;
            } else {
                if size > 1 {
                    self.explain("a rank has joined, or has the tensor in host memory");
                }
                self.stage(self.count_ready(|job| !job.launch.is_on_all_gpus)?.max(1))?;
            }
        }
    }

    fn run_on_all_gpus(&mut self) -> Result<()> {
        let first = &self.queue[0];
        if self.path.is_none() {
            let path = setup::choose(&mut self.host, first.memory.gpu)?;
            announce(&path, self.host.group.rank);
            self.path = Some(path);
        }
        let gpu = match &self.path {
            Some(Path::Nccl { communicator, .. }) if steps::has_steps(&first.signature) => {
                communicator.stream().gpu()
            }
            Some(Path::Nccl { .. }) => {
                self.explain("NCCL lacks that reduction of that type");
                return self.stage(self.count_ready(|job| !steps::has_steps(&job.signature))?);
            }
            Some(Path::Refused(why)) => {
                let problem = format!(
                    "{:?} cannot use NCCL, as TFWIRE_GPU_COLLECTIVES asks: {why}",
                    first.signature.name
                );
                self.queue[0].refusal = Some(Code::FailedPrecondition.because(problem));
                self.finish(1);
                return Ok(());
            }
            _ => return self.stage(self.count_ready(|_| true)?),
        };
        let suits_nccl = |job: &Job| {
            let memory = &job.memory;
            let is_in_place = job.is_elementwise() && memory.input == memory.output;
            job.launch.is_on_all_gpus
                && steps::has_steps(&job.signature)
                && job.refusal.is_none()
                && memory.gpu.is_none_or(|own| own == gpu)
                && (is_in_place || !memory.overlaps())
        };
        let ready = self.count_ready(suits_nccl)?;
        let (lock, count) = LaunchLock::agree(&mut self.host, &first.signature.name, gpu, ready)?;
        if count == 0 {
            drop(lock);
            self.explain("at some rank its output is wrong, overlaps its input, or is on a second GPU");
            return self.stage(1);
        }
        if let Err(cause) = self.launch(count) {
            // The kernels may still run, and keep the lock until they have been aborted.
            self.end_group(cause.clone());
            self.path = None;
            return Err(cause);
        }
        drop(lock);
        self.host.least(&self.queue[0].signature.name, [0])?;
        monitor::count_gpu_bytes(self.queue.range(..count).map(|job| job.signature.len()).sum(), 0);
        self.finish(count);
        Ok(())
    }

    fn launch(&self, count: usize) -> Result<()> {
        let Some(Path::Nccl { communicator, .. }) = &self.path else { unreachable!("the caller has looked") };
        let (name, mut all) = (&self.queue[0].signature.name, Vec::new());
        for job in self.queue.range(..count) {
            steps::add(&mut all, job, self.host.group.rank, self.host.names.len());
        }
        if all.is_empty() {
            return Ok(());
        }
        // SAFETY: the last launch has ended. The jobs are kept until this one has, or the communicator is
        // dropped.
        unsafe { communicator.launch(&all) }.map_err(fault)?;
        let is_ready = |communicator: &Communicator| communicator.is_ready().map_err(fault);
        self.host.wait(name, "NCCL", || is_ready(communicator))?;
        let end = communicator.stream().mark().map_err(fault)?;
        // In this order, so that a kernel that has ended by an error does not count.
        self.host.wait(name, "NCCL", || Ok(end.is_reached().map_err(fault)? & is_ready(communicator)?))
    }

    fn stage(&mut self, count: usize) -> Result<()> {
        let group = self.host.group.clone();
        self.pipeline.run(&mut self.host, (&mut self.queue, count), |job| {
            monitor::count_gpu_bytes(0, job.signature.len());
            group.finish_on_gpu(job.id, Some(job.into_result()));
        })
    }

    fn finish(&mut self, count: usize) {
        for job in self.queue.drain(..count) {
            self.host.group.finish_on_gpu(job.id, Some(job.into_result()));
        }
    }

    /// How many jobs at the front are ready, and of a kind.
    fn count_ready(&self, is_wanted: impl Fn(&Job) -> bool) -> Result<usize> {
        for (count, job) in self.queue.iter().enumerate() {
            if !is_wanted(job) || !job.is_ready()? {
                return Ok(count);
            }
        }
        Ok(self.queue.len())
    }

    /// Says why the first job is staged, once for each cause.
    fn explain(&mut self, why: &'static str) {
        if self.explained.insert(why) {
            let signature = &self.queue[0].signature;
            tracing::info!(
                "{:?}, {signature}, is staged through the host, as any like it will be: {why}",
                signature.name
            );
        }
    }

    fn end_group(&self, mut cause: Error) {
        let (group, start) = (&self.host.group, Instant::now());
        while cause.code == Code::Unavailable
            && group.end_cause().is_none()
            && start.elapsed() < NAMING_TIMEOUT
        {
            thread::sleep(Duration::from_millis(5));
        }
        cause.message = format!("at {}, {}", self.host.names.0[group.rank], cause.message);
        group.abort(cause);
    }
}

fn announce(path: &Path, rank: usize) {
    let (path, detail) = match path {
        Path::Nccl { version, .. } => (GpuPath::Nccl, format!("NCCL {version}")),
        Path::Staged(why) => (GpuPath::Staged, why.clone()),
        Path::Refused(_) => return,
    };
    match path {
        _ if rank != 0 => {}
        GpuPath::Nccl => tracing::info!("collectives on GPUs use {detail}"),
        GpuPath::Staged => tracing::info!("collectives on GPUs are staged through the host: {detail}"),
    }
    monitor::note_gpu_path(path, detail);
}
