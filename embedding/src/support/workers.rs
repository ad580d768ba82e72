//! The threads that share a rank's arithmetic. No result depends on how many there are.

use rayon_core::{ThreadPool, ThreadPoolBuilder};
use tfwire::{Code, Result};

/// Work on fewer floats than this is done before another thread has woken.
const MIN_JOB: usize = 1 << 16;

/// A pool of threads, or only the caller's.
pub struct Workers(Option<ThreadPool>);

impl Workers {
    /// With fewer than two threads, all work stays on the caller's.
    pub fn new(threads: usize) -> Result<Self> {
        let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "tfwire-tables".into());
        let pool = (threads > 1).then(|| builder.build()).transpose();
        pool.map(Self)
            .map_err(|cause| Code::ResourceExhausted.because(format!("cannot start threads: {cause}")))
    }

    /// Into how many jobs to cut work on this many floats.
    pub(crate) fn job_count(&self, floats: usize) -> usize {
        (floats / MIN_JOB).clamp(1, self.0.as_ref().map_or(1, ThreadPool::current_num_threads))
    }

    /// Does all the jobs, which together touch about this many floats.
    pub(crate) fn run<T: Send>(&self, floats: usize, jobs: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
        match &self.0 {
            Some(pool) if self.job_count(floats) > 1 => {
                pool.in_place_scope(|scope| jobs.for_each(|job| scope.spawn(|_| work(job))));
            }
            _ => jobs.for_each(work),
        }
    }
}
