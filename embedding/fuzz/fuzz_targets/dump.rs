//! The input is the files of one table, with `SEPARATOR` between them. Those at the end may be missing.
#![no_main]

use std::fs;
use std::sync::Arc;

use tfwire_embedding::*;

const SEPARATOR: u8 = b'|';
const FILES: [&str; 4] = ["t_0-key", "t_0-weight", "t_0-Adam-m", "t_0-manifest"];

fn load(folder: &std::path::Path, place: Place, [rows, slot]: [Rows<&mut [f32]>; 2]) -> bool {
    let table = Table { name: "t:0", dimension: 2, placement: Placement::Distributed, rows };
    let stored = Stored { table, slots: vec![Slot { optimizer: "Adam", name: "m", rows: slot }] };
    load_share(folder, &mut [stored], place, &Workers::new(1).unwrap()).is_ok()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in FILES.iter().zip(input.splitn(FILES.len(), |&byte| byte == SEPARATOR)) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }

    let mut shards = [[9.0; 6]; 2];
    let planes = shards.each_mut().map(|shard| Rows::Static { count: 5, shard: &mut shard[..] });
    assert!(load(folder.path(), Place { rank: 0, size: 2 }, planes) || shards == [[9.0; 6]; 2]);

    let initializer = Initializer { distribution: Distribution::Normal, seed: 0 };
    let options = DynamicOptions { dimension: 2, initializer, capacity: Some(3), has_int32_keys: true };
    let table = Arc::new(DynamicTable::new(options).unwrap());
    let planes = [table.clone(), Arc::new(table.slot(initializer).unwrap())].map(Rows::Dynamic);
    assert!(load(folder.path(), Place { rank: 0, size: 1 }, planes) || table.count() == 0);
});
