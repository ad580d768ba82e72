//! What a key opens, and that a link outlives one that opens nothing.

use tfwire_api::{Access, ErrorKind, Op, Result};

use crate::rig::{MIB, Node, Pages, Pair, eventually};

/// The device refused, and not a check of ours that a peer could leave out.
#[track_caller]
fn assert_denied(result: Result<usize>) {
    let error = result.unwrap_err();
    assert!(error.kind == ErrorKind::Refused && error.message.contains("has failed: remote"), "{error}");
}

#[test]
fn a_withdrawn_key_is_useless() {
    let (user, owner) = (Node::new(&[]), Node::new(&[]));
    let mut pair = Pair::new(&user, &owner);
    for memory in [owner.pooled(4096), Pages::borrowed(4096)] {
        let writable = pair.expose(memory, Access::Write).unwrap();
        pair.owner.withdraw(writable.id);
        assert_denied(pair.write(Pages::borrowed(4096).filled(1), &writable.key));
        assert!(memory.is_zero());

        let (readable, target) =
            (pair.expose(memory.filled(2), Access::Read).unwrap(), Pages::borrowed(4096));
        pair.owner.withdraw(readable.id);
        assert_denied(pair.read(target, &readable.key));
        assert!(target.is_zero());
    }
}

#[test]
fn another_peers_key_is_useless() {
    let owner = Node::new(&[]);
    let [mut trusted, mut other] = [(); 2].map(|()| Pair::new(&Node::new(&[]), &owner));
    let (tensor, target) = (owner.pooled(4096).filled(1), Pages::borrowed(4096));
    let key = trusted.expose(tensor, Access::Read).unwrap().key;
    assert_denied(other.read(target, &key));
    assert!(target.is_zero());
    assert_eq!(trusted.read(target, &key), Ok(4096));
}

#[test]
fn a_key_opens_no_more_of_a_cached_allocation_than_was_exposed() {
    let node = Node::new(&[]);
    let (mut pair, allocation) = (Pair::new(&node, &node), node.pooled(MIB));
    pair.pull(Pages::borrowed(MIB).filled(1), allocation);

    let mut key = pair.expose(allocation.part(100, 1000), Access::Read).unwrap().key;
    let target = Pages::borrowed(1001);
    assert_eq!(pair.read(target, &key).unwrap_err().message, "the key does not cover these bytes");
    let claimed_len = &mut key[8..16];
    claimed_len.copy_from_slice(&1001u64.to_le_bytes());
    assert_denied(pair.read(target, &key));
    assert!(target.is_zero());
    assert_eq!(pair.read(target.part(0, 1000), &key), Ok(1000));
}

#[test]
fn a_key_gives_only_the_access_that_was_granted() {
    let (mut pair, memory) = (Pair::with(&[]), Pages::borrowed(4096));
    let [readable, writable] = [Access::Read, Access::Write].map(|it| pair.expose(memory, it).unwrap().key);
    assert_denied(pair.write(Pages::borrowed(4096).filled(1), &readable));
    assert_denied(pair.read(Pages::borrowed(4096), &writable));
    assert!(memory.is_zero());
}

#[test]
fn a_closed_link_takes_no_writes() {
    let (mut pair, memory) = (Pair::with(&["RDMA_TIMEOUT=14", "RDMA_RETRY_CNT=2"]), Pages::borrowed(4096));
    let key = pair.expose(memory, Access::Write).unwrap().key;
    assert!(pair.owner.close());
    pair.post(Op::Write { from: Pages::borrowed(4096).filled(1).0, key: &key, offset: 0 });
    let mut completions = Vec::new();
    eventually(|| pair.user.progress(&mut completions).err());
    assert!(completions[0].result.is_err() && memory.is_zero());
}

#[test]
fn a_cancelled_tensor_harms_no_other() {
    for devices in ["RDMA_DEVICE=rxe0", "RDMA_DEVICE=rxe0,rxe1"] {
        let mut pair = Pair::with(&[devices]);
        // The tensor is withdrawn before its read starts, then ever later.
        for turns in 0..4 {
            let sources = [1, 2, 3].map(|seed| Pages::borrowed(2 * MIB).filled(seed));
            let targets = sources.map(|source| Pages::borrowed(source.0.len));
            let exposed = sources.map(|source| pair.expose(source, Access::Read).unwrap());
            let reads = [0, 1, 2]
                .map(|i| pair.post(Op::Read { into: targets[i].0, key: &exposed[i].key, offset: 0 }));
            (0..turns).for_each(|_| pair.turn());
            pair.owner.withdraw(exposed[1].id);

            for (i, read) in reads.into_iter().enumerate() {
                match pair.wait(read) {
                    Ok(_) => assert!(targets[i].bytes() == sources[i].bytes(), "tensor {i} differs"),
                    Err(error) => assert_eq!(i, 1, "{error}"),
                }
            }
            pair.assert_messages_work(100);
        }
    }
}
