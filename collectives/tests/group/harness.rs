use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use tfwire::{Options, Result, Runtime, Settings};
use tfwire_collectives::{Collective, DType, Group, Node, Operation, Outcome, Reduction};

pub(crate) const SUM: Operation = Operation::AllReduce(Reduction::Sum);

pub(crate) struct Rank {
    pub(crate) group: Group,
    pub(crate) node: Arc<Node>,
    pub(crate) runtime: Runtime,
}

/// A rank for each letter, which names its host.
pub(crate) fn ranks(transport: &str, hosts: &str, variables: &[(&str, &str)]) -> Vec<Rank> {
    let open = |(rank, host): (usize, char)| {
        let host = host.to_string();
        let variables = variables.iter().copied().chain([("TFWIRE_HOST_ID", &*host)]);
        let runtime = Runtime::new(Settings::from_variables(variables).unwrap());
        let options = Options::new(format!("rank {rank}"), "127.0.0.1").transport(transport);
        (Node::open(&runtime, options, drop).unwrap(), runtime)
    };
    let nodes: Vec<_> = hosts.chars().enumerate().map(open).collect();
    let members: Vec<_> = nodes.iter().map(|(node, _)| node.member().clone()).collect();
    let form =
        |(node, runtime)| Rank { group: Group::form(&node, "test", members.clone()).unwrap(), node, runtime };
    nodes.into_iter().map(form).collect()
}

/// What `work` gives at each rank, all at once.
pub(crate) fn on_all<T: Send>(ranks: &[Rank], work: impl Fn(&Group) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(|| work(&rank.group))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) struct Started(pub(crate) tfwire_collectives::CollectiveId, mpsc::Receiver<Result<Outcome>>);

pub(crate) fn start(group: &Group, collective: Collective) -> Started {
    let (sender, receiver) = mpsc::channel();
    Started(group.start(collective, move |result| drop(sender.send(result))).unwrap(), receiver)
}

impl Started {
    pub(crate) fn wait(self) -> Result<Outcome> {
        self.1.recv_timeout(Duration::from_secs(60)).expect("the collective hangs")
    }
}

pub(crate) fn of_ints(name: &str, operation: Operation, shape: &[usize], values: &[i32]) -> Collective {
    Collective::new(name, operation).tensor(DType::I32, shape, cast_slice(values).to_vec())
}

pub(crate) fn values<T: Pod>(outcome: &Outcome) -> Vec<T> {
    pod_collect_to_vec(&outcome.data)
}

/// Asserts that the group still works.
pub(crate) fn assert_usable(ranks: &[Rank]) {
    let totals = on_all(ranks, |group| values::<i32>(&group.run(of_ints("a", SUM, &[], &[1])).unwrap()));
    assert_eq!(totals, vec![[ranks.len() as i32]; ranks.len()]);
}
