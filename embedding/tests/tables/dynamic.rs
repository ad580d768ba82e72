use std::thread;

use tfwire_embedding::{Update, Workers};

use crate::harness::{alone, constant, dynamic, read};

#[test]
fn a_bounded_table_and_its_slot_behave_like_a_list_in_order_of_use() {
    for capacity in [1, 2, 31, 300] {
        let mut random = fastrand::Rng::with_seed(capacity as u64);
        let table = dynamic(1, constant(0.0), Some(capacity));
        let slot = table.slot(constant(5.0)).unwrap();
        // Each key with its count, oldest first.
        let mut model = Vec::<(i64, f32)>::new();
        for _ in 0..400 {
            let keys: Vec<_> =
                (0..random.usize(..70)).map(|_| random.i64(-20..2 * capacity as i64)).collect();
            let mut use_key = |&key: &i64| {
                let entry = model.iter().position(|it| it.0 == key).map_or((key, 0.0), |at| model.remove(at));
                model.push(entry);
                model.drain(..model.len().saturating_sub(capacity));
                entry.1
            };
            assert_eq!(read(&table, &keys), keys.iter().map(&mut use_key).collect::<Vec<_>>());
            for plane in [&*table, &slot] {
                plane.update(Update::Add(1.0), &keys, &vec![1.0; keys.len()], &alone()).unwrap();
            }
            model.iter_mut().for_each(|it| it.1 += keys.iter().filter(|&&key| key == it.0).count() as f32);
            let (order, sums): (Vec<_>, Vec<_>) = model.iter().map(|it| (it.0, it.1 + 5.0)).unzip();
            assert_eq!(table.keys(), order);
            assert_eq!(read(&slot, &order), sums);
        }
    }
}

#[test]
fn threads_that_insert_and_add_at_once_lose_nothing() {
    let (table, workers) = (dynamic(3, constant(0.0), None), Workers::new(2).unwrap());
    let keys: Vec<_> = (0..150_000i64).map(|it| it.wrapping_mul(1 << 46)).collect();
    thread::scope(|scope| {
        for seed in 0..4 {
            let (mut keys, table, workers) = (keys.clone(), &table, &workers);
            scope.spawn(move || {
                fastrand::Rng::with_seed(seed).shuffle(&mut keys);
                for keys in keys.chunks(70_000) {
                    let mut values = vec![0.0; keys.len() * 3];
                    table.read(keys, &mut values, workers).unwrap();
                    values.fill(1.0);
                    table.update(Update::Add(1.0), keys, &values, workers).unwrap();
                }
            });
        }
    });
    assert_eq!(table.count(), keys.len());
    assert!(read(&table, &keys).iter().all(|&it| it == 4.0));
}

#[test]
fn a_large_capacity_is_nearly_reached_before_eviction_and_never_passed() {
    let (table, keys) = (dynamic(1, constant(0.0), Some(100_001)), (0..300_000).collect::<Vec<_>>());
    read(&table, &keys[..95_000]);
    assert_eq!(table.count(), 95_000);
    read(&table, &keys);
    assert_eq!(table.count(), 100_001);
    assert!(table.keys().iter().all(|&key| key > 190_000));
}

#[test]
fn replacing_drops_other_keys_and_keeps_the_slots_of_the_rest() {
    let table = dynamic(1, constant(0.0), None);
    let slot = table.slot(constant(5.0)).unwrap();
    slot.update(Update::Insert, &[1, 2], &[10.0, 20.0], &alone()).unwrap();
    table.update(Update::Replace, &[2, 3], &[2.0, 3.0], &alone()).unwrap();
    assert_eq!(
        (table.count(), read(&table, &[2, 3]), read(&slot, &[2, 3])),
        (2, vec![2.0, 3.0], vec![20.0, 5.0])
    );
}
