//! Finds out whether a library moves GPU memory, by having two of its links do so within this process.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, io, mem, thread};

use rustix::mm::{self, MprotectFlags};
use tfwire_api::{Context, ErrorKind, Link, Op, OpId, Result, Segment, Side};

use crate::{Gpu, GpuMemory, GpuStream};

/// Libraries use one protocol for small messages and another for large ones.
const SIZES: [usize; 2] = [1 << 10, 1 << 20];
/// A GPU's page, so that the memory shares none with the application's.
const LEN: usize = 2 << 20;
/// Short, since the thread that makes links also sends the heartbeats.
const TIMEOUT: Duration = Duration::from_secs(5);

type Allocate = fn(Gpu, usize) -> Result<GpuMemory>;

/// Succeeds if messages leave from and land in both kinds of GPU memory, with every byte right.
pub(crate) fn run(gpu: Gpu, make_link: &dyn Fn(Side) -> Result<Box<dyn Link>>) -> Result<()> {
    let stream = GpuStream::new(gpu)?;
    let links = [make_link(Side::Dialer)?, make_link(Side::Listener)?];
    let mut pair = Pair { links, deadline: Instant::now() + TIMEOUT, memory: Vec::new(), messages: 0 };
    pair.connect()?;
    for (name, allocate) in
        [("cuMemAlloc", GpuMemory::allocate as Allocate), ("cuMemCreate", GpuMemory::create)]
    {
        let [from, to] = [pair.keep(allocate(gpu, LEN)?)?, pair.keep(allocate(gpu, LEN)?)?];
        for len in SIZES {
            let moved = pair.transfer(&stream, from.slice(0, len), to.slice(0, len));
            moved.context(ErrorKind::Refused, &format!("with {len} bytes from {name}"))?;
        }
    }
    Ok(())
}

struct Pair {
    links: [Box<dyn Link>; 2],
    deadline: Instant,
    memory: Vec<CpuMapped>,
    messages: OpId,
}

impl Pair {
    fn connect(&mut self) -> Result<()> {
        let sockets = socket_pair().context(ErrorKind::Unusable, "opening a socket")?;
        let offers = [self.links[1].offer()?, self.links[0].offer()?];
        for ((link, offer), socket) in self.links.iter_mut().zip(offers).zip(sockets) {
            link.connect(&offer, Some(socket))?;
        }
        let mut are_connected = [false; 2];
        self.wait(|links| {
            for (link, is_connected) in links.iter_mut().zip(&mut are_connected) {
                if !*is_connected {
                    *is_connected = link.is_connected()?;
                }
            }
            Ok(are_connected == [true; 2])
        })
    }

    fn keep(&mut self, memory: GpuMemory) -> Result<Segment> {
        let segment = memory.segment();
        self.memory.push(CpuMapped::new(memory)?);
        Ok(segment)
    }

    fn transfer(&mut self, stream: &GpuStream, from: Segment, to: Segment) -> Result<()> {
        self.messages += 1;
        let id = self.messages;
        let sent: Vec<u8> = (0..from.len).map(|index| (index % 251) as u8 ^ id as u8).collect();
        let mut received = vec![0; to.len];
        // SAFETY: the GPU's memory is kept until both links have closed, and each copy is waited for.
        unsafe {
            stream.copy_and_wait(sent[..].into(), from)?;
            stream.copy_and_wait(received[..].into(), to)?;
            self.links[1].post(id, Op::Recv(&[to]))?;
            self.links[0].post(id, Op::Send(&[from]))?;
        }
        let mut completions = Vec::new();
        self.wait(|links| {
            for link in links {
                link.progress(&mut completions)?;
            }
            Ok(completions.len() == 2)
        })?;
        for completion in completions {
            completion.result?;
        }
        // SAFETY: as above.
        unsafe { stream.copy_and_wait(to, (&mut received[..]).into()) }?;
        if received != sent {
            return Err(ErrorKind::Refused.because("the bytes did not reach the GPU"));
        }
        Ok(())
    }

    fn wait(&mut self, mut step: impl FnMut(&mut [Box<dyn Link>; 2]) -> Result<bool>) -> Result<()> {
        while !step(&mut self.links)? {
            if Instant::now() >= self.deadline {
                return Err(ErrorKind::Refused.because(format!("it took more than {TIMEOUT:?}")));
            }
            thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.deadline = Instant::now() + Duration::from_secs(2);
        if self.wait(|[dialer, listener]| Ok(dialer.close() & listener.close())).is_err() {
            // The library may still use it.
            mem::forget(mem::take(&mut self.memory));
        }
    }
}

fn socket_pair() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let dialed = TcpStream::connect(listener.local_addr()?)?;
    let (accepted, dialer) = listener.accept()?;
    if dialer != dialed.local_addr()? {
        return Err(io::Error::other("another program has connected"));
    }
    dialed.set_nonblocking(true)?;
    accepted.set_nonblocking(true)?;
    Ok([dialed, accepted])
}

/// GPU memory whose addresses are also mapped for the CPU, to unrelated bytes.
///
/// The driver reserves a GPU's addresses as an anonymous mapping without access. A library that takes them
/// for host memory would crash the process. With access it moves the wrong bytes instead, which the probe
/// detects.
struct CpuMapped(GpuMemory);

impl CpuMapped {
    fn new(memory: GpuMemory) -> Result<Self> {
        const DOING: &str = "guarding the GPU's addresses against the CPU";
        let Segment { data, len, .. } = memory.segment();
        let maps = fs::read_to_string("/proc/self/maps").context(ErrorKind::Refused, DOING)?;
        if !maps.lines().any(|line| is_reservation(line, data.addr(), len).unwrap_or(false)) {
            return Err(ErrorKind::Refused.because(format!("{DOING}: they are not merely reserved")));
        }
        // SAFETY: the pages hold nothing, and their addresses belong to this memory.
        unsafe { mm::mprotect(data.cast(), len, MprotectFlags::READ | MprotectFlags::WRITE) }
            .context(ErrorKind::Refused, DOING)?;
        Ok(Self(memory))
    }
}

/// Whether a line of `/proc/self/maps` is an anonymous mapping without access that covers the range.
fn is_reservation(line: &str, address: usize, len: usize) -> Option<bool> {
    let [range, access, _, _, inode] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (start, end) = range.split_once('-')?;
    let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
    Some(access == "---p" && inode == "0" && start <= address && address + len <= end)
}

impl Drop for CpuMapped {
    fn drop(&mut self) {
        let Segment { data, len, .. } = self.0.segment();
        // SAFETY: it leaves the mapping as `new` found it.
        unsafe {
            let _ = mm::madvise(data.cast(), len, mm::Advice::LinuxDontNeed);
            let _ = mm::mprotect(data.cast(), len, MprotectFlags::empty());
        }
    }
}
