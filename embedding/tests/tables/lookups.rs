use std::collections::BTreeMap;

use bytemuck::cast_slice;
use tfwire::{Code, Pool};
use tfwire_embedding::*;

use crate::harness::{alone, constant, dynamic, on_ranks, read};

const ROWS: usize = 5000;
const DIMENSION: usize = 67;
const RANDOM: Initializer = Initializer { distribution: Distribution::Normal, seed: 1 };

struct Given {
    ids: Vec<i64>,
    splits: Vec<i64>,
    weights: Vec<f32>,
    upstream: Vec<f32>,
}

/// Odd ranks repeat a few ids, and so ask for rows where even ones ask for sums.
fn given(rank: usize) -> Given {
    let (mut random, mut splits) = (fastrand::Rng::with_seed(rank as u64), vec![0]);
    (0..1500 + 200 * rank).for_each(|at| splits.push(splits[at] + random.i64(0..7)));
    let (len, distinct) = (splits[splits.len() - 1], if rank % 2 == 1 { 30 } else { ROWS as i64 });
    Given {
        ids: (0..len).map(|_| random.i64(0..distinct)).collect(),
        weights: (0..len).map(|_| 0.5 + random.f32()).collect(),
        upstream: (0..(splits.len() - 1) * DIMENSION).map(|_| random.f32() - 0.5).collect(),
        splits,
    }
}

/// Each id's sample and share in a weighted mean.
fn terms(given: &Given) -> impl Iterator<Item = (usize, i64, f32)> {
    given.splits.windows(2).enumerate().flat_map(move |(sample, ends)| {
        let entries = ends[0] as usize..ends[1] as usize;
        let total: f32 = given.weights[entries.clone()].iter().sum();
        entries.map(move |at| (sample, given.ids[at], given.weights[at] / total))
    })
}

fn add_scaled(sum: &mut [f32], scale: f32, row: &[f32]) {
    sum[..DIMENSION].iter_mut().zip(row).for_each(|(sum, value)| *sum += scale * value);
}

fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4));
}

/// At each rank, for a static and a dynamic table: the vectors, and the gradient by id.
type Step = Vec<(Vec<f32>, BTreeMap<i64, Vec<f32>>)>;

fn step(size: usize, threads: usize, placement: Placement) -> Vec<Step> {
    on_ranks(size, threads, |exchange, place| {
        let workers = Workers::new(threads).unwrap();
        let shard = RANDOM.shard([ROWS, DIMENSION], placement, place, &Pool::new(0), &workers).unwrap();
        let Given { ids, splits, weights, upstream } = given(place.rank);
        let (samples, weights) = (Samples::Splits(&splits), Some(&weights[..]));
        let batch = Batch { ids: &ids, samples, weights, combiner: Combiner::Mean };
        let kinds = [
            Rows::Static { count: ROWS, shard: cast_slice(&shard) },
            Rows::Dynamic(dynamic(DIMENSION, RANDOM, Some(99))),
        ];
        let lookups = kinds.map(|rows| (Table { name: "t", dimension: DIMENSION, placement, rows }, batch));
        let found = exchange.lookup(&lookups).unwrap();
        let gradients = exchange.gradient(&found.trace, &[&upstream, &upstream]).unwrap();
        let of_table = |at: usize| {
            let Gradient { indices, values } = &gradients[at];
            let is_mapped = at == 0 && placement == Placement::Distributed;
            let id = |&index: &i64| if is_mapped { index * size as i64 + place.rank as i64 } else { index };
            let rows = cast_slice(values).chunks(DIMENSION).map(<[f32]>::to_vec);
            let by_id: BTreeMap<_, _> = indices.iter().map(id).zip(rows).collect();
            assert_eq!(by_id.len(), indices.len());
            (cast_slice(&found.vectors[at]).to_vec(), by_id)
        };
        vec![of_table(0), of_table(1)]
    })
}

#[test]
fn lookups_and_gradients_are_those_of_a_whole_table_with_any_threads() {
    let whole = read(&dynamic(DIMENSION, RANDOM, None), &(0..ROWS as i64).collect::<Vec<_>>());
    for (size, placement) in
        [(1, Placement::Distributed), (4, Placement::Distributed), (3, Placement::Localized(1))]
    {
        let (found, mut gradient) = (step(size, 1, placement), BTreeMap::new());
        assert!(found == step(size, 3, placement), "the bits depend on the threads");
        for (rank, tables) in found.iter().enumerate() {
            let given = given(rank);
            let mut vectors = vec![0.0; given.upstream.len()];
            for (sample, id, share) in terms(&given) {
                add_scaled(&mut vectors[sample * DIMENSION..], share, &whole[id as usize * DIMENSION..]);
                let row = gradient.entry(id).or_insert_with(|| vec![0.0; DIMENSION]);
                add_scaled(row, share, &given.upstream[sample * DIMENSION..]);
            }
            tables.iter().for_each(|table| assert_close(&table.0, &vectors));
        }
        for table in 0..2 {
            assert_eq!(found.iter().map(|rank| rank[table].1.len()).sum::<usize>(), gradient.len());
            found
                .iter()
                .flat_map(|rank| &rank[table].1)
                .for_each(|(id, row)| assert_close(row, &gradient[id]));
        }
    }
}

#[test]
fn a_bad_batch_at_one_rank_fails_all_and_the_next_lookup_works() {
    let coordinates = |count, pairs| Samples::Coordinates { count, pairs };
    let cases = [
        (Samples::Splits(&[]), "row splits"),
        (Samples::Splits(&[1, 2]), "row splits"),
        (Samples::Splits(&[0, 3, 2]), "row splits"),
        (Samples::Splits(&[0, 1]), "row splits"),
        (coordinates(2, &[0, 0]), "2 coordinates for 2 ids"),
        (coordinates(2, &[0, 0, 2, 0]), "sample 2, of a batch of 2"),
        (coordinates(2, &[-1, 0, 0, 0]), "sample -1"),
        (coordinates(usize::MAX, &[0, 0, 0, 1]), "too many"),
    ];
    on_ranks(2, 1, |exchange, place| {
        let rows = Rows::Static { count: 2, shard: &[place.rank as f32 + 1.0][..] };
        let table = Table { name: "t", dimension: 1, placement: Placement::Distributed, rows };
        let look_up = |samples| {
            exchange.lookup(&[(
                table.clone(),
                Batch { ids: &[0, 1], samples, weights: None, combiner: Combiner::Sum },
            )])
        };
        let good = coordinates(3, &[1, 0, 1, 7]);
        for (bad, words) in cases {
            let error = look_up(if place.rank == 1 { bad } else { good }).err().unwrap();
            assert!(error.code == Code::InvalidArgument && error.message.contains(words), "{error}");
        }
        let found = look_up(good).unwrap();
        assert_eq!(cast_slice::<_, f32>(&found.vectors[0]), [0.0, 3.0, 0.0]);
        let error = exchange.gradient(&found.trace, &[&[0.0; 3][place.rank..]]).err().unwrap();
        assert!(error.message.ends_with("the shapes of the lookup's results (at rank 1)"), "{error}");
    });
}

#[test]
fn a_static_update_adds_repeated_rows_and_refuses_others_whole() {
    let indices: Vec<_> = (0..200_000).map(|it| it % 7).collect();
    let mut shard = [0.0; 7];
    let rows = Rows::Static { count: 7, shard: &mut shard[..] };
    let mut table = Table { name: "t", dimension: 1, placement: Placement::Distributed, rows };
    table.update(Update::Add(-2.0), &indices, &vec![1.0; indices.len()], &Workers::new(3).unwrap()).unwrap();
    for bad in [7, -1] {
        assert!(table.update(Update::Overwrite, &[0, bad], &[0.0; 2], &alone()).is_err());
    }
    assert_eq!(shard, [28572, 28572, 28572, 28571, 28571, 28571, 28571].map(|uses| -2.0 * uses as f32));
}

#[test]
fn a_pooled_gradient_adds_what_the_merged_one_does() {
    on_ranks(3, 2, |exchange, place| {
        let (workers, pool, placement) = (Workers::new(2).unwrap(), Pool::new(0), Placement::Distributed);
        let Given { ids, splits, weights, upstream } = given(place.rank);
        let samples = Samples::Splits(&splits);
        let batch = Batch { ids: &ids, samples, weights: Some(&weights), combiner: Combiner::Mean };
        let mut pooled = vec![0.0; (place.rank..ROWS).step_by(3).len() * DIMENSION];
        let mut merged = pooled.clone();
        fn table<Shard>(placement: Placement, shard: Shard) -> Table<'static, Shard> {
            Table { name: "t", dimension: DIMENSION, placement, rows: Rows::Static { count: ROWS, shard } }
        }
        let found = exchange.lookup(&[(table(placement, &pooled[..]), batch)]).unwrap();
        let bytes = exchange.send_gradient(&found.trace, &[&upstream]).unwrap().remove(0);
        let gradient = || PooledGradient::from_bytes(&bytes).unwrap();
        table(placement, ValuesMut::Float32(&mut pooled))
            .add_gradient(-2.0, gradient(), &pool, &workers)
            .unwrap();
        let Gradient { indices, values } = gradient().merge(&pool, &workers).unwrap();
        table(placement, &mut merged[..])
            .update(Update::Add(-2.0), &indices, cast_slice(&values), &workers)
            .unwrap();
        assert!(merged.iter().any(|&it| it != 0.0));
        assert_close(&pooled, &merged);
        assert!(PooledGradient::from_bytes(&bytes[..bytes.len() - 1]).is_err());
    });
}

#[test]
fn a_new_key_does_not_evict_one_that_its_own_batch_needs() {
    on_ranks(1, 1, |exchange, _| {
        let table = dynamic(1, constant(0.0), Some(2));
        table.update(Update::Insert, &[1, 2], &[10.0, 20.0], &alone()).unwrap();
        let rows = Rows::Dynamic(table);
        let table = Table { name: "t", dimension: 1, placement: Placement::Distributed, rows };
        let batch =
            Batch { ids: &[3, 1], samples: Samples::Splits(&[0, 2]), weights: None, combiner: Combiner::Sum };
        assert_eq!(cast_slice::<_, f32>(&exchange.lookup(&[(table, batch)]).unwrap().vectors[0]), [10.0]);
    });
}
