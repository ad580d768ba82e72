//! The process's limit on open files, which the connections of a large job reach.

use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Code, Result};

/// The limit is raised once one of this many descriptors below it is in use.
const HEADROOM: u64 = 64;
/// What it takes to set up one connection, on the transport that takes the most.
const NEEDED: usize = 6;

/// Makes sure that a connection can be set up, and otherwise names the limit.
///
/// It raises the soft limit, but only when the process is about to reach it. Until then the limit
/// protects code that uses `select`, which cannot wait on a descriptor above 1023.
pub fn make_room() -> Result<()> {
    let Rlimit { current: Some(soft), maximum: hard } = getrlimit(Resource::Nofile) else { return Ok(()) };
    // The kernel gives out the lowest free number, so the highest are the last to be used.
    let unused_at_top = count_unused(soft.saturating_sub(HEADROOM)..soft);
    if unused_at_top == HEADROOM as usize {
        return Ok(());
    }
    let raised = soft.saturating_mul(2).max(soft + 2 * HEADROOM).min(hard.unwrap_or(u64::MAX));
    let is_raised =
        raised > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum: hard }).is_ok();
    if is_raised {
        tracing::info!("raised the limit on open files from {soft} to {raised}");
    }
    let limit = if is_raised { raised } else { soft };
    if unused_at_top >= NEEDED || count_unused(0..limit) >= NEEDED {
        return Ok(());
    }
    Err(Code::ResourceExhausted.because(format!(
        "the process has run out of descriptors: its limit is {limit} open files (ulimit -n)"
    )))
}

/// Whether less than half of the hard limit is in use. The other half is kept for what cannot do without.
pub(crate) fn are_plentiful() -> bool {
    let hard = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    // The kernel gives out the lowest free number.
    make_room().is_ok()
        && eventfd(0, EventfdFlags::CLOEXEC).is_ok_and(|it| (it.as_raw_fd() as u64) < hard / 2)
}

/// It takes no descriptor itself, as listing /proc/self/fd would.
fn count_unused(numbers: Range<u64>) -> usize {
    let mut entries: Vec<_> = numbers.map(|fd| libc::pollfd { fd: fd as _, events: 0, revents: 0 }).collect();
    // SAFETY: the array has that many entries. Any number may be polled, open or not.
    if unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, 0) } < 0 {
        return entries.len();
    }
    entries.iter().filter(|entry| entry.revents & libc::POLLNVAL != 0).count()
}
