//! What verbs registers in a steady step, as `tests/libibverbs/strict.c` counts it.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::mpsc;

use tfwire::{Bytes, Endpoint, Fetch, Options, Request, Runtime, Settings};

use crate::harness::{SUM, of_ints, on_all, ranks, values};

/// How often `step` registers and deregisters memory, after its first run.
fn calls_in_a_steady(step: impl Fn()) -> [i64; 2] {
    let counts = || {
        [c"strict_registrations", c"strict_deregistrations"].map(|name| {
            // SAFETY: each variable of that layer is an atomic of this size.
            let count =
                unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<AtomicI64>().as_ref() };
            count.expect("tests/libibverbs/strict.c is preloaded").load(Relaxed)
        })
    };
    step();
    let before = counts();
    assert!(before[0] > 0, "the layer sees no registration");
    step();
    [0, 1].map(|index| counts()[index] - before[index])
}

#[test]
#[ignore = "tests/guest/test.sh runs it where there is an RDMA device"]
fn a_step_of_many_tensors_registers_nothing() {
    const LEN: usize = 64 << 10;
    let runtime = Runtime::new(Settings::from_variables::<&str>([]).unwrap());
    let options = || Options::new("node", "127.0.0.1").transport("verbs");
    let serve = |request: Request| {
        let tensor = vec![request.key()[0]; LEN];
        request.reply("", tensor)
    };
    let server = Endpoint::open(&runtime, options(), serve).unwrap();
    let client = Endpoint::open(&runtime, options(), drop).unwrap();
    let peer = client.connect(server.ticket());
    let calls = calls_in_a_steady(|| {
        let (sender, results) = mpsc::channel();
        for (index, sender) in (0..200).zip(vec![sender; 200]) {
            let done = move |result| sender.send((index, result)).unwrap();
            peer.fetch(Fetch::new(Bytes::from(vec![index])), done).unwrap();
        }
        results.iter().for_each(|(index, result)| assert!(*result.unwrap().data == [index; LEN]));
    });
    assert_eq!((calls, runtime.stats()["verbs"].bytes_received), ([0, 0], 400 * LEN as u64));
}

#[test]
#[ignore = "tests/guest/test.sh runs it where there is an RDMA device"]
fn a_repeated_all_reduce_registers_nothing() {
    let (ranks, tensor) = (ranks("verbs", "abc", &[]), Vec::from_iter(0..1 << 20));
    let total: Vec<_> = tensor.iter().map(|value| 3 * value).collect();
    let calls = calls_in_a_steady(|| {
        on_all(&ranks, |group| {
            let outcome = group.run(of_ints("x", SUM, &[tensor.len()], &tensor)).unwrap();
            assert!(values::<i32>(&outcome) == total);
        });
    });
    assert_eq!(calls, [0, 0]);
    assert!(ranks.iter().all(|rank| rank.runtime.stats()["verbs"].bytes_received > 8 << 20));
}
