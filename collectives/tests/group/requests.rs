use std::sync::mpsc;
use std::time::Duration;

use bytemuck::cast_slice_mut;
use tfwire::Code;
use tfwire::api::Segment;
use tfwire_collectives::{Collective, DType, Operation};

use crate::harness::{SUM, assert_usable, of_ints, on_all, ranks, start, values};

const BRIEFLY: Option<Duration> = Some(Duration::from_millis(20));

fn segment(values: &mut [i32]) -> Segment {
    cast_slice_mut::<_, u8>(values).into()
}

/// # Safety
/// Both are left alone until it completes.
unsafe fn between(operation: Operation, input: Segment, output: Segment) -> Collective {
    // SAFETY: by the caller.
    unsafe {
        Collective::new("w", operation)
            .borrowed_tensor(DType::I32, [input.len / 4], input)
            .into_memory(output)
    }
}

#[test]
fn the_output_may_be_the_input_or_overlap_it_in_any_way() {
    for (transport, hosts) in [("shm", "aa"), ("shm", "aaa"), ("tcp", "ab"), ("tcp", "aabb")] {
        let (ranks, size) = (ranks(transport, hosts, &[]), hosts.len());
        on_all(&ranks, |group| {
            for (len, shift) in
                [1, 5000, 600_000].into_iter().flat_map(|len| [(len, 0), (len, 1), (len, len)])
            {
                let mut memory: Vec<_> = (0..(len + shift) as i32).collect();
                let whole = segment(&mut memory);
                // SAFETY: it waits.
                let sum = unsafe { between(SUM, whole.slice(0, 4 * len), whole.slice(4 * shift, 4 * len)) };
                assert!(group.run(sum).unwrap().data.is_empty());
                assert!(memory[shift..].iter().copied().eq((0..len as i32).map(|it| it * size as i32)));

                let mut memory = vec![group.rank() as i32; len * size];
                let whole = segment(&mut memory);
                // SAFETY: as above.
                group.run(unsafe { between(Operation::AllGather, whole.slice(0, 4 * len), whole) }).unwrap();
                assert!(memory.iter().copied().eq((0..len * size).map(|at| (at / len) as i32)));
            }
        });
    }
}

#[test]
fn an_output_of_the_wrong_size_fails_at_its_own_rank_alone() {
    let ranks = ranks("shm", "aa", &[]);
    let results = on_all(&ranks, |group| {
        let (mut input, mut output) = ([7], vec![0; 2 + group.rank()]);
        // SAFETY: it waits.
        let result =
            group.run(unsafe { between(Operation::AllGather, segment(&mut input), segment(&mut output)) });
        (result.map(drop).map_err(|error| error.message), output)
    });
    assert_eq!(results[0], (Ok(()), vec![7, 7]));
    assert!(
        results[1].0.as_ref().unwrap_err().ends_with("int32[2], has 8 bytes, and the output given has 12")
    );
    assert_usable(&ranks);
}

#[test]
fn a_request_goes_on_without_its_caller_and_can_be_waited_for_again() {
    for (transport, len) in [("shm", 1), ("shm", 1 << 20), ("tcp", 1), ("tcp", 1 << 20)] {
        let ranks = ranks(transport, "aa", &[]);
        assert_usable(&ranks);
        let ones = || of_ints("w", SUM, &[len], &vec![1; len]);
        let (request, (sender, notified)) =
            (ranks[1].group.submit([ones()], BRIEFLY).unwrap(), mpsc::channel());
        assert!(!request.is_complete() && !request.wait(BRIEFLY) && request.take(0).is_err());
        request.on_complete(move || sender.send(()).unwrap());
        ranks[0].group.run(ones()).unwrap();
        notified.recv_timeout(Duration::from_secs(60)).unwrap();
        assert!(request.wait(None) && values::<i32>(&request.take(0).unwrap()) == vec![2; len]);
    }
}

#[test]
fn a_cancelled_collective_in_place_keeps_its_input_and_its_turn_goes_to_the_next() {
    for (transport, len) in [("shm", 1), ("shm", 1 << 20), ("tcp", 1 << 22)] {
        let ranks = ranks(transport, "aaa", &[]);
        assert_usable(&ranks);
        let waiting = start(&ranks[0].group, of_ints("w", SUM, &[len], &vec![1; len]));
        let mut memory = vec![100; len];
        let whole = segment(&mut memory);
        // SAFETY: it is waited for below.
        let request = ranks[1].group.submit([unsafe { between(SUM, whole, whole) }], BRIEFLY).unwrap();
        request.cancel();
        assert!(request.wait(None) && request.take(0).unwrap_err().code == Code::Cancelled);
        assert!(memory == vec![100; len]);
        on_all(&ranks[1..], |group| group.run(of_ints("w", SUM, &[len], &vec![1; len])).unwrap());
        assert!(values::<i32>(&waiting.wait().unwrap()) == vec![3; len]);
    }
}

#[test]
fn many_threads_of_each_rank_wait_at_once() {
    for transport in ["shm", "tcp"] {
        let ranks = ranks(transport, "aaa", &[]);
        on_all(&ranks, |group| {
            std::thread::scope(|scope| {
                for thread in 0..4 {
                    scope.spawn(move || {
                        for step in 0..300 {
                            let len = [1, 20_000][step as usize % 2];
                            let sum = group.run(of_ints(
                                &thread.to_string(),
                                SUM,
                                &[len],
                                &vec![step + thread; len],
                            ));
                            assert!(values::<i32>(&sum.unwrap()) == vec![3 * (step + thread); len]);
                        }
                    });
                }
            });
        });
    }
}

#[test]
fn a_rank_whose_callback_blocks_is_named_when_a_running_collective_times_out() {
    let ranks = ranks("tcp", "ab", &[("TFWIRE_STALL_TIMEOUT", "500ms")]);
    assert_usable(&ranks);
    let (release, blocked) = mpsc::channel::<()>();
    let large = || of_ints("large", SUM, &[1 << 25], &vec![1; 1 << 25]);
    let (ours, theirs) = (large(), large());
    let _theirs = start(&ranks[1].group, theirs);
    ranks[1].group.start(of_ints("small", SUM, &[], &[1]), move |_| _ = blocked.recv()).unwrap();
    let _small = start(&ranks[0].group, of_ints("small", SUM, &[], &[1]));
    let error = start(&ranks[0].group, ours).wait().unwrap_err();
    drop(release);
    assert!(error.code == Code::DeadlineExceeded && error.message.contains("for rank 1"), "{error}");
}
