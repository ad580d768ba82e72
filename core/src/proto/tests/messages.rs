use super::*;

const WINDOW: usize = 12288;

fn tag(number: u64) -> Tag {
    [1, 2, 3, number, 5]
}

/// Accepts the offers at side 1, and checks all that it has received against `lens`.
fn assert_all_arrive(simulation: &mut Simulation, lens: &[usize]) {
    simulation.settle();
    let accepted = simulation.sides[1].accept_offers();
    simulation.settle();
    let receiver = &simulation.sides[1];
    let results = receiver.results.lock();
    let fetched = accepted.iter().map(|(tag, id)| (*tag, &results[id].as_ref().unwrap().data[..]));
    let mut arrived: Vec<_> =
        receiver.messages.iter().map(|(tag, data)| (*tag, &data[..])).chain(fetched).collect();
    arrived.sort_by_key(|(tag, _)| *tag);
    assert_eq!(arrived.len(), lens.len());
    for ((number, &len), (found, data)) in (0..).zip(lens).zip(arrived) {
        assert!(found == tag(number) && *data == pattern(number, len), "message {number} differs");
    }
    assert_eq!(simulation.sides[0].held.load(Ordering::Relaxed), 0);
}

proptest! {
    #[test]
    fn messages_of_any_lengths_arrive_and_what_is_held_stays_within_the_credit(
        lens in prop::collection::vec(prop_oneof![0..3usize, 0..2000usize, 0..200_000usize], 0..40),
        reads: bool,
        verifies: bool,
    ) {
        let checksum = [("TFWIRE_CHECKSUM", if verifies { "1" } else { "0" })];
        let mut simulation = Simulation::new(reads, &[SMALL_CHUNKS, &checksum].concat());
        (0..).zip(&lens).for_each(|(number, &len)| simulation.sides[0].send(tag(number), pattern(number, len)));
        simulation.settle();
        prop_assert!(simulation.sides[1].messages.iter().map(|(_, data)| data.len()).sum::<usize>() <= WINDOW);
        assert_all_arrive(&mut simulation, &lens);
    }
}

#[test]
fn once_there_is_credit_a_message_takes_one_trip() {
    let mut simulation = Simulation::new(false, &[]);
    simulation.sides[0].send(tag(0), pattern(0, 4));
    simulation.settle();
    simulation.sides[0].send(tag(1), pattern(1, 100_000));
    let now = simulation.now;
    while simulation.sides[0].poll(now) | simulation.deliver(0) | simulation.sides[1].poll(now) {}
    assert_eq!(simulation.sides[1].messages.len(), 2);
    assert_all_arrive(&mut simulation, &[4, 100_000]);
}

/// How many of a burst of messages come unasked.
fn burst(simulation: &mut Simulation, keeps_up: bool) -> usize {
    (0..100).for_each(|number| simulation.sides[0].send(tag(number), vec![0; 744]));
    let (now, before, mut dropped) = (simulation.now, simulation.sides[1].messages.len(), 0);
    while simulation.sides[0].poll(now) | simulation.deliver(0) | simulation.sides[1].poll(now) {
        if keeps_up {
            dropped += simulation.sides[1].messages.drain(..).count();
        }
    }
    simulation.sides[1].accept_offers();
    simulation.settle();
    dropped + simulation.sides[1].messages.len() - before
}

#[test]
fn the_credit_grows_only_for_a_receiver_that_keeps_up() {
    for keeps_up in [false, true] {
        let mut simulation = Simulation::new(false, SMALL_CHUNKS);
        simulation.sides[1].send(tag(0), Vec::new());
        simulation.settle();
        let counts: Vec<_> = (0..20).map(|_| burst(&mut simulation, keeps_up)).collect();
        match keeps_up {
            true => assert!(counts[0] == 12 && counts[19] == 100, "{counts:?}"),
            false => assert!(counts.iter().sum::<usize>() < 30, "{counts:?}"),
        }
    }
}

#[test]
fn a_declined_offer_goes_back_to_its_sender() {
    let mut simulation = Simulation::new(true, SMALL_CHUNKS);
    simulation.sides[0].send(tag(0), pattern(0, LARGE));
    simulation.settle();
    assert_eq!(simulation.sides[0].held.load(Ordering::Relaxed), 1);
    let (_, offered) = simulation.sides[1].offers.pop().unwrap();
    simulation.sides[1].connection.decline(offered.id);
    simulation.settle();
    assert_eq!(simulation.sides[0].held.load(Ordering::Relaxed), 0);
    assert!(simulation.sides[0].port.lock().exposed.is_empty());
}

#[test]
fn a_peer_that_breaks_the_rules_of_messages_is_refused() {
    let message = |checksum, data| Frame::Message { tag: tag(0), checksum, data };
    let offer = Frame::Offer { tag: tag(0), checksum: 0, len: 9, lacks_credit: false, remote_key: &[][..] };
    for (frame, complaint) in [
        (message(0, &[0; WINDOW][..]), "without credit"),
        (Frame::Push { tag: tag(0), checksum: 0, len: u64::MAX }, "without credit"),
        (message(7, &[0][..]), "a message was damaged"),
        (offer, "an offer's id"),
    ] {
        let mut simulation = Simulation::new(false, &[SMALL_CHUNKS, &[("TFWIRE_CHECKSUM", "1")]].concat());
        simulation.sides[0].send(tag(0), Vec::new());
        simulation.settle();
        let mut batch = Vec::new();
        frame.encode(0, &mut batch);
        simulation.sides[0].inject(&batch);
        let error = simulation.sides[0].connection.poll(simulation.now).unwrap_err();
        assert!(error.message.contains(complaint), "{error}");
    }
}
