use std::sync::{Arc, Barrier};
use std::thread;

use tfwire::{Options, Runtime, Settings};
use tfwire_collectives::{Group, Node};
use tfwire_embedding::{Distribution, DynamicOptions, DynamicTable, Exchange, Initializer, Place, Workers};

/// What `work` gives at each rank of a new group.
pub(crate) fn on_ranks<T: Send>(
    size: usize,
    threads: usize,
    work: impl Fn(Exchange, Place) -> T + Sync,
) -> Vec<T> {
    let runtime = Runtime::new(Settings::from_variables([("TFWIRE_STALL_TIMEOUT", "60s")]).unwrap());
    let open = |rank| Node::open(&runtime, Options::new(format!("rank {rank}"), "127.0.0.1"), drop).unwrap();
    let nodes: Vec<_> = (0..size).map(open).collect();
    let members: Vec<_> = nodes.iter().map(|node| node.member().clone()).collect();
    let groups: Vec<_> =
        nodes.iter().map(|node| Group::form(node, "test", members.clone()).unwrap()).collect();
    let (workers, start) = (Workers::new(threads).unwrap(), Barrier::new(size));
    let run = |group: &Group| {
        start.wait();
        work(Exchange::new("test", group, runtime.pool(), &workers), Place { rank: group.rank(), size })
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = groups.iter().map(|group| scope.spawn(|| run(group))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

pub(crate) fn constant(value: f32) -> Initializer {
    Initializer { distribution: Distribution::Constant(value), seed: 0 }
}

pub(crate) fn dynamic(
    dimension: usize,
    initializer: Initializer,
    capacity: Option<usize>,
) -> Arc<DynamicTable> {
    DynamicTable::new(DynamicOptions { dimension, initializer, capacity, has_int32_keys: false })
        .unwrap()
        .into()
}

pub(crate) fn alone() -> Workers {
    Workers::new(1).unwrap()
}

pub(crate) fn read(table: &DynamicTable, keys: &[i64]) -> Vec<f32> {
    let mut rows = vec![f32::NAN; keys.len() * table.dimension()];
    table.read(keys, &mut rows, &alone()).unwrap();
    rows
}
