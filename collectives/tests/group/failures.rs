use tfwire::Code;
use tfwire_collectives::{Collective, DType, Group, Operation, Reduction};

use crate::harness::{SUM, assert_usable, of_ints, on_all, ranks, start, values};

fn zeros(operation: Operation, dtype: DType, shape: &[usize]) -> Collective {
    Collective::new("w", operation).tensor(
        dtype,
        shape,
        vec![0; shape.iter().product::<usize>() * dtype.size()],
    )
}

#[test]
fn every_rank_hears_what_is_wrong_and_the_group_goes_on() {
    use {DType::*, Operation::*};
    let from = |root| Broadcast { root: Some(root) };
    let split = |splits: &[i64]| AllToAll { splits: Some(splits.to_vec()) };
    let ranks = ranks("shm", "aaa", &[]);
    #[rustfmt::skip]
    let cases: [((_, _, &[_]), (_, _, &[_]), _); 13] = [
        ((SUM, F32, &[2, 3]), (SUM, F32, &[3, 2]), "of float32[2, 3] on rank 0 and rank 2; allreduce (sum) of float32[3, 2] on rank 1"),
        ((SUM, F32, &[2]), (SUM, I32, &[2]), "of int32[2] on rank 1"),
        ((SUM, F32, &[2]), (AllReduce(Reduction::Max), F32, &[2]), "allreduce (max) of float32[2] on rank 1"),
        ((SUM, F32, &[2]), (AllGather, F32, &[2]), "allgather of float32[2] on rank 1"),
        ((AllGather, F32, &[1, 2]), (AllGather, F32, &[1, 3]), "float32[1, 3] on rank 1"),
        ((AllGather, F32, &[1]), (AllGather, F32, &[]), "float32[] on rank 1"),
        ((AllGather, F32, &[]), (AllGather, F32, &[]), "a scalar has no rows"),
        ((from(0), F32, &[]), (from(1), F32, &[]), "broadcast from rank 1 on rank 1"),
        ((from(-1), F32, &[]), (from(-1), F32, &[]), "its root is -1, but the ranks go from 0 to 2"),
        ((split(&[1, 1, 1]), F32, &[3]), (split(&[2, 2, -1]), F32, &[3]), "rank 1 has the splits [2, 2, -1]"),
        ((split(&[1, 1, 1]), F32, &[3]), (split(&[3]), F32, &[3]), "needs 3 counts that add up to its 3 rows"),
        ((split(&[1, 1, 1]), F32, &[3]), (AllToAll { splits: None }, F32, &[4]), "cannot share them equally"),
        ((SUM, Bool, &[1]), (SUM, Bool, &[1]), "there is no sum of bool"),
    ];
    for (usual, odd, complaint) in cases {
        for error in on_all(&ranks, |group| {
            let (operation, dtype, shape) = if group.rank() == 1 { &odd } else { &usual };
            group.run(zeros(operation.clone(), *dtype, shape)).unwrap_err()
        }) {
            assert!(error.message.contains(complaint) && error.message.contains("\"w\""), "{error}");
        }
        assert_usable(&ranks);
    }
}

#[test]
fn ranks_that_disagree_on_a_name_see_both_and_go_on() {
    let ranks = ranks("shm", "aa", &[("TFWIRE_DEADLOCK_TIMEOUT", "100ms")]);
    for error in
        on_all(&ranks, |group| group.run(of_ints(["a", "b"][group.rank()], SUM, &[], &[1])).unwrap_err())
    {
        assert!(error.message.ends_with(r#""a" on rank 0; "b" on rank 1"#), "{error}");
    }
    assert_usable(&ranks);
}

#[test]
fn a_tensor_of_the_wrong_length_is_refused_at_once() {
    let ranks = ranks("shm", "a", &[]);
    for (shape, complaint) in [
        (&[2][..], "has 4 bytes and not 8"),
        (&[1 << 62, 0, 1 << 62], "too large"),
        (&[1; 255], "the limit is 254"),
    ] {
        assert!(ranks[0].group.run(of_ints("a", SUM, shape, &[1])).unwrap_err().message.contains(complaint));
    }
}

#[test]
fn a_stall_fails_with_the_missing_rank_and_so_does_the_latecomer() {
    let ranks = ranks("shm", "aaa", &[("TFWIRE_STALL_TIMEOUT", "200ms")]);
    let run = |group: &tfwire_collectives::Group| group.run(of_ints("a", SUM, &[], &[1])).unwrap_err();
    for error in on_all(&ranks[..2], run).into_iter().chain(on_all(&ranks[2..], run)) {
        assert!(error.code == Code::DeadlineExceeded && error.message.contains("s for rank 2"), "{error}");
    }
}

#[test]
fn a_cancelled_collective_leaves_no_trace() {
    let ranks = ranks("shm", "aa", &[]);
    for rank in &ranks {
        let started = start(&rank.group, of_ints("a", SUM, &[], &[100]));
        rank.group.cancel(started.0);
        assert_eq!(started.wait().unwrap_err().code, Code::Cancelled);
    }
    assert_usable(&ranks);
}

#[test]
fn a_rank_that_is_lost_at_any_moment_is_named_by_all_and_no_result_is_wrong() {
    let mut random = fastrand::Rng::with_seed(9);
    for (round, hosts) in ["aaaa", "abcd", "aabb"].into_iter().cycle().take(12).enumerate() {
        let (ranks, victim) = (ranks(["shm", "tcp"][round % 2], hosts, &[]), round % 4);
        let (len, delay) = ([1, 400_000][round / 6], random.u64(..30_000));
        assert_usable(&ranks);
        let errors = std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_micros(delay));
                ranks[victim].node.directory().endpoint().close();
            });
            on_all(&ranks, |group| {
                loop {
                    match start(group, of_ints("a", SUM, &[len], &vec![1; len])).wait() {
                        Ok(outcome) => assert!(values::<i32>(&outcome) == vec![4; len]),
                        Err(error) => break error,
                    }
                }
            })
        });
        for (rank, error) in errors.iter().enumerate() {
            if rank == victim && !error.message.contains("lost rank") {
                continue;
            }
            assert!(error.message.contains(&format!("lost rank {victim}")), "{hosts}, {victim}: {error}");
            assert_eq!(error.code, Code::Unavailable);
        }
    }
}

#[test]
fn a_rank_may_close_as_soon_as_its_own_part_is_done() {
    for round in 0..24 {
        let ranks = ranks(["shm", "tcp"][round % 2], "abcd", &[]);
        let (operation, len) = [
            (SUM, 1),
            (SUM, 300_000),
            (Operation::Broadcast { root: Some(0) }, 300_000),
            (Operation::Barrier, 0),
        ][round / 2 % 4]
            .clone();
        on_all(&ranks, |group| {
            start(group, of_ints("a", operation.clone(), &[len], &vec![1; len])).wait().unwrap();
            ranks[group.rank()].node.directory().endpoint().close();
        });
    }
}

#[test]
fn leaving_and_aborting_fail_the_others_with_the_reason() {
    for (rank, is_abort) in [(0, false), (2, false), (0, true), (2, true)] {
        let ranks = ranks("shm", "aaa", &[]);
        let waiting = start(&ranks[1].group, of_ints("a", SUM, &[], &[1]));
        let reason =
            if is_abort { "out of coffee".to_owned() } else { format!("rank {rank} has left the group") };
        match is_abort {
            true => ranks[rank].group.abort(Code::Aborted.because(&reason)),
            false => ranks[rank].group.leave(),
        }
        let later = on_all(&ranks, |group| group.run(of_ints("b", SUM, &[], &[1])).unwrap_err());
        for error in later.into_iter().chain(waiting.wait().err()) {
            assert!(error.message.ends_with(&format!("failed: {reason}")), "{error}");
        }
    }
}

#[test]
fn a_group_takes_no_connection_that_the_other_side_has_closed() {
    let ranks = ranks("tcp", "ab", &[]);
    assert_usable(&ranks);
    for round in 0..40 {
        // Each closes what it has dialed, and the other may not know of that yet.
        for (rank, other) in [(&ranks[0], &ranks[1]), (&ranks[1], &ranks[0])] {
            let ticket = other.node.directory().endpoint().ticket();
            let peer = rank.node.directory().introduce("other", Some(ticket)).unwrap();
            peer.close();
            while peer.failure().is_none() {
                std::thread::yield_now();
            }
        }
        let mut members: Vec<_> = ranks.iter().map(|rank| rank.node.member().clone()).collect();
        members.rotate_left(round % 2);
        let form = |at: usize| Group::form(&ranks[at].node, &round.to_string(), members.clone()).unwrap();
        let groups = [form(0), form(1)];
        for sum in groups.each_ref().map(|group| start(group, of_ints("a", SUM, &[], &[1]))) {
            assert_eq!(values::<i32>(&sum.wait().unwrap()), [2]);
        }
    }
}
