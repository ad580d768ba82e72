//! The memory limits of readers and publishers.

use std::thread;

use tfwire::Code;

use crate::harness::*;

#[test]
fn fast_publishers_and_a_stalled_reader_stay_under_their_caps() {
    const LEN: usize = (1 << 20) - 4096;
    for (url, scheme, carrier) in PATHS {
        let (here, there) = (over(carrier), [(); 3].map(|()| over(carrier)));
        let reader = subscriber(&here, url, r#", "buffer_bytes": 8388608"#);
        let open = |runtime| publisher(runtime, &other_side(&reader, scheme), r#", "buffer_bytes": 4194304"#);
        let (publishers, mut sent) = (there.each_ref().map(open), 0);
        for (publisher, runtime) in publishers.iter().zip(&there) {
            let refusal = loop {
                match send(publisher, sent, LEN, BRIEFLY) {
                    Ok(()) if sent < 200 => sent += 1,
                    outcome => break outcome.unwrap_err(),
                }
            };
            assert_eq!(refusal.code, Code::DeadlineExceeded, "{refusal}");
            assert!(runtime.pool().stats().tensors <= 4 << 20);
        }
        let held = || here.pool().stats().tensors + ((reader.stats().shared as usize) << 20);
        eventually("the reader is full", || held() >= 8 << 20);
        assert!(held() < (8 << 20) + 8192, "{}", held());

        let mut numbers = Vec::from_iter((0..sent).map(|_| next(&reader, TIMEOUT).unwrap().unwrap()));
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..sent));
    }
}

#[test]
fn a_message_over_the_limit_takes_no_memory_and_the_stream_goes_on() {
    for (url, scheme, carrier) in PATHS {
        let (here, there) = (over(carrier), over(carrier));
        let reader = subscriber(&here, url, r#", "max_message_bytes": 100000"#);
        let publisher = publisher(&there, &other_side(&reader, scheme), "");
        [(1, 10), (2, 8 << 20), (3, 10)]
            .into_iter()
            .for_each(|(n, len)| send(&publisher, n, len, TIMEOUT).unwrap());
        assert_eq!(next(&reader, TIMEOUT), Ok(Some(1)));
        let refusal = next(&reader, TIMEOUT).unwrap_err();
        assert!(
            refusal.code == Code::ResourceExhausted && refusal.message.contains("limit is 100000"),
            "{refusal}"
        );
        assert_eq!(next(&reader, TIMEOUT), Ok(Some(3)));
        assert!(here.pool().stats().idle < 1 << 20);
    }
}

#[test]
fn sixty_four_publishers_do_not_push_a_slow_reader_over_its_cap() {
    const CAP: usize = 4 << 20;
    for carrier in ["shm", "tcp"] {
        let (near, far) = (over(carrier), over(carrier));
        let reader = subscriber(&near, WIRE, &format!(r#", "buffer_bytes": {CAP}, "producers": 64"#));
        let (url, mut most, mut count) = (&reader.urls()[0], 0, 0);
        thread::scope(|scope| {
            for number in 0..64 {
                let writer = publisher(&far, url, "");
                scope.spawn(move || {
                    (0..4).for_each(|_| send(&writer, number, 500_000, TIMEOUT).unwrap());
                    close(&writer);
                });
            }
            while next(&reader, TIMEOUT).unwrap().is_some() {
                thread::sleep(std::time::Duration::from_millis(3));
                (most, count) = (most.max(near.pool().stats().tensors), count + 1);
            }
        });
        // The pool rounds a size up by at most a quarter.
        assert!((1..=CAP * 5 / 4).contains(&most), "{most} bytes");
        assert_eq!((count, carriers(&near)), (256, vec![carrier.to_owned()]));
    }
}
