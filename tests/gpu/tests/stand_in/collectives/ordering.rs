//! When a collective is launched, and in which order.

use super::*;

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
                assert!(request.wait(Some(TIMEOUT)) && request.take(0).is_ok());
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
