use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use tfwire_api::sync::Mutex;
use tfwire_api::{Allocation, ErrorKind, Host, Level, Result, Segment};

/// A host for tests: settings from a list and then the environment, and a thread for each job.
pub struct TestHost {
    address: IpAddr,
    settings: HashMap<String, String>,
    allocations: Mutex<Vec<Allocation>>,
    log: Mutex<Vec<String>>,
}

impl TestHost {
    /// A host at `address`.
    pub fn new(address: IpAddr, settings: HashMap<String, String>) -> Self {
        Self { address, settings, allocations: Mutex::default(), log: Mutex::default() }
    }

    /// The lines that have been logged.
    pub fn logged(&self) -> Vec<String> {
        self.log.lock().clone()
    }
}

fn layout(len: usize) -> Layout {
    Layout::from_size_align(len.max(1), 4096).expect("a test's size fits")
}

impl Host for TestHost {
    fn address(&self) -> IpAddr {
        self.address
    }

    fn setting(&self, name: &str) -> Option<String> {
        let value = self.settings.get(name).cloned().or_else(|| std::env::var(name).ok());
        value.filter(|value| !value.is_empty())
    }

    fn log(&self, level: Level, message: &str) {
        eprintln!("{level:?}: {message}");
        self.log.lock().push(message.to_owned());
    }

    fn helpers(&self) -> usize {
        2
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        thread::spawn(job);
    }

    fn allocate(&self, len: usize) -> Result<Segment> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        // SAFETY: the layout is not empty.
        let memory = Segment::host(unsafe { alloc::alloc_zeroed(layout(len)) }, len);
        if memory.data.is_null() {
            return Err(ErrorKind::Refused.because(format!("no memory for {len} bytes")));
        }
        self.allocations.lock().push(Allocation { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), memory });
        Ok(memory)
    }

    unsafe fn free(&self, memory: Segment) {
        self.allocations.lock().retain(|allocation| allocation.memory != memory);
        // SAFETY: `allocate` made it, with this layout.
        unsafe { alloc::dealloc(memory.data, layout(memory.len)) }
    }

    /// The test that frees such memory calls `Transport::forget` itself.
    fn allocation(&self, part: Segment) -> Option<Allocation> {
        let end = |memory: Segment| memory.data.addr() + memory.len;
        let holds = |whole: Segment| whole.data <= part.data && end(part) <= end(whole);
        self.allocations.lock().iter().copied().find(|allocation| holds(allocation.memory))
    }
}
