//! The kinds of fault, and the summary of a run.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    /// SIGKILL, and a new process on the same port.
    Kill,
    /// SIGSTOP, until the others have given it up.
    Freeze,
    /// Its cable is pulled, until then.
    Cut,
    /// Its second cable is pulled in mid-transfer, which cuts some of its streams. Nothing may fail.
    CutStreams,
    /// SIGSTOP, for too short a time to be given up.
    Pause,
    /// All are stopped for longer than the timeout, and none may be given up.
    Suspend,
}

impl Fault {
    /// Each kind comes within the first five, and from then on the ones that lose a peer most often.
    pub(crate) fn draw(number: u64, cables: usize, random: &mut fastrand::Rng) -> Self {
        use Fault::*;
        let weighted = [Kill, Freeze, Cut, Pause, Suspend, Kill, Kill, Kill, Kill, Freeze, Cut, Cut];
        match weighted[if number < 5 { number as usize } else { random.usize(..weighted.len()) }] {
            Cut if cables == 0 => Kill,
            Pause if cables == 2 => CutStreams,
            Cut if cables == 2 && number >= 5 && random.bool() => CutStreams,
            fault => fault,
        }
    }
}

#[derive(Default)]
pub(crate) struct Summary {
    /// How many of each kind, and the longest that a survivor took to report one.
    faults: BTreeMap<Fault, (u32, Option<Duration>)>,
    pub(crate) bytes: u64,
    pub(crate) census: String,
}

impl Summary {
    pub(crate) fn record(&mut self, fault: Fault, reported_after: Option<Duration>) {
        let (count, slowest) = self.faults.entry(fault).or_default();
        (*count, *slowest) = (*count + 1, reported_after.max(*slowest));
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (fault, (count, slowest)) in &self.faults {
            let within =
                slowest.map_or(String::new(), |time| format!(" (within {:.2} s)", time.as_secs_f32()));
            write!(f, "{count} {fault:?}{within}, ")?;
        }
        write!(f, "{} MiB checked\n    {}", self.bytes >> 20, self.census)
    }
}
