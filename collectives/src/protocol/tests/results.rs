//! Every operation, by every schedule.

use tfwire::api::Segment;

use super::*;
use crate::schedule::topology::Topology;

/// Numbers of many magnitudes, so that the order of a sum shows.
fn noise(rank: Rank, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..len).map(|_| (random.f32() - 0.5) * (1 << random.u32(..16)) as f32).collect()
}

/// The sum in the order of TensorFlow's ring, or of the topology's two levels.
fn ordered_sum(hosts: &[usize], inputs: &[Vec<f32>]) -> Vec<u32> {
    let (size, len, topology) = (hosts.len(), inputs[0].len(), Topology::new(hosts, true));
    let segment = (len.div_ceil(size) * 4 / 64 + 1) * 16;
    let order = |first: usize| match topology.is_flat() {
        true => (0..size).map(|step| (first + step) % size).collect::<Vec<_>>(),
        false => topology.order((first + size - 1) % size).collect(),
    };
    let orders: Vec<_> = (0..size).map(order).collect();
    let sum = |at: usize| orders[at / segment].iter().map(|&rank| inputs[rank][at]).reduce(|a, b| a + b);
    (0..len).map(|at| sum(at).unwrap().to_bits()).collect()
}

#[test]
fn every_schedule_gives_the_same_bits_in_place_or_not() {
    let mut random = fastrand::Rng::with_seed(1);
    for seed in 0..120 {
        let size = [random.usize(1..6), random.usize(1..40)][random.usize(..2)];
        let hosts = any_hosts(&mut random, size);
        let len = random.usize(..2 << [4, 10, 14, 18][seed % 4]);
        let mut inputs: Vec<_> = (0..size).map(|rank| noise(rank, len)).collect();
        let expected = ordered_sum(&hosts, &inputs);
        let mut simulator = Simulator::new(hosts.clone(), erratic(seed as u64));

        let sum = || Collective::new("w", SUM);
        let outcomes =
            simulator.on_all(|rank| sum().tensor(DType::F32, [len], cast_slice(&inputs[rank]).to_vec())).0;
        assert!(outcomes.iter().all(|it| values::<u32>(it) == expected), "{hosts:?}, {len}");

        let memory: Vec<Segment> = inputs.iter_mut().map(|it| bytemuck::cast_slice_mut(it).into()).collect();
        // SAFETY: the inputs are left alone until all have completed.
        simulator.on_all(|rank| unsafe {
            sum().borrowed_tensor(DType::F32, [len], memory[rank]).into_memory(memory[rank])
        });
        assert!(inputs.iter().all(|it| *cast_slice::<_, u32>(it) == *expected), "{hosts:?}, {len}, in place");
        simulator.assert_at_rest();
    }
}

#[test]
fn the_other_operations_are_right_in_any_topology_at_any_size() {
    let mut random = fastrand::Rng::with_seed(2);
    for seed in 0..120 {
        let size = [random.usize(1..6), random.usize(1..40)][random.usize(..2)];
        let (hosts, len) = (any_hosts(&mut random, size), random.usize(..2 << [2, 8, 13, 17][seed % 4]));
        let (root, context) = (random.usize(..size), format!("{hosts:?}, {len}"));
        let ints = |rank: Rank, len: usize| Vec::from_iter((0..len as i32).map(|it| it * 64 + rank as i32));
        let mut simulator = Simulator::new(hosts, erratic(seed as u64));

        let claim =
            |rank| Operation::Broadcast { root: (rank == root || rank % 2 == 0).then_some(root as i64) };
        let outcomes = simulator.on_all(|rank| of_ints("w", claim(rank), &ints(rank, len))).0;
        assert!(outcomes.iter().all(|it| values::<i32>(it) == ints(root, len)), "{context}");

        let rows: Vec<_> = (0..size).map(|rank| len * (rank % 3) / size).collect();
        let all: Vec<_> = (0..size).flat_map(|rank| ints(rank, rows[rank])).collect();
        let outcomes = simulator.on_all(|rank| of_ints("w", Operation::AllGather, &ints(rank, rows[rank]))).0;
        assert!(outcomes.iter().all(|it| values::<i32>(it) == all && it.counts == rows), "{context}");

        // With few long rows, some ranks get none.
        let rows = [len, random.usize(1..4)][seed / 4 % 2];
        let (row_len, greatest) = (len / rows.max(1), Operation::ReduceScatter(Reduction::Max));
        let tensor = |rank| cast_slice(&ints(rank, rows * row_len)).to_vec();
        let outcomes = simulator
            .on_all(|rank| {
                Collective::new("w", greatest.clone()).tensor(DType::I32, [rows, row_len], tensor(rank))
            })
            .0;
        assert!(outcomes.iter().flat_map(values::<i32>).eq(ints(size - 1, rows * row_len)), "{context}");

        let splits = |from: Rank| Vec::from_iter((0..size).map(|to| len / size * ((from + to) % 3)));
        let deal = |rank| {
            let operation =
                Operation::AllToAll { splits: Some(splits(rank).iter().map(|&it| it as i64).collect()) };
            of_ints("w", operation, &ints(rank, splits(rank).iter().sum()))
        };
        for (rank, outcome) in simulator.on_all(deal).0.iter().enumerate() {
            let block = |from: Rank| {
                let start: usize = splits(from)[..rank].iter().sum();
                (start..start + splits(from)[rank]).map(move |it| it as i32 * 64 + from as i32)
            };
            assert!(values::<i32>(outcome).into_iter().eq((0..size).flat_map(block)), "{context}");
            assert_eq!(outcome.counts, splits(rank));
        }
        simulator.assert_at_rest();
    }
}

#[test]
fn no_rank_completes_or_writes_its_output_before_the_last_has_started() {
    use Operation::*;
    let operations = [
        SUM,
        ReduceScatter(Reduction::Sum),
        AllGather,
        Broadcast { root: Some(0) },
        AllToAll { splits: None },
        Barrier,
    ];
    let mut random = fastrand::Rng::with_seed(3);
    for (seed, operation) in operations.iter().cycle().take(90).enumerate() {
        let size = random.usize(2..20);
        let (late, mut simulator) =
            (random.usize(..size), Simulator::new(any_hosts(&mut random, size), erratic(seed as u64)));
        let rows = if matches!(operation, AllToAll { .. }) { size } else { random.usize(..4) };
        let shape = [rows, [1, 1000, 100_000][seed / 6 % 3]];
        let mut tensors = vec![vec![1u8; shape[0] * shape[1]]; size];
        let in_place = |tensor: &mut Vec<u8>| {
            let memory = tensor.as_mut_slice().into();
            // SAFETY: the tensors outlive the collectives, and are only read meanwhile.
            unsafe {
                Collective::new("w", operation.clone())
                    .borrowed_tensor(DType::U8, shape, memory)
                    .into_memory(memory)
            }
        };
        let early = tensors.iter_mut().enumerate().filter(|(rank, _)| *rank != late);
        let ids: Vec<_> =
            early.map(|(rank, tensor)| (rank, simulator.start(rank, in_place(tensor)))).collect();
        simulator.run_for(Duration::from_secs(1));
        assert!(ids.iter().all(|&(rank, id)| simulator.take(rank, id).is_none()), "{operation}");
        assert!(tensors.iter().flatten().all(|&byte| byte == 1));
        simulator.start(late, in_place(&mut tensors[late]));
        simulator.run();
        simulator.assert_at_rest();
    }
}
