//! Which reader gets which element, and in which order.

use std::thread;

use tfwire_streams::*;

use crate::harness::*;

#[test]
fn elements_of_any_size_arrive_in_order() {
    for (url, scheme, carrier) in PATHS {
        let runtime = over(carrier);
        let reader = subscriber(&runtime, url, r#", "buffer_bytes": 1000000"#);
        let publisher = publisher(&runtime, &other_side(&reader, scheme), "");
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..200).for_each(|n| send(&publisher, n, SIZES[n as usize % 5], TIMEOUT).unwrap());
                close(&publisher);
            });
            (0..200).for_each(|n| assert_eq!(next(&reader, TIMEOUT), Ok(Some(n))));
        });
        assert_eq!(carriers(&runtime), [carrier]);
    }
}

#[test]
fn many_publishers_give_each_element_to_one_of_many_readers() {
    for readers_listen in [true, false] {
        let (runtime, ports) = (runtime(&[]), |urls: Vec<String>| {
            let ports = Vec::from_iter(urls.iter().map(|url| url.rsplit_once(':').unwrap().1));
            format!("wire://127.0.0.1:{{{}}}", ports.join(","))
        });
        let small = r#", "buffer_bytes": 4000000"#;
        let (readers, publishers): ([_; 3], [_; 3]) = if readers_listen {
            let readers =
                [(); 3].map(|()| subscriber(&runtime, WIRE, &format!(r#"{small}, "producers": 3"#)));
            let urls = ports(readers.iter().flat_map(Subscriber::urls).collect());
            (readers, [(); 3].map(|()| publisher(&runtime, &urls, "")))
        } else {
            let publishers = [(); 3].map(|()| publisher(&runtime, WIRE, r#", "bind": true, "readers": 3"#));
            let urls = ports(publishers.iter().flat_map(Publisher::urls).collect());
            ([(); 3].map(|()| subscriber(&runtime, &urls, &format!(r#"{small}, "bind": false"#))), publishers)
        };
        let shares = thread::scope(|scope| {
            for (first, publisher) in (0..).step_by(150).zip(&publishers) {
                scope.spawn(move || {
                    (first..first + 150)
                        .for_each(|n| send(publisher, n, SIZES[n as usize % 5], TIMEOUT).unwrap());
                    close(publisher);
                });
            }
            readers.each_ref().map(|reader| scope.spawn(|| to_the_end(reader))).map(|it| it.join().unwrap())
        });
        for (share, source) in shares.iter().flat_map(|share| (0..3).map(move |source| (share, source))) {
            assert!(share.iter().filter(|&n| n / 150 == source).is_sorted());
        }
        let mut all = shares.concat();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..450));
    }
}

#[test]
fn a_stalled_reader_holds_up_neither_the_others_nor_the_end() {
    let runtime = runtime(&[]);
    let publisher = publisher(&runtime, WIRE, r#", "bind": true, "readers": 2"#);
    let stalled = subscriber(&runtime, &publisher.urls()[0], r#", "bind": false, "buffer_elements": 2"#);
    (0..50).for_each(|n| send(&publisher, n, 1000, TIMEOUT).unwrap());
    eventually("the first has its fill", || runtime.stats()["shm"].bytes_received > 2000);
    let busy = subscriber(&runtime, &publisher.urls()[0], r#", "bind": false"#);
    close(&publisher);
    assert_eq!((to_the_end(&stalled), to_the_end(&busy)), (vec![0, 1], Vec::from_iter(2..50)));
}

#[test]
fn subscribers_that_share_a_stream_lose_nothing_between_them() {
    let (runtime, shared) = (runtime(&[]), r#", "shared_as": "one dataset""#);
    let keeper = subscriber(&runtime, WIRE, shared);
    for epoch in [0, 10] {
        let publisher = publisher(&runtime, &keeper.urls()[0], "");
        (epoch..epoch + 3).for_each(|n| send(&publisher, n, 0, TIMEOUT).unwrap());
        close(&publisher);
    }
    assert_eq!(next(&subscriber(&runtime, WIRE, shared), TIMEOUT), Ok(Some(0)));
    assert_eq!(to_the_end(&subscriber(&runtime, WIRE, shared)), [1, 2]);
    assert_eq!(next(&keeper, TIMEOUT), Ok(None));
    assert_eq!(to_the_end(&subscriber(&runtime, WIRE, shared)), [10, 11, 12]);
}
