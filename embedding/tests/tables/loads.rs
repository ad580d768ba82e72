//! Several tables in one dump, and dynamic ones that have too little room or memory.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use tempfile::TempDir;
use tfwire::{Code, Result};
use tfwire_embedding::*;

use crate::allocator::failing_after;
use crate::harness::{alone, constant, dynamic, on_ranks, read};

const ALONE: Place = Place { rank: 0, size: 1 };

fn stored<'a, Shard>(name: &'a str, table: &Arc<DynamicTable>) -> Stored<'a, Shard> {
    let rows = Rows::Dynamic(table.clone());
    Stored { table: Table { name, dimension: 1, placement: Placement::Distributed, rows }, slots: Vec::new() }
}

/// With the keys from 0 to below `count`, whose rows are all `value`.
fn filled(count: i64, value: f32, capacity: Option<usize>) -> Arc<DynamicTable> {
    let table = dynamic(1, constant(value), capacity);
    read(&table, &(0..count).collect::<Vec<_>>());
    table
}

fn dump(folder: &Path, names: &[&str], table: &Arc<DynamicTable>) {
    let tables: Vec<_> = names.iter().map(|name| stored(name, table)).collect();
    on_ranks(1, 1, |exchange, _| exchange.dump(folder, &tables, "").unwrap());
}

/// The first row of each table. It also asserts that a failure has changed none.
fn load(folder: &Path, names: &[&str]) -> Result<Vec<f32>> {
    let tables: Vec<_> = names.iter().map(|_| filled(0, 9.0, None)).collect();
    let mut targets: Vec<_> = names.iter().zip(&tables).map(|(name, it)| stored(name, it)).collect();
    let loaded = load_share(folder, &mut targets, ALONE, &alone());
    assert!(loaded.is_ok() || tables.iter().all(|it| it.count() == 0));
    loaded.map(|_| tables.iter().map(|it| read(it, &[0])[0]).collect())
}

#[test]
fn tables_that_were_dumped_together_must_be_from_one_dump() {
    let (old, new) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    dump(old.path(), &["a", "b"], &filled(3, 1.0, None));
    dump(new.path(), &["b", "a"], &filled(3, 2.0, None));
    fs::remove_file(new.path().join("b-manifest")).unwrap();
    let error = load(new.path(), &["a", "b"]).unwrap_err();
    assert!(error.code == Code::NotFound && error.message.contains("b-manifest"), "{error}");

    for name in ["b-key", "b-weight", "b-manifest"] {
        fs::copy(old.path().join(name), new.path().join(name)).unwrap();
    }
    let error = load(new.path(), &["a", "b"]).unwrap_err();
    assert!(error.code == Code::DataLoss && error.message.contains("from another dump"), "{error}");

    dump(new.path(), &["b"], &filled(3, 3.0, None));
    assert_eq!(load(new.path(), &["a", "b"]).unwrap(), [2.0, 3.0]);
}

#[test]
fn a_rank_with_another_folder_is_found_even_if_that_has_an_old_draft() {
    let folders = [TempDir::new().unwrap(), TempDir::new().unwrap()];
    dump(folders[0].path(), &["a"], &filled(4, 1.0, None));
    let draft = folders[1].path().join(".tfwire-draft");
    fs::create_dir(&draft).unwrap();
    for name in ["a-key", "a-weight"] {
        fs::write(draft.join(name), "").unwrap();
    }
    on_ranks(2, 1, |exchange, place| {
        let dumped = exchange.dump(folders[place.rank].path(), &[stored("a", &filled(4, 2.0, None))], "");
        assert!(dumped.unwrap_err().message.contains("one that all ranks share"));
    });
    assert_eq!(load(folders[0].path(), &["a"]).unwrap(), [1.0]);
}

#[test]
fn notes_that_no_load_could_read_are_refused() {
    let (folder, table) = (TempDir::new().unwrap(), filled(1, 1.0, None));
    dump(folder.path(), &["a"], &table);
    on_ranks(1, 1, |exchange, _| {
        let dumped = exchange.dump(folder.path(), &[stored("a", &table)], &"x".repeat(1 << 20));
        assert_eq!(dumped.unwrap_err().code, Code::InvalidArgument);
    });
    assert_eq!(load(folder.path(), &["a"]).unwrap(), [1.0]);
}

#[test]
fn more_keys_than_a_table_or_a_part_of_it_can_hold_are_refused() {
    let folder = TempDir::new().unwrap();
    for (keys, capacity, words) in [(11, 10, "its capacity is 10"), (70_000, 70_000, "one of its 16 parts")] {
        dump(folder.path(), &["a"], &filled(keys, 1.0, None));
        let table = filled(2, 9.0, Some(capacity));
        let loaded = load_share(folder.path(), &mut [stored("a", &table)], ALONE, &alone());
        let keys: Vec<_> = (0..keys).collect();
        let replaced = table.update(Update::Replace, &keys, &vec![1.0; keys.len()], &alone());
        for error in [loaded.unwrap_err(), replaced.unwrap_err()] {
            assert!(error.code == Code::ResourceExhausted && error.message.contains(words), "{error}");
        }
        assert_eq!((table.count(), read(&table, &[0, 1])), (2, vec![9.0; 2]));
    }
}

#[test]
fn a_full_table_loads_into_a_full_one_of_its_capacity() {
    let folder = TempDir::new().unwrap();
    for capacity in [10, 70_000] {
        let (saved, table) = (filled(200_000, 1.0, Some(capacity)), filled(170_000, 9.0, Some(capacity)));
        dump(folder.path(), &["a"], &saved);
        load_share(folder.path(), &mut [stored("a", &table)], ALONE, &alone()).unwrap();
        assert_eq!(read(&table, &saved.keys()), vec![1.0; capacity]);
    }
}

#[test]
fn each_large_allocation_of_a_dump_or_a_load_may_fail() {
    let (folder, table, shard) = (TempDir::new().unwrap(), filled(20_000, 1.0, None), vec![1.0; 20_000]);
    fn both<'a, Shard>(table: &Arc<DynamicTable>, shard: Shard) -> [Stored<'a, Shard>; 2] {
        let mut second = stored("b", table);
        second.table.rows = Rows::Static { count: 20_000, shard };
        [stored("a", table), second]
    }

    /// How often `work` fails before it has all the memory that it needs.
    fn failures<T>(mut work: impl FnMut() -> Result<T>) -> usize {
        let mut allowed = 0;
        while let Err(error) = failing_after(allowed, &mut work) {
            assert_eq!(error.code, Code::ResourceExhausted, "{error}");
            allowed += 1;
        }
        allowed
    }
    on_ranks(1, 1, |exchange, _| {
        assert!(failures(|| exchange.dump(folder.path(), &both(&table, &shard[..]), "")) > 4);
        let (loaded, mut rows) = (filled(0, 9.0, None), vec![9.0; 20_000]);
        assert!(failures(|| exchange.load(folder.path(), &mut both(&loaded, &mut rows[..]))) > 4);
        assert_eq!((read(&loaded, &table.keys()), rows), (shard.clone(), shard.clone()));
    });
}
