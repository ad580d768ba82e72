//! What a group of calls does on its stream. The ranks pass their inputs in files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, ptr, slice};

use super::{Communicator, SYSTEM_ERROR, arithmetic, is_on_at};
use crate::memory::on_gpu;
use crate::stream::InUse;
use crate::{count, is_on};

/// By the start of the files' names.
pub(super) type Turns = BTreeMap<String, u64>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    AllReduce,
    ReduceScatter,
    Reduce,
    Broadcast,
    AllGather,
    Send,
    Receive,
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) kind: Kind,
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) count: usize,
    pub(super) number: u32,
    pub(super) operator: u32,
    /// The peer of a send or a receive, or the root.
    pub(super) peer: usize,
}

/// Where the bytes really are, and their number.
type Backing = (usize, usize);

pub(super) struct Kernel {
    communicator: Arc<Communicator>,
    calls: Vec<(Call, Backing, Backing)>,
    in_use: Vec<InUse>,
}

impl Call {
    /// The bytes of its input and its output at this rank.
    fn lens(&self, rank: usize, size: usize) -> [usize; 2] {
        let (len, is_root) = (self.count * arithmetic::size(self.number), usize::from(rank == self.peer));
        match self.kind {
            Kind::AllReduce => [len, len],
            Kind::ReduceScatter => [len * size, len],
            Kind::Reduce => [len, len * is_root],
            Kind::Broadcast => [len * is_root, len],
            Kind::AllGather => [len, len * size],
            Kind::Send => [len, 0],
            Kind::Receive => [0, len],
        }
    }

    /// What the ranks must agree on.
    fn heading(&self) -> String {
        match self.kind {
            Kind::Send | Kind::Receive => format!("{} of type {}\n", self.count, self.number),
            kind => format!(
                "{kind:?} {} of type {} by {} at {}\n",
                self.count, self.number, self.operator, self.peer
            ),
        }
    }
}

fn bytes<'a>((at, len): Backing) -> &'a mut [u8] {
    if len == 0 {
        return &mut [];
    }
    // SAFETY: the kernel holds the range.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(at), len) }
}

impl Kernel {
    pub(super) fn new(communicator: Arc<Communicator>, calls: Vec<Call>) -> Self {
        communicator.running.fetch_add(1, SeqCst);
        let mut kernel = Self { communicator, calls: Vec::new(), in_use: Vec::new() };
        for call in calls {
            let [input_len, output_len] = call.lens(kernel.communicator.rank, kernel.communicator.size);
            let overlaps =
                call.input.max(call.output) < (call.input + input_len).min(call.output + output_len);
            let is_in_place = call.input == call.output && input_len == output_len;
            assert!(!overlaps || is_in_place, "NCCL's input overlaps its output");
            assert!(call.peer < kernel.communicator.size);
            let (input, output) = (kernel.hold(call.input, input_len), kernel.hold(call.output, output_len));
            kernel.calls.push((call, input, output));
        }
        kernel
    }

    fn hold(&mut self, address: usize, len: usize) -> Backing {
        if len == 0 {
            return (0, 0);
        }
        let range = on_gpu(address).expect("NCCL was given memory of no GPU");
        assert_eq!(range.gpu, self.communicator.gpu, "NCCL was given memory of another GPU");
        let backing = range.backing(address, len).expect("NCCL was given too little memory");
        self.in_use.push(InUse::new(range));
        (backing.expose_provenance(), len)
    }

    pub(super) fn run(self) {
        let (this, active) = (&*self.communicator, format!("kernels on GPU {}", self.communicator.gpu));
        let others = count(&active, 1) - 1;
        assert!(others == 0 || !is_on("one rank"), "two communicators' kernels could wait for each other");
        count("NCCL's kernels", 1);
        let fails = is_on_at("NCCL's network fails", this.rank);
        if fails {
            this.state.store(SYSTEM_ERROR, SeqCst);
        }
        let may_run = this.wait_until(|| !fails && !is_on_at("NCCL hangs", this.rank));
        if !may_run || self.exchange().is_none() {
            self.calls.iter().for_each(|&(_, _, output)| bytes(output).fill(0xEE));
        }
        count(&active, -1);
    }

    /// There is no result after an abort.
    fn exchange(&self) -> Option<()> {
        let this = &*self.communicator;
        let of_kind = |kind| self.calls.iter().filter(move |(call, ..)| call.kind == kind);
        let mut sent = Vec::new();
        for (call, input, _) in of_kind(Kind::Send) {
            sent.push(self.next_file(format!("send-{}-{}", this.rank, call.peer), "sent"));
            post(sent.last()?, call, bytes(*input));
        }
        for (call, input, output) in &self.calls {
            if !matches!(call.kind, Kind::Send | Kind::Receive) {
                self.collective(call, bytes(*input), *output)?;
            }
        }
        for (call, _, output) in of_kind(Kind::Receive) {
            let path = self.next_file(format!("send-{}-{}", call.peer, this.rank), "received");
            bytes(*output).copy_from_slice(&self.take(&path, call)?);
        }
        this.wait_until(|| sent.iter().all(|path| !path.exists())).then_some(())
    }

    fn collective(&self, call: &Call, input: &[u8], output: Backing) -> Option<()> {
        let this = &*self.communicator;
        let (base, original) = (self.next_file("collective".into(), ""), input.to_vec());
        let file = |from: usize, to: usize| base.with_extension(format!("{from}-{to}"));
        (0..this.size).for_each(|to| post(&file(this.rank, to), call, &original));
        let all =
            (0..this.size).map(|from| self.take(&file(from, this.rank), call)).collect::<Option<Vec<_>>>()?;
        assert!(input == original, "an input was changed under NCCL's kernel");
        let mut result = match call.kind {
            Kind::Broadcast => all[call.peer].clone(),
            Kind::AllGather => all.concat(),
            _ => arithmetic::reduce(&all, call.number, call.operator),
        };
        let has_started = count("NCCL's kernels", 0) > 1;
        if is_on_at("NCCL is wrong", this.rank)
            || (has_started && is_on_at("NCCL is wrong after its start", this.rank))
        {
            *result.last_mut()? ^= 1;
        }
        let offset = if call.kind == Kind::ReduceScatter { this.rank * output.1 } else { 0 };
        bytes(output).copy_from_slice(&result[offset..][..output.1]);
        Some(())
    }

    fn next_file(&self, name: String, role: &str) -> PathBuf {
        let mut turns = self.communicator.turns.lock();
        let turn = turns.entry(format!("{name} {role}")).or_default();
        *turn += 1;
        self.communicator.folder.join(format!("{name}-{turn}"))
    }

    fn take(&self, path: &Path, call: &Call) -> Option<Vec<u8>> {
        // If it cannot be read, another rank has aborted and the wait ends in an error.
        self.communicator.wait_until(|| path.exists()).then_some(())?;
        let Ok(mut content) = fs::read(path) else { return self.take(path, call) };
        let _ = fs::remove_file(path);
        let data = content.split_off(content.iter().position(|&byte| byte == b'\n')? + 1);
        assert_eq!(String::from_utf8_lossy(&content), call.heading(), "the ranks launch in different orders");
        Some(data)
    }
}

/// It fails only if another rank has aborted.
fn post(path: &Path, call: &Call, data: &[u8]) {
    let temporary = PathBuf::from(format!("{}.part", path.display()));
    let _ = fs::write(&temporary, [call.heading().as_bytes(), data].concat())
        .and_then(|()| fs::rename(temporary, path));
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.in_use.clear();
        self.communicator.running.fetch_sub(1, SeqCst);
    }
}
