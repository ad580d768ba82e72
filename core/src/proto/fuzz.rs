//! What must hold for any messages on a link. `core/fuzz` looks for exceptions.

use std::sync::atomic::Ordering;

use super::Fetch;
use super::simulation::Simulation;
use crate::Code;

const BETWEEN_MESSAGES: u8 = 0xfe;
const MAX_TENSOR: usize = 1 << 20;

/// Feeds `input` to a connection that has transfers under way. The first byte picks the link and the settings.
#[cfg_attr(not(fuzzing), expect(unreachable_pub, reason = "it is exported only to the fuzzer"))]
pub fn frames(input: &[u8]) {
    let [choices, input @ ..] = input else { return };
    let variables = [
        ("TFWIRE_INLINE", "10"),
        ("TFWIRE_CHUNK", "4096"),
        ("TFWIRE_WINDOW", "8192"),
        ("TFWIRE_MAX_PENDING", "4"),
        ("TFWIRE_MAX_TENSOR", &MAX_TENSOR.to_string()),
        ("TFWIRE_CHECKSUM", if choices & 2 == 0 { "0" } else { "1" }),
    ];
    let Simulation { sides: [mut side, _], now } = Simulation::new(choices & 1 == 1, &variables);
    (0..3).for_each(|id| side.fetch(id, Fetch::new("w")));
    [1, 100].into_iter().for_each(|len| side.send([0; 5], vec![0; len]));
    let mut fetches = 3;
    for message in input.split(|&byte| byte == BETWEEN_MESSAGES) {
        while side.poll(now) | side.complete_all_but_receives() {
            std::mem::take(&mut side.parked).into_iter().for_each(|(id, key)| side.answer(id, key.repeat(8)));
            side.messages.clear();
            fetches += side.accept_offers().len();
        }
        if side.connection.has_failed() {
            break;
        }
        side.inject(message);
        assert!(side.pool.stats().tensors <= fetches * MAX_TENSOR);
    }
    side.poll(now);
    side.port.lock().may_become_quiet = true;
    side.connection.fail(Code::Unavailable.because("the input has ended"));
    side.poll(now);
    assert_eq!(side.results.lock().drain().count(), fetches, "a fetch never completed");
    assert_eq!((side.held.load(Ordering::Relaxed), side.pool.stats().tensors), (0, 0));
}
