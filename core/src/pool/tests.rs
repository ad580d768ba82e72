use std::task::Waker;

use proptest::prelude::*;
use tfwire_api::{Link, Side};

use super::*;

const MIB: usize = 1 << 20;

#[test]
fn a_similar_size_reuses_the_buffer() {
    let pool = Pool::new(64 * MIB);
    let first = pool.take(8 * MIB - 1).unwrap().segment().data;
    assert_eq!(pool.take(8 * MIB - 5000).unwrap().segment().data, first);
    assert_eq!(first.addr() % (2 * MIB), 0);
}

#[test]
fn tensors_may_exceed_the_cap_and_do_not_flush_the_pool() {
    let pool = Pool::new(4 * MIB);
    drop(pool.take(MIB));
    let large = pool.take(16 * MIB).unwrap();
    assert_eq!(pool.stats().tensors, 16 * MIB);
    drop(large);
    assert_eq!(pool.stats(), PoolStats { cap: 4 * MIB, idle: MIB, staging: 0, tensors: 0 });
}

#[test]
fn only_old_buffers_are_trimmed() {
    let pool = Pool::new(4 * MIB);
    drop(pool.take(MIB));
    pool.trim(Duration::from_secs(3600));
    assert_eq!(pool.stats().idle, MIB);
    pool.trim(Duration::ZERO);
    assert_eq!(pool.stats().idle, 0);
}

#[test]
fn an_impossible_size_is_an_error() {
    for len in [1 << 60, usize::MAX] {
        assert_eq!(Pool::new(0).take(len).unwrap_err().code, Code::ResourceExhausted);
    }
}

#[test]
fn a_transport_hears_of_a_mapping_before_it_ends() {
    #[derive(Default)]
    struct Watcher(Mutex<Vec<Allocation>>);
    impl Transport for Watcher {
        fn link(&self, _: Side, _: Waker) -> tfwire_api::Result<Box<dyn Link>> {
            unreachable!()
        }
        fn forget(&self, allocation: Allocation) {
            // SAFETY: the pool promises that it is still mapped, which is what this checks.
            assert_eq!(unsafe { allocation.memory.data.read() }, 7);
            self.0.lock().push(allocation);
        }
    }

    let (pool, watcher) = (Pool::new(0), Arc::new(Watcher::default()));
    pool.watch(&(watcher.clone() as Arc<dyn Transport>));
    let mut buffer = pool.take(MIB).unwrap();
    buffer[0] = 7;
    let memory = buffer.segment();
    let allocation = pool.allocation(memory.slice(5, 100)).unwrap();
    assert_eq!(pool.allocation(Segment { len: MIB + 1, ..memory }), None);
    drop(buffer);
    assert_eq!((&watcher.0.lock()[..], pool.allocation(memory)), (&[allocation][..], None));
}

proptest! {
    #[test]
    fn buffers_are_aligned_and_the_cap_holds(steps in prop::collection::vec((0..3 * MIB, 0..20u32, 0..3), 1..80)) {
        let (pool, mut held) = (Pool::new(4 * MIB), VecDeque::new());
        for (len, shift, action) in steps {
            let len = len >> shift;
            match action {
                0 => held.push_back(pool.take(len).unwrap()),
                1 => held.push_back(pool.stage(len).unwrap()),
                _ => drop(held.pop_front()),
            }
            let stats = pool.stats();
            prop_assert!(stats.idle == 0 || stats.idle + stats.staging <= stats.cap);
            prop_assert!(held.iter().all(|buffer| buffer.as_ptr().addr() % ALIGNMENT == 0));
        }
        held.clear();
        prop_assert_eq!((pool.stats().tensors, pool.stats().staging), (0, 0));
    }
}

#[test]
fn a_small_part_of_a_large_tensor_lies_in_a_mapping_that_can_be_pinned() {
    let pool = Pool::new(MIB);
    let [of_large, of_small] = [MIB, 2000].map(|whole| pool.stage_chunk(1000, whole).unwrap());
    assert_eq!(of_large.len(), 1000);
    assert!(pool.allocation(of_large.segment()).is_some() && pool.allocation(of_small.segment()).is_none());
}
