use std::sync::mpsc;

use bytemuck::cast_slice;
use tfwire_collectives::{Collective, DType, Group, Operation, Reduction};

use crate::harness::{SUM, assert_usable, of_ints, on_all, ranks, start, values};

/// Direct, the ring, and two levels with equal, unequal and interleaved hosts.
const LAYOUTS: [&str; 8] = ["a", "aa", "aaaaa", "abc", "abcdefg", "aabb", "abbbcc", "ababa"];
/// Rows of three elements: none, fewer than the ranks, the logarithmic algorithms, several chunks.
const ROWS: [usize; 4] = [0, 1, 333, 250_007];

fn ints(rank: usize, rows: usize) -> Vec<i32> {
    (0..rows as i32 * 3).map(|index| index * 8 + rank as i32).collect()
}

fn every_operation(group: &Group, rows: usize) {
    let (rank, size) = (group.rank(), group.size());
    let run = |operation, rows| {
        let outcome = group.run(of_ints("x", operation, &[rows, 3], &ints(rank, rows))).unwrap();
        assert_eq!(outcome.shape, [outcome.data.len() / 12, 3]);
        (values::<i32>(&outcome), outcome.counts)
    };
    let total: Vec<_> =
        ints(0, rows).iter().map(|it| it * size as i32 + (0..size as i32).sum::<i32>()).collect();
    assert!(run(SUM, rows).0 == total);
    assert!(run(Operation::AllReduce(Reduction::Max), rows).0 == ints(size - 1, rows));

    let share_start = |rank: usize| 3 * (rows / size * rank + rank.min(rows % size));
    assert!(
        run(Operation::ReduceScatter(Reduction::Sum), rows).0
            == total[share_start(rank)..share_start(rank + 1)]
    );

    let unequal: Vec<_> = (0..size).map(|rank| rows * (rank % 3) / 2).collect();
    let all = unequal.iter().enumerate().flat_map(|(rank, &rows)| ints(rank, rows)).collect();
    assert!(run(Operation::AllGather, unequal[rank]) == (all, unequal.clone()));

    for root in [0, size / 2, size - 1] {
        assert!(run(Operation::Broadcast { root: Some(root as i64) }, rows).0 == ints(root, rows));
    }

    let splits = |from: usize| (0..size).map(move |to| rows / size * ((from + to) % 3));
    let block = |from| {
        let start: usize = splits(from).take(rank).sum();
        ints(from, splits(from).sum())[start * 3..][..splits(from).nth(rank).unwrap() * 3].to_vec()
    };
    let operation = Operation::AllToAll { splits: Some(splits(rank).map(|rows| rows as i64).collect()) };
    assert!(
        run(operation, splits(rank).sum()) == ((0..size).flat_map(block).collect(), splits(rank).collect())
    );
    group.run(Collective::new("x", Operation::Barrier)).unwrap();
}

#[test]
fn every_operation_is_right_in_every_layout_at_every_size() {
    for (hosts, transport) in LAYOUTS.into_iter().flat_map(|hosts| [(hosts, "shm"), (hosts, "tcp")]) {
        let ranks = ranks(transport, hosts, &[]);
        on_all(&ranks, |group| ROWS.map(|rows| every_operation(group, rows)));
        let carried = ranks.iter().map(|rank| rank.runtime.stats()[transport].bytes_received);
        assert!(hosts.len() == 1 || carried.min() > Some(3_000_000), "{hosts} on {transport}");
    }
}

/// Numbers of many magnitudes, so that the order of a sum shows.
fn noise(rank: usize, len: usize) -> Collective {
    let mut random = fastrand::Rng::with_seed((rank << 32 | len) as u64);
    let numbers: Vec<f32> = (0..len).map(|_| (random.f32() - 0.5) * 1.7f32.powi(random.i32(0..20))).collect();
    let average = Collective::new(len.to_string(), Operation::AllReduce(Reduction::Average));
    average.tensor(DType::F32, [len], cast_slice(&numbers).to_vec())
}

#[test]
fn the_bits_depend_neither_on_the_rank_nor_on_the_order_of_calls() {
    const LENS: [usize; 8] = [1, 17, 100, 1000, 3001, 20_000, 30_001, 300_000];
    let bits = |hosts| {
        let ranks = ranks("shm", hosts, &[]);
        let alone = on_all(&ranks, |group| {
            LENS.map(|len| values::<u32>(&group.run(noise(group.rank(), len)).unwrap()))
        });
        let together = on_all(&ranks, |group| {
            let (sender, results) = mpsc::channel();
            let mut all: Vec<_> =
                LENS.iter().map(|&len| (noise(group.rank(), len), sender.clone())).collect();
            fastrand::Rng::with_seed(group.rank() as u64).shuffle(&mut all);
            let done = |sender: mpsc::Sender<_>| move |result| sender.send(result).unwrap();
            group.start_all(all.into_iter().map(|(it, sender)| (it, done(sender))).collect()).unwrap();
            let mut found = LENS.map(|_| values::<u32>(&results.recv().unwrap().unwrap()));
            found.sort_by_key(Vec::len);
            found
        });
        assert!(alone.iter().chain(&together).all(|found| *found == alone[0]), "{hosts}");
        alone
    };
    assert!(bits("aaaaa") == bits("abcde"));
    assert!(bits("aaaaa") != bits("abbab"), "the numbers do not show the order");
}

#[test]
fn many_tensors_at_once_overflow_the_arena_and_the_credit() {
    for transport in ["shm", "tcp"] {
        let ranks = ranks(transport, "aaa", &[("TFWIRE_WINDOW", "1MiB"), ("TFWIRE_CHECKSUM", "1")]);
        assert_usable(&ranks);
        on_all(&ranks, |group| {
            let mut indices: Vec<i32> = (0..500).collect();
            fastrand::Rng::with_seed(group.rank() as u64).shuffle(&mut indices);
            let len = |index: i32| index as usize * 50;
            let all = indices.iter().map(|&it| of_ints(&it.to_string(), SUM, &[len(it)], &vec![it; len(it)]));
            let request = group.submit(all, None).unwrap();
            for (at, &index) in indices.iter().enumerate() {
                assert!(values::<i32>(&request.take(at).unwrap()) == vec![3 * index; len(index)]);
            }
        });
    }
}

#[test]
fn a_rank_sends_no_more_than_the_ring_must() {
    for hosts in ["aaaaaaaa", "abcdefgh", "aaaabbbb"] {
        let ranks = ranks("shm", hosts, &[]);
        on_all(&ranks, |group| group.run(of_ints("large", SUM, &[1 << 20], &vec![1; 1 << 20])).unwrap());
        let most = ranks.iter().map(|rank| rank.runtime.stats()["shm"].bytes_sent).max().unwrap();
        assert!((most as f64 / f64::from(7 << 20) - 1.0).abs() < 0.01, "{hosts}: {most}");
    }
}

#[test]
fn ranks_that_have_joined_count_as_giving_nothing() {
    let ranks = ranks("shm", "aabb", &[]);
    let outcomes = on_all(&ranks, |group| {
        // Rank 0, the coordinator, is the first to run out.
        for step in 0..group.rank() {
            let (average, active) = (Operation::AllReduce(Reduction::Average), 3 - step as i32);
            for len in [1, 100_000] {
                let found = group.run(of_ints("a", average.clone(), &[len], &vec![4; len])).unwrap();
                assert!(values::<i32>(&found) == vec![active; len]);
            }
            let found = group.run(of_ints("b", Operation::AllGather, &[1], &[group.rank() as i32])).unwrap();
            assert_eq!(values::<i32>(&found), (4 - active..4).collect::<Vec<_>>());
        }
        let joined = start(group, Collective::new("", Operation::Join)).wait().unwrap();
        (values::<i32>(&joined), joined.counts)
    });
    assert_eq!(outcomes, vec![(vec![3], vec![9, 6, 3, 0]); 4]);
}

#[test]
fn every_operation_is_right_over_several_streams_while_helpers_fold() {
    for hosts in ["ab", "abc", "aabb"] {
        let ranks = ranks("tcp", hosts, &[("TFWIRE_TCP_STREAMS", "3"), ("TFWIRE_HELPERS", "3")]);
        (0..3).for_each(|_| _ = on_all(&ranks, |group| every_operation(group, 1_000_003)));
        assert!(ranks.iter().all(|rank| rank.runtime.stats()["tcp"].bytes_received > 12_000_000));
    }
}
