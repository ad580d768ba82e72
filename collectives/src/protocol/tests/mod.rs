mod costs;
mod failures;
mod monitoring;
mod orders;
mod results;

use std::time::Duration;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};

use super::simulator::{Conditions, Simulator};
use crate::{Collective, DType, Operation, Outcome, Rank, Reduction};

const SUM: Operation = Operation::AllReduce(Reduction::Sum);

fn of_ints(name: &str, operation: Operation, values: &[i32]) -> Collective {
    Collective::new(name, operation).tensor(DType::I32, [values.len()], cast_slice(values).to_vec())
}

fn values<T: Pod>(outcome: &Outcome) -> Vec<T> {
    pod_collect_to_vec(&outcome.data)
}

fn erratic(seed: u64) -> Conditions {
    Conditions { seed: Some(seed), ..Conditions::IDEAL }
}

/// One host, a host each, or any mixture.
fn any_hosts(random: &mut fastrand::Rng, size: usize) -> Vec<usize> {
    match random.u8(..3) {
        0 => vec![0; size],
        1 => (0..size).collect(),
        _ => (0..size).map(|_| random.usize(..=size / 3)).collect(),
    }
}
