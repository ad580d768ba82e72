//! Collectives on GPU memory, over the stand-in for NCCL and staged. The ranks are threads.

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
use tfwire_gpu_checks::{Card, PATIENCE, Variables, alone, count, eventually, first_gpu, last_gpu};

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
        assert!(self.request.wait(Some(PATIENCE)), "the collective hangs");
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

#[test]
fn nccl_gives_what_the_host_does() {
    alone(|| {
        let ranks = ranks(&[&[][..]; 3]);
        compare_all_operations(&ranks, |_| true);
        assert_eq!(stats().gpu_path, Some((GpuPath::Nccl, "NCCL 2.30.7".into())));
        assert_eq!(
            (stats().gpu_bytes_staged, count("pinned bytes", 0), count("communicators", 0)),
            (0, 0, 3)
        );
        assert!(stats().gpu_bytes_direct > 3 * 13_000_000);
        assert_nothing_is_left(ranks);
    });
}

#[test]
fn every_type_and_reduction_gives_what_the_host_does() {
    alone(|| {
        use Reduction::*;
        on_all(&ranks(&[&[][..]; 4]), |rank| {
            for (&dtype, how) in
                DType::ALL.iter().flat_map(|it| [Sum, Average, Min, Max, Product].map(|how| (it, how)))
            {
                compare(rank, true, &Operation::AllReduce(how), dtype, &[33]);
            }
        });
        assert!(stats().gpu_bytes_direct > 0 && stats().gpu_bytes_staged > 0);
    });
}

#[test]
fn staging_is_pinned_and_gives_what_the_host_does() {
    alone(|| {
        let ranks = ranks(&[&[], &[STAGED], &[]]);
        compare_all_operations(&ranks, |_| true);
        let why = "at rank 1, TFWIRE_GPU_COLLECTIVES is staged";
        assert_eq!(stats().gpu_path, Some((GpuPath::Staged, why.into())));
        assert_eq!(
            (stats().gpu_bytes_direct, count("pageable bytes", 0), count("NCCL's calls", 0)),
            (0, 0, 0)
        );
        assert_nothing_is_left(ranks);
    });
}

#[test]
fn staging_holds_a_few_pieces_of_a_large_tensor_and_overlaps_them() {
    alone(|| {
        let (ranks, len) = (ranks(&[&[STAGED][..]; 2]), 80 << 20);
        assert_sums(&ranks);
        count("most copies at once", -count("most copies at once", 0));
        on_all(&ranks, |rank| {
            let started = rank.start(Collective::new("x", SUM), DType::U8, &[len], &vec![3; len]);
            assert!(started.wait().unwrap().1 == vec![6; len]);
        });
        assert!(count("pins", 0) <= 2 * 10, "{} buffers of 4 MiB", count("pins", 0));
        assert!(count("most copies at once", 0) > 2);
    });
}

#[test]
fn ranks_with_tensors_in_host_memory_take_part() {
    alone(|| {
        compare_all_operations(&ranks(&[&[][..]; 3]), |rank| rank != 1);
        assert_eq!((count("communicators", 0), stats().gpu_bytes_direct), (0, 0));
    });
}

#[test]
fn a_rank_that_is_alone_copies_within_its_gpu() {
    alone(|| {
        compare_all_operations(&ranks(&[&[]]), |_| true);
        assert_eq!((count("communicators", 0), count("pinned bytes", 0)), (0, 0));
    });
}

#[test]
fn ranks_that_start_in_different_orders_launch_in_one() {
    alone(|| {
        let ranks = ranks(&[&[][..]; 4]);
        on_all(&ranks, |rank| {
            let own = rank.group.rank();
            // Their sizes differ, so the stand-in sees any other order.
            let start = |len: usize| {
                (len, rank.start(Collective::new(format!("{len}"), SUM), DType::U8, &[len], &vec![1; len]))
            };
            let started: Vec<_> =
                (0..31).map(|index| start(1 + (index * (2 * own + 1) + own) % 31)).collect();
            started.into_iter().for_each(|(len, it)| assert_eq!(it.wait().unwrap().1, vec![4; len]));
        });
        assert_eq!(count("NCCL's calls", 0), 4 * 32);
        assert!(count("NCCL's launches", 0) < 4 * 16, "those that are ready share a launch");
    });
}

#[test]
fn nothing_is_touched_before_the_callers_stream_has_got_there() {
    alone(|| {
        for settings in [&[][..], &[STAGED]] {
            let ranks = ranks(&[settings; 3]);
            on_all(&ranks, |rank| {
                let [value, tensor] = [[5; 4], [0; 4]].map(|bytes| Memory::on(rank.card, &bytes));
                let stream = GpuStream::new(Allocation::of(tensor.segment()).unwrap().gpu).unwrap();
                // SAFETY: the callback calls nothing, and the memory and the stream outlive the request.
                let stream_handle = unsafe {
                    unsafe extern "C" fn compute(
                        _: sys::CUstream,
                        _: sys::CUresult,
                        _: *mut std::ffi::c_void,
                    ) {
                        thread::sleep(Duration::from_millis(300));
                    }
                    let handle = stream.handle();
                    rank.card
                        .run(|| [sys::cuStreamAddCallback(handle.cast(), Some(compute), ptr::null_mut(), 0)]);
                    stream.copy(value.segment(), tensor.segment()).unwrap();
                    ForeignStream::new(handle)
                };
                let in_place = tensors(tensor.segment(), GpuOutput::Memory(tensor.segment()));
                let on_gpu = GpuTensors { stream: stream_handle, ..in_place };
                let request = rank.submit(Collective::new("x", SUM), DType::U8, &[4], on_gpu).unwrap();
                assert!(request.wait(Some(PATIENCE)) && request.take(0).is_ok());
                assert_eq!(tensor.bytes(), [15; 4]);
            });
        }
    });
}

#[test]
fn the_others_go_on_while_a_rank_has_joined() {
    alone(|| {
        let ranks = ranks(&[&[][..]; 3]);
        assert_sums(&ranks);
        on_all(&ranks, |rank| {
            if rank.group.rank() != 1 {
                assert_eq!(rank.sum("a", 1), Ok(2));
            }
            rank.group.run(Collective::new("join", Operation::Join)).unwrap();
        });
        let launches = count("NCCL's launches", 0);
        assert_sums(&ranks);
        assert_eq!(count("NCCL's launches", 0), launches + 3);
    });
}

#[test]
fn a_mismatch_or_a_cancel_launches_nothing() {
    alone(|| {
        let ranks = ranks(&[&[][..]; 3]);
        on_all(&ranks, |rank| {
            let len = 1 + rank.group.rank() / 2;
            let error =
                rank.start(Collective::new("x", SUM), DType::U8, &[len], &vec![1; len]).wait().unwrap_err();
            assert!(
                error
                    .message
                    .ends_with("uint8[1] on rank 0 and rank 1; allreduce (sum) of uint8[2] on rank 2")
            );
        });
        let lonely = ranks[1].start_sum("y", 1);
        lonely.request.cancel();
        assert_eq!(lonely.total().unwrap_err().code, Code::Cancelled);
        assert_eq!(count("NCCL's calls", 0), 0);
        assert_sums(&ranks);
    });
}

#[test]
fn wrong_memory_is_refused_at_its_rank_alone() {
    alone(|| {
        let ranks = ranks(&[&[][..]; 3]);
        assert_sums(&ranks);
        let [here, there] = [first_gpu(), last_gpu()].map(|card| Memory::on(card, &[1; 64]));
        let (part, on_host) = (|at| here.segment().slice(at, 4), Memory::zeroed(4));
        let submit = |input, output| {
            ranks[0].submit(
                Collective::new("x", SUM),
                DType::I32,
                &[1],
                tensors(input, GpuOutput::Memory(output)),
            )
        };
        for (input, output, complaint) in [
            (
                Segment { kind: MemoryKind::Cuda, ..on_host.segment() },
                part(0),
                "its input: no allocation on a GPU",
            ),
            (part(0), there.segment().slice(0, 4), "on different GPUs"),
            (part(0), part(2), "overlaps its input"),
            (part(0), part(9), "its output is not aligned"),
            (here.segment().slice(0, 8), part(16), "has 8 bytes and not 4"),
        ] {
            let error = submit(input, output).err().unwrap();
            assert!(error.code == Code::InvalidArgument && error.message.contains(complaint), "{error}");
        }
        let too_long = submit(part(0), here.segment().slice(8, 8)).unwrap();
        assert_eq!(on_all(&ranks[1..], |rank| rank.sum("x", 0)), [Ok(0x0101_0101), Ok(0x0101_0101)]);
        assert!(too_long.wait(Some(PATIENCE)));
        assert!(too_long.take(0).unwrap_err().message.ends_with("has 4 bytes, and the output given has 8"));
        assert_eq!(here.bytes(), [1; 64]);
    });
}

#[test]
fn a_tensor_on_a_second_gpu_is_staged() {
    alone(|| {
        let mut ranks = ranks(&[&[][..]; 3]);
        assert_sums(&ranks);
        ranks[2].card = last_gpu();
        assert_sums(&ranks);
        assert_eq!((stats().gpu_bytes_direct, stats().gpu_bytes_staged), (12, 12));
    });
}

#[test]
fn a_group_stages_unless_nccl_has_proved_itself_at_every_rank() {
    alone(|| {
        for (switch, settings, why) in [
            ("", ("TFWIRE_NCCL_LIBRARY", "/nowhere.so"), "at rank 2, cannot open TFWIRE_NCCL_LIBRARY: "),
            ("", ("TFWIRE_NCCL_LIBRARY", "libm.so.6"), "at rank 2, NCCL lacks a function: "),
            (
                "NCCL fails to start",
                ("", ""),
                "at rank 2, NCCL failed in communicating: unhandled system error",
            ),
            (
                "NCCL is firewalled",
                ("TFWIRE_NCCL_TIMEOUT", "100ms"),
                "at rank 2, NCCL took more than 100ms for conn",
            ),
            ("NCCL hangs", ("TFWIRE_NCCL_TIMEOUT", "700ms"), "at rank 2, NCCL took more than 700ms for"),
            ("NCCL is wrong", ("", ""), "at rank 2, NCCL's first all-reduce differs from the host's"),
        ] {
            count(switch, 3);
            let ranks = ranks(&[&[], &[], &[settings]]);
            assert_sums(&ranks);
            let (path, found) = stats().gpu_path.unwrap();
            assert!(path == GpuPath::Staged && found.starts_with(why), "{found}");
            assert_eq!((count("communicators", 0), stats().gpu_bytes_direct), (0, 0));
            count(switch, -3);
        }
    });
}

#[test]
fn a_rank_that_insists_on_nccl_has_all_fail_without_it() {
    alone(|| {
        let ranks = ranks(&[&[("TFWIRE_GPU_COLLECTIVES", "nccl")], &[], &[STAGED]]);
        for result in on_all(&ranks, |rank| rank.sum("a", 1)) {
            let error = result.unwrap_err();
            assert!(
                error.code == Code::FailedPrecondition && error.message.contains("cannot use NCCL"),
                "{error}"
            );
        }
        on_all(&ranks, |rank| rank.group.run(Collective::new("host", Operation::Barrier)).unwrap());
    });
}

/// Three ranks that are in a kernel which rank 2 holds up.
fn stuck(settings: Variables<'_>) -> (Vec<Rank>, Vec<Started>) {
    let ranks = ranks(&[settings; 3]);
    assert_sums(&ranks);
    let kernels = count("NCCL's kernels", 0);
    count("NCCL hangs", 3);
    let started = ranks.iter().map(|rank| rank.start_sum("stuck", 1)).collect();
    eventually(|| count("NCCL's kernels", 0) == kernels + 3);
    (ranks, started)
}

#[test]
fn a_lost_rank_aborts_the_kernels_and_a_new_group_goes_on() {
    alone(|| {
        let (ranks, started) = stuck(&[]);
        ranks[2].node.directory().endpoint().close();
        for started in started.into_iter().take(2) {
            let error = started.total().unwrap_err();
            let is_named = error.message.starts_with("allreduce (sum) \"stuck\" failed: ")
                && error.message.contains("rank 2");
            assert!(error.code == Code::Unavailable && is_named, "{error}");
        }
        eventually(|| count("communicators", 0) == 0);
        let direct = stats().gpu_bytes_direct;
        let survivors = form(&[ranks[0].node.clone(), ranks[1].node.clone()], "second");
        assert_sums(&survivors);
        assert_eq!((count("communicators", 0), stats().gpu_bytes_direct), (2, direct + 8));
    });
}

#[test]
fn a_kernel_that_never_ends_has_a_deadline() {
    alone(|| {
        let (_ranks, started) = stuck(&[("TFWIRE_STALL_TIMEOUT", "1s")]);
        for started in started {
            let error = started.total().unwrap_err();
            assert!(error.code == Code::DeadlineExceeded && error.message.contains("s for NCCL"), "{error}");
        }
        eventually(|| count("communicators", 0) == 0);
    });
}

#[test]
fn an_error_of_nccl_at_one_rank_is_named_at_all() {
    alone(|| {
        let ranks = ranks(&[&[][..]; 3]);
        assert_sums(&ranks);
        count("NCCL's network fails", 2);
        for result in on_all(&ranks, |rank| rank.sum("a", 1)) {
            let error = result.unwrap_err();
            assert!(error.message.contains("at rank 1, NCCL failed in communicating: unhandled"), "{error}");
        }
        assert_nothing_is_left(ranks);
    });
}

#[test]
fn a_gpu_that_fails_while_staging_ends_the_group() {
    alone(|| {
        let ranks = ranks(&[&[STAGED][..]; 2]);
        assert_sums(&ranks);
        let memory: Vec<_> = ranks.iter().map(|rank| rank.card.store(&[1; 4])).collect();
        let start = |(rank, &memory): (&Rank, &Segment)| {
            rank.submit(
                Collective::new("x", SUM),
                DType::I32,
                &[1],
                tensors(memory, GpuOutput::Memory(memory)),
            )
        };
        count("hold", 1);
        let requests: Vec<_> = ranks.iter().zip(&memory).map(start).map(Result::unwrap).collect();
        count("fault", 1);
        for request in requests {
            assert!(request.wait(Some(PATIENCE)));
            assert!(request.take(0).unwrap_err().message.contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
        }
    });
}
