//! Every path gives the same bytes as a collective in host memory.

use super::*;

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
fn staging_holds_a_few_chunks_of_a_large_tensor_and_overlaps_them() {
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
