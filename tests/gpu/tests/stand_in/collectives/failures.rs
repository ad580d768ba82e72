//! A rank, a kernel or a GPU that fails during a collective.

use super::*;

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
            assert!(request.wait(Some(TIMEOUT)));
            assert!(request.take(0).unwrap_err().message.contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
        }
    });
}
