//! What a process holds, for tests of leaks.

use std::time::{Duration, Instant};
use std::{fs, thread};

/// The growth that is allowed, for what is set up on first use and for tables that keep their capacity.
const SLACK: Census =
    Census { descriptors: 0, threads: 0, shared_mappings: 0, mappings: 12, heap: 128 << 10 };

/// The counts for the whole process, which should have been started with [`Census::VARIABLE`].
#[derive(Clone, Copy, Debug)]
pub struct Census {
    descriptors: usize,
    /// Without the helpers, which start on demand and stay.
    threads: usize,
    shared_mappings: usize,
    mappings: usize,
    heap: usize,
}

impl Census {
    /// Keeps glibc from holding on to freed memory, and to the stacks of threads that have ended.
    pub const VARIABLE: (&str, &str) = (
        "GLIBC_TUNABLES",
        "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:glibc.pthread.stack_cache_size=0",
    );

    /// Counts, once descriptors and threads have stopped changing.
    pub fn at_rest() -> Self {
        loop {
            let first = Self::now();
            thread::sleep(Duration::from_millis(300));
            let second = Self::now();
            if first.counts()[..3] == second.counts()[..3] {
                return second;
            }
        }
    }

    /// The same, with room for what the process is known to keep on its heap.
    pub fn allowing(self, bytes: usize) -> Self {
        Self { heap: self.heap + bytes, ..self }
    }

    /// Waits until the process holds no more than it did at this census, and returns what it holds.
    pub fn assert_restored(self) -> Self {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            let now = Self::now();
            if (0..5).all(|index| now.counts()[index] <= self.counts()[index] + SLACK.counts()[index]) {
                return now;
            }
            assert!(Instant::now() < deadline, "a leak: {self:?}, and then {now:?}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn now() -> Self {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let names = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = names.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
        // SAFETY: it only reads the allocator's counters.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            threads: names.filter(|name| name != "tfwire-helper\n").count(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            shared_mappings: maps.matches(" rw-s ").count(),
            mappings: maps.lines().count(),
            heap: heap.uordblks + heap.hblkhd,
        }
    }

    fn counts(self) -> [usize; 5] {
        [self.descriptors, self.threads, self.shared_mappings, self.mappings, self.heap]
    }
}
