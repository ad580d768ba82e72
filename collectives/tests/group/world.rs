use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use tfwire::{Code, Result, Runtime, Settings};
use tfwire_collectives::World;

use crate::harness::{SUM, of_ints, values};

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

fn join(meeting: &str, rank: usize, size: usize, timeout: &str) -> Result<World> {
    let (host, rank, size) = ((rank % 2).to_string(), rank.to_string(), size.to_string());
    World::join(&Runtime::new(Settings::from_variables([
        ("PMI_RANK", &*rank),
        ("PMI_SIZE", &size),
        ("TFWIRE_COORDINATOR", meeting),
        ("TFWIRE_HOST_ID", &host),
        ("TFWIRE_INIT_TIMEOUT", timeout),
    ])?))
}

#[test]
fn subsets_work_without_the_other_ranks_and_a_world_can_be_joined_again() {
    let meeting = &free_address();
    thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || {
                for _ in 0..2 {
                    let world = join(meeting, rank, 3, "60").unwrap();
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
    let meeting = &free_address();
    thread::scope(|scope| {
        for rank in [0, 2] {
            scope.spawn(move || {
                let error = join(meeting, rank, 4, "2").err().unwrap();
                assert!(
                    error.code == Code::DeadlineExceeded && error.message.ends_with("rank 1 and rank 3"),
                    "{error}"
                );
            });
        }
    });
    let alone = join(meeting, 1, 2, "100ms").err().unwrap();
    assert!(alone.message.contains(&format!("rank 0 at {meeting}")), "{alone}");
}

#[test]
fn strays_are_turned_away_and_hold_nobody_up() {
    let meeting = &free_address();
    thread::scope(|scope| {
        let first = scope.spawn(|| join(meeting, 0, 2, "60").unwrap().size());
        assert!(join(meeting, 1, 3, "60").err().unwrap().message.contains("has a job of 2 ranks, not 3"));
        assert!(join(meeting, 0, 2, "60").err().unwrap().message.contains("set TFWIRE_COORDINATOR"));
        let _silent = TcpStream::connect(meeting).unwrap();
        for garbage in [&b"GET / HTTP/1.1\r\n"[..], &[7; 20_000]] {
            let _ = TcpStream::connect(meeting).unwrap().write_all(garbage);
        }
        assert_eq!((join(meeting, 1, 2, "60").unwrap().rank(), first.join().unwrap()), (1, 2));
    });
}
