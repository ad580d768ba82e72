//! When a tensor is refused, or is staged in place of using NCCL.

use super::*;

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
        assert!(too_long.wait(Some(TIMEOUT)));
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
