//! Collectives on GPU memory, over the stand-in for NCCL and staged. The ranks are threads.

mod failures;
mod fallback;
mod ordering;
mod results;

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, ptr, thread};

use cudarc::driver::sys;
use tfwire::api::{MemoryKind, Segment};
use tfwire::{Code, Options, Result, Runtime, Settings};
use tfwire_collectives::{
    Collective, DType, GpuOutput, GpuPath, GpuTensors, Group, Node, Operation, Outcome, Reduction, Request,
    stats,
};
use tfwire_conformance::{Accelerator, Memory};
use tfwire_cuda::{Allocation, ForeignStream, GpuStream};
use tfwire_gpu_checks::{Card, TIMEOUT, Variables, alone, count, eventually, first_gpu, last_gpu};

const SUM: Operation = Operation::AllReduce(Reduction::Sum);
const STAGED: (&str, &str) = ("TFWIRE_GPU_COLLECTIVES", "staged");
const NOWHERE: Segment = Segment { data: ptr::null_mut(), len: 0, kind: MemoryKind::Cuda };

struct Rank {
    group: Group,
    node: Arc<Node>,
    card: &'static Card,
}

/// A rank for each list of settings. They take turns on the two GPUs.
fn ranks(settings: &[Variables<'_>]) -> Vec<Rank> {
    let library = env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
    let open = |(rank, variables): (usize, &Variables<'_>)| {
        let variables =
            [("TFWIRE_NCCL_LIBRARY", library.to_str().unwrap())].into_iter().chain(variables.to_vec());
        let runtime = Runtime::new(Settings::from_variables(variables).unwrap());
        Node::open(&runtime, Options::new(format!("rank {rank}"), "127.0.0.1"), drop).unwrap()
    };
    form(&settings.iter().enumerate().map(open).collect::<Vec<_>>(), "first")
}

fn form(nodes: &[Arc<Node>], id: &str) -> Vec<Rank> {
    let members: Vec<_> = nodes.iter().map(|node| node.member().clone()).collect();
    let form = |(node, card): (&Arc<Node>, _)| Rank {
        group: Group::form(node, id, members.clone()).unwrap(),
        node: node.clone(),
        card,
    };
    nodes.iter().zip([first_gpu(), last_gpu()].into_iter().cycle()).map(form).collect()
}

fn on_all<T: Send>(ranks: &[Rank], work: impl Fn(&Rank) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(|| work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn tensors(input: Segment, output: GpuOutput) -> GpuTensors {
    // SAFETY: it is the default stream.
    GpuTensors { input, output, stream: unsafe { ForeignStream::new(ptr::null_mut()) }, owner: None }
}

/// A collective whose input is freed as soon as tfwire lets go of it.
struct Started {
    request: Request,
    output: mpsc::Receiver<Memory>,
}

impl Rank {
    fn submit(
        &self,
        collective: Collective,
        dtype: DType,
        shape: &[usize],
        on_gpu: GpuTensors,
    ) -> Result<Request> {
        // SAFETY: the tests keep the memory until the request completes.
        self.group.submit([unsafe { collective.gpu_tensor(dtype, shape, on_gpu) }?], Some(Duration::ZERO))
    }

    fn start(&self, collective: Collective, dtype: DType, shape: &[usize], bytes: &[u8]) -> Started {
        let (card, (sender, output)) = (self.card, mpsc::channel());
        let input = (!bytes.is_empty()).then(|| Memory::on(card, bytes));
        let allocate = move |shape: &[usize]| match shape.iter().product::<usize>() * dtype.size() {
            0 => ptr::null_mut(),
            len => {
                let memory = Memory::on(card, &vec![0xAA; len]);
                let address = memory.segment().data;
                sender.send(memory).unwrap();
                address
            }
        };
        let on_gpu = tensors(
            input.as_ref().map_or(NOWHERE, Memory::segment),
            GpuOutput::Allocated(Box::new(allocate)),
        );
        let on_gpu = GpuTensors { owner: Some(Box::new(input)), ..on_gpu };
        Started { request: self.submit(collective, dtype, shape, on_gpu).unwrap(), output }
    }

    fn start_sum(&self, name: &str, value: i32) -> Started {
        self.start(Collective::new(name, SUM), DType::I32, &[1], &value.to_ne_bytes())
    }

    fn sum(&self, name: &str, value: i32) -> Result<i32> {
        self.start_sum(name, value).total()
    }
}

impl Started {
    fn wait(self) -> Result<(Outcome, Vec<u8>)> {
        assert!(self.request.wait(Some(TIMEOUT)), "the collective hangs");
        Ok((self.request.take(0)?, self.output.try_recv().map(|memory| memory.bytes()).unwrap_or_default()))
    }

    fn total(self) -> Result<i32> {
        Ok(i32::from_ne_bytes(self.wait()?.1.try_into().unwrap()))
    }
}

fn assert_sums(ranks: &[Rank]) {
    assert_eq!(on_all(ranks, |rank| rank.sum("a", 1).unwrap()), vec![ranks.len() as i32; ranks.len()]);
}

/// Small powers of two, whose sums and products are exact in every type.
fn elements(dtype: DType, len: usize, rank: usize) -> Vec<u8> {
    let element = |power: usize| match dtype {
        DType::Bool => vec![power as u8 % 2],
        DType::F16 => (0x3C00 + 0x400 * power as u16).to_ne_bytes().to_vec(),
        DType::BF16 => (0x3F80 + 0x80 * power as u16).to_ne_bytes().to_vec(),
        DType::F32 | DType::C64 => ((1 << power) as f32).to_ne_bytes().repeat(dtype.size() / 4),
        DType::F64 | DType::C128 => f64::from(1 << power).to_ne_bytes().repeat(dtype.size() / 8),
        _ => (-(1i64 << power) + 2).to_le_bytes()[..dtype.size()].to_vec(),
    };
    let choices = [0, 1, 2].map(element);
    (0..len).flat_map(|index| &choices[(index + index / 7 * rank + index / 1009) % 3]).copied().collect()
}

/// Runs it in host memory, and then on the GPU if `is_on_gpu`, and compares every byte.
fn compare(rank: &Rank, is_on_gpu: bool, operation: &Operation, dtype: DType, shape: &[usize]) {
    let bytes = elements(dtype, shape.iter().product(), rank.group.rank());
    let on_host =
        || rank.group.run(Collective::new("x", operation.clone()).tensor(dtype, shape, bytes.clone()));
    let expected = on_host().map(|it| (it.data.to_vec(), it.shape, it.counts));
    let found = match is_on_gpu {
        true => rank.start(Collective::new("x", operation.clone()), dtype, shape, &bytes).wait(),
        false => on_host().map(|it| (it.data.to_vec(), it)).map(|(bytes, it)| (it, bytes)),
    };
    assert!(
        found.map(|(it, bytes)| (bytes, it.shape, it.counts)) == expected,
        "{operation} of {dtype}{shape:?}"
    );
}

fn compare_all_operations(ranks: &[Rank], is_on_gpu: impl Fn(usize) -> bool + Sync) {
    on_all(ranks, |rank| {
        let (own, size) = (rank.group.rank(), rank.group.size());
        let splits: Vec<_> = (0..size).map(|to| ((own + 2 * to) % 3) as i64).collect();
        let scatter = Operation::ReduceScatter(Reduction::Sum);
        let last = Some(size as i64 - 1).filter(|&root| root == own as i64);
        for (operation, shape) in [
            (SUM, vec![]),
            (SUM, vec![0, 3]),
            (SUM, vec![2_200_001]),
            (scatter.clone(), vec![2 * size, 3]),
            (scatter.clone(), vec![2 * size + 1, 3]),
            (scatter, vec![1, 5]),
            (Operation::Broadcast { root: last }, vec![1_100_000]),
            (Operation::Broadcast { root: Some(9) }, vec![1]),
            (Operation::AllGather, vec![3, 2]),
            (Operation::AllGather, vec![own, 2]),
            (Operation::AllGather, vec![0, 2]),
            (Operation::AllToAll { splits: None }, vec![2 * size, 3]),
            (
                Operation::AllToAll { splits: Some(splits.clone()) },
                vec![splits.iter().sum::<i64>() as usize, 3],
            ),
        ] {
            compare(rank, is_on_gpu(own), &operation, DType::F32, &shape);
        }
    });
}

fn assert_nothing_is_left(ranks: Vec<Rank>) {
    on_all(&ranks, |rank| rank.group.leave());
    assert_eq!(["communicators", "streams", "events"].map(|name| count(name, 0)), [0; 3]);
}
