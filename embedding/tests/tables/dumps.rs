use std::fs;
use std::path::Path;

use tempfile::TempDir;
use tfwire::{Code, Result};
use tfwire_embedding::*;

use crate::harness::{alone, constant, dynamic, on_ranks, read};

/// As tfwire 0.1.0 wrote it.
const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/dumps/1");
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/dumps/1-with-names");
const FILES: [&str; 4] = ["t_0-Adam-m", "t_0-key", "t_0-manifest", "t_0-weight"];

fn stored<'a, Shard>(rows: Rows<Shard>, slot: Option<Rows<Shard>>) -> [Stored<'a, Shard>; 1] {
    let slots = slot.map(|rows| Slot { optimizer: "Adam", name: "m", rows }).into_iter().collect();
    [Stored { table: Table { name: "t:0", dimension: 2, placement: Placement::Distributed, rows }, slots }]
}

/// Five rows, of which row k is `[k + offset, 0.5]` and its slot the negative.
fn rows(ids: impl Iterator<Item = usize>, offset: f32) -> [Vec<f32>; 2] {
    let weights: Vec<_> = ids.flat_map(|id| [id as f32 + offset, 0.5]).collect();
    [weights.clone(), weights.iter().map(|it| -it).collect()]
}

fn dump(folder: &Path, offset: f32, has_slot: bool) {
    on_ranks(2, 1, |exchange, place| {
        let [weights, slot] = rows((place.rank..5).step_by(2), offset);
        let [weights, slot] = [&weights[..], &slot].map(|shard| Rows::Static { count: 5, shard });
        exchange.dump(folder, &stored(weights, has_slot.then_some(slot)), "step 7").unwrap();
    });
}

/// It also asserts that a failure has changed nothing.
fn load(folder: &Path) -> Result<[Vec<f32>; 2]> {
    let mut found = [vec![9.0; 10], vec![9.0; 10]];
    let [weights, slot] = found.each_mut().map(|it| Rows::Static { count: 5, shard: &mut it[..] });
    let loaded = load_share(folder, &mut stored(weights, Some(slot)), Place { rank: 0, size: 1 }, &alone());
    assert!(loaded.is_ok() || found.concat() == [9.0; 20]);
    loaded.map(|_| found)
}

fn copy(from: impl AsRef<Path>, to: &Path) {
    fs::create_dir_all(to).unwrap();
    FILES.iter().for_each(|name| _ = fs::copy(from.as_ref().join(name), to.join(name)).unwrap());
}

fn sample() -> TempDir {
    let folder = TempDir::new().unwrap();
    copy(SAMPLE, folder.path());
    folder
}

fn whole_listing() -> Vec<String> {
    ["meta_info"].into_iter().chain(FILES).map(String::from).collect()
}

fn listing(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn the_stored_sample_of_version_1_loads_on_any_ranks_into_either_kind() {
    assert_eq!(load(RELEASED.as_ref()).unwrap(), rows(0..5, 0.0));
    on_ranks(7, 1, |exchange, place| {
        let table = dynamic(2, constant(9.0), None);
        let slot = std::sync::Arc::new(table.slot(constant(9.0)).unwrap());
        let mut tables = stored(Rows::Dynamic(table.clone()), Some(Rows::Dynamic(slot.clone())));
        assert_eq!(exchange.load(RELEASED.as_ref(), &mut tables).unwrap(), "step 7");
        let keys = table.keys();
        assert_eq!([read(&table, &keys), read(&slot, &keys)], rows((place.rank..5).step_by(7), 0.0));
    });
}

#[test]
fn a_dump_is_the_sample_of_the_current_version() {
    let folder = TempDir::new().unwrap();
    dump(folder.path(), 0.0, true);
    assert_eq!(listing(folder.path()), whole_listing());
    for name in FILES {
        assert_eq!(
            fs::read(folder.path().join(name)).unwrap(),
            fs::read(Path::new(SAMPLE).join(name)).unwrap()
        );
    }
}

#[test]
fn a_crash_at_any_step_leaves_the_old_dump_or_the_new_one() {
    let newer = TempDir::new().unwrap();
    dump(newer.path(), 100.0, true);
    // No file is moved before the commit, and after it any number may have been.
    for moved in [None, Some(0), Some(1), Some(2), Some(3), Some(4)] {
        let folder = sample();
        let (path, stage) =
            (folder.path(), if moved.is_some() { ".tfwire-committed" } else { ".tfwire-draft" });
        copy(newer.path(), &path.join(stage));
        for name in &FILES[..moved.unwrap_or(0)] {
            fs::rename(path.join(stage).join(name), path.join(name)).unwrap();
        }
        assert_eq!(load(path).unwrap(), rows(0..5, if moved.is_some() { 100.0 } else { 0.0 }));
        dump(path, 200.0, true);
        assert_eq!((load(path).unwrap(), listing(path)), (rows(0..5, 200.0), whole_listing()));
    }
}

#[test]
fn a_dump_drops_the_tables_old_slots_and_keeps_other_files() {
    let folder = sample();
    fs::write(folder.path().join("dense.index"), "").unwrap();
    dump(folder.path(), 1.0, false);
    assert_eq!(listing(folder.path()), ["dense.index", "meta_info", "t_0-key", "t_0-manifest", "t_0-weight"]);
    assert_eq!(load(folder.path()).unwrap_err().code, Code::NotFound);
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_by_name() {
    let folder = sample();
    for name in FILES {
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        for len in 0..whole.len() - usize::from(name.ends_with("manifest")) {
            fs::write(&path, &whole[..len]).unwrap();
            let error = load(folder.path()).unwrap_err();
            assert!(error.code == Code::DataLoss && error.message.contains(name), "{error}");
        }
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn a_later_version_is_refused_by_number() {
    let folder = sample();
    fs::write(folder.path().join("t_0-manifest"), r#"{"tfwire_dump_version": 2}"#).unwrap();
    assert!(load(folder.path()).unwrap_err().message.contains("t_0-manifest has version 2"));
}

#[test]
fn without_a_manifest_keys_that_repeat_or_stray_are_refused() {
    let folder = sample();
    fs::remove_file(folder.path().join("t_0-manifest")).unwrap();
    let path = folder.path().join("t_0-key");
    let mut keys = fs::read(&path).unwrap();
    for (first, words) in [(2, "the key 2 twice"), (5, "its key 5 is not a valid id")] {
        keys[296] = first;
        fs::write(&path, &keys).unwrap();
        assert!(load(folder.path()).unwrap_err().message.contains(words));
    }
}

#[test]
fn a_bit_that_is_flipped_anywhere_is_refused_by_name() {
    let folder = sample();
    for name in FILES {
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        for bit in 0..whole.len() * 8 {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            fs::write(&path, damaged).unwrap();
            let error = load(folder.path()).expect_err(&format!("bit {bit} of {name}"));
            assert!(error.message.contains(name), "{error}");
        }
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn a_manifest_may_have_other_line_ends_and_a_byte_order_mark() {
    for source in [RELEASED, SAMPLE] {
        let folder = TempDir::new().unwrap();
        copy(source, folder.path());
        let path = folder.path().join("t_0-manifest");
        let text = fs::read_to_string(&path).unwrap().replace('\n', "\r\n\r\n");
        fs::write(path, format!("\u{feff}{text}")).unwrap();
        assert_eq!(load(folder.path()).unwrap(), rows(0..5, 0.0));
    }
}

#[test]
fn random_damage_gives_an_error_or_the_right_rows() {
    let (folder, mut random, mut refused) = (sample(), fastrand::Rng::with_seed(8), 0);
    for _ in 0..600 {
        let path = folder.path().join(FILES[random.usize(..4)]);
        let whole = fs::read(&path).unwrap();
        let (mut damaged, at) = (whole.clone(), random.usize(..whole.len()));
        let end = whole.len().min(at + random.usize(..4));
        damaged.splice(at..end, (0..end - at + usize::from(random.u8(..8) == 0)).map(|_| random.u8(..)));
        fs::write(&path, damaged).unwrap();
        match load(folder.path()) {
            Ok(found) => assert_eq!(found, rows(0..5, 0.0)),
            Err(_) => refused += 1,
        }
        fs::write(&path, whole).unwrap();
    }
    assert!(refused > 200);
}
