use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use tfwire::{Code, Result, Runtime, Settings};
use tfwire_collectives::World;

use crate::harness::{SUM, of_ints, values};

/// The port is left in TIME_WAIT, so that no endpoint which asks for any port gets it.
fn free_address() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let _client = TcpStream::connect(address).unwrap();
    drop(listener.accept().unwrap());
    address.to_string()
}

fn join(coordinator: &str, rank: usize, size: usize, timeout: &str) -> Result<World> {
    join_with(coordinator, rank, size, &[("TFWIRE_INIT_TIMEOUT", timeout)])
}

fn join_with(coordinator: &str, rank: usize, size: usize, more: &[(&str, &str)]) -> Result<World> {
    let (host, rank, size) = ((rank % 2).to_string(), rank.to_string(), size.to_string());
    let launcher = [
        ("PMI_RANK", &*rank),
        ("PMI_SIZE", &size),
        ("TFWIRE_COORDINATOR", coordinator),
        ("TFWIRE_HOST_ID", &host),
    ];
    World::join(&Runtime::new(Settings::from_variables([&launcher, more].concat())?))
}

#[test]
fn subsets_work_without_the_other_ranks_and_a_world_can_be_joined_again() {
    let coordinator = &free_address();
    thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || {
                for _ in 0..2 {
                    let world = join(coordinator, rank, 3, "60").unwrap();
                    let places: [(&[_], &[_]); 3] = [(&[0, 2], &[0, 1]), (&[1], &[0, 1]), (&[0, 2], &[2])];
                    assert_eq!((world.local_ranks(), world.cross_ranks()), places[rank]);
                    assert!(world.subset(&[2, 1]).is_err() && world.subset(&[rank, 3]).is_err());
                    match world.subset(&[1, 2]) {
                        Err(error) => assert_eq!(error.message, "rank 0 is not in the subset [1, 2]"),
                        Ok(pair) => {
                            // Meanwhile rank 0 leaves.
                            thread::sleep(Duration::from_millis(300));
                            assert_eq!(
                                values::<i32>(&pair.run(of_ints("a", SUM, &[], &[rank as i32])).unwrap()),
                                [3]
                            );
                        }
                    }
                }
            });
        }
    });
}

#[test]
fn a_rank_that_never_comes_is_named_to_all() {
    let coordinator = &free_address();
    thread::scope(|scope| {
        for rank in [0, 2] {
            scope.spawn(move || {
                let error = join(coordinator, rank, 4, "2").err().unwrap();
                assert!(
                    error.code == Code::DeadlineExceeded && error.message.ends_with("rank 1 and rank 3"),
                    "{error}"
                );
            });
        }
    });
    let alone = join(coordinator, 1, 2, "100ms").err().unwrap();
    assert!(alone.message.contains(&format!("rank 0 at {coordinator}")), "{alone}");
}

#[test]
fn strays_are_turned_away_and_hold_nobody_up() {
    let coordinator = &free_address();
    thread::scope(|scope| {
        let first = scope.spawn(|| join(coordinator, 0, 2, "60").unwrap().size());
        assert!(join(coordinator, 1, 3, "60").err().unwrap().message.contains("has a job of 2 ranks, not 3"));
        assert!(join(coordinator, 0, 2, "60").err().unwrap().message.contains("set TFWIRE_COORDINATOR"));
        let _silent = TcpStream::connect(coordinator).unwrap();
        for garbage in [&b"GET / HTTP/1.1\r\n"[..], &[7; 20_000]] {
            let _ = TcpStream::connect(coordinator).unwrap().write_all(garbage);
        }
        assert_eq!((join(coordinator, 1, 2, "60").unwrap().rank(), first.join().unwrap()), (1, 2));
    });
}

#[test]
fn only_those_that_know_the_secret_get_a_seat() {
    let coordinator = &free_address();
    let knowing = |secret, rank| join_with(coordinator, rank, 2, &[("TFWIRE_SECRET", secret)]);
    thread::scope(|scope| {
        let first = scope.spawn(|| knowing("ours", 0).unwrap().size());
        for secret in ["theirs", ""] {
            let error = knowing(secret, 1).err().unwrap();
            assert!(
                error.code == Code::Unauthenticated && error.message.contains("TFWIRE_SECRET"),
                "{error}"
            );
        }
        assert_eq!((knowing("ours", 1).unwrap().rank(), first.join().unwrap()), (1, 2));
    });
}

#[test]
fn a_rank_that_gives_up_frees_its_seat_and_a_late_first_rank_is_waited_for() {
    let coordinator = &free_address();
    thread::scope(|scope| {
        let early = scope.spawn(|| join(coordinator, 1, 3, "1").err().unwrap());
        thread::sleep(Duration::from_millis(300));
        let first = scope.spawn(|| join(coordinator, 0, 3, "60").unwrap().size());
        assert_eq!(early.join().unwrap().code, Code::DeadlineExceeded);
        // Until rank 0 has seen it go, the seat is taken.
        let again = scope.spawn(|| (0..100).find_map(|_| join(coordinator, 1, 3, "60").ok()).unwrap().size());
        thread::sleep(Duration::from_secs(1));
        assert_eq!(
            [join(coordinator, 2, 3, "60").unwrap().size(), first.join().unwrap(), again.join().unwrap()],
            [3; 3]
        );
    });
}

/// What ranks 0 to 2 come to, if one of them has these variables. Rank 2 is late.
fn errors_if(odd_rank: usize, variables: &[(&str, &str)], size: usize) -> Vec<String> {
    let coordinator = &free_address();
    thread::scope(|scope| {
        let start = |rank| {
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(if rank == 2 { 500 } else { 0 }));
                let variables = if rank == odd_rank { variables } else { &[] };
                join_with(coordinator, rank, size, variables).err().unwrap().message
            })
        };
        [0, 1, 2].map(start).map(|rank| rank.join().unwrap()).into()
    })
}

#[test]
fn a_rank_that_cannot_start_is_named_to_all_with_its_cause() {
    thread::scope(|scope| {
        for (odd_rank, variable, size, cause) in [
            (0, ("TFWIRE_TIMELINE", "/dev/null/trace.json"), 3, "cannot write the timeline"),
            (1, ("TFWIRE_TRANSPORTS", "pigeon"), 3, "pigeon"),
            (1, ("TFWIRE_INIT_TIMEOUT", "1"), 4, "TFWIRE_INIT_TIMEOUT"),
        ] {
            scope.spawn(move || {
                for (rank, error) in errors_if(odd_rank, &[variable], size).into_iter().enumerate() {
                    let is_named = error.starts_with(&format!("rank {odd_rank} has failed during init: "));
                    assert!(error.contains(cause) && is_named == (rank != odd_rank), "{error}");
                }
            });
        }
    });
}
