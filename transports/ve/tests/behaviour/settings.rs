//! The settings, and what they make the driver do.

use super::*;

fn assert_started(machine: Machine, line: &str) {
    machine.run(|folder| {
        device();
        assert_eq!(folder.journal()[0], line);
    });
}

#[test]
fn the_node_and_the_program_are_chosen() {
    let machine = Machine::with_variables(&[("VE_NODE_NUMBER", "2"), ("VEORUN_BIN", "/bin/sh")]);
    assert_started(machine, "start 2 /bin/sh");
}

#[test]
fn a_scheduler_gives_its_first_node() {
    assert_started(Machine::with_variables(&[("_VENODELIST", "3 1")]), "start 3 aveorun");
}

#[test]
fn under_a_scheduler_the_number_is_still_the_machines() {
    let machine = Machine::with_variables(&[("_VENODELIST", "3 2 1"), ("VE_NODE_NUMBER", "1")]);
    assert_started(machine, "start 1 aveorun");
}

#[test]
fn the_threshold_parts_calls_from_dma() {
    Machine::with_variables(&[("TF_DMA_THRESHOLD", "1001")]).run(|folder| {
        [1000, 1001].into_iter().try_for_each(round_trip).unwrap();
        assert_eq!([folder.lengths("write"), folder.lengths("read")], [[1000]; 2]);
        assert_eq!([folder.lengths("dma-write"), folder.lengths("dma-read")], [[PROBE, 1004]; 2]);
    });
}

#[test]
fn a_copy_passes_through_both_halves_of_a_smaller_buffer() {
    Machine::with_variables(&[("TF_DMA_BUF_SIZE", "1")]).run(|folder| {
        round_trip(3 * MIB + 1).unwrap();
        assert_eq!(folder.lengths("huge-pages"), [2 * MIB]);
        for direction in ["dma-write", "dma-read"] {
            assert_eq!(folder.entries(direction), [[PROBE, 1], [MIB, 2], [MIB, 2], [MIB, 2], [4, 1]]);
        }
    });
}

#[test]
fn no_buffer_means_no_dma_and_no_advice() {
    Machine::with_variables(&[("TF_DMA_BUF_SIZE", "0")]).run(|folder| {
        assert_eq!(open(), Ok(None));
        round_trip(17 * MIB).unwrap();
        assert_eq!(folder.lengths("write"), [16 * MIB, MIB]);
        assert!(folder.entries("huge-pages").is_empty());
    });
}

#[test]
fn a_bad_value_is_named() {
    let bad = [
        ("VE_NODE_NUMBER", "first"),
        ("VE_NODE_NUMBER", "-1"),
        ("VE_NODE_NUMBER", "2"),
        ("_VENODELIST", "0,1"),
        ("VEORUN_BIN", "/no/such/veorun"),
        ("TF_DMA_BUF_SIZE", "256M"),
        ("TF_DMA_THRESHOLD", "-1"),
    ];
    for (name, value) in bad {
        let variables = HashMap::from([("_VENODELIST", "0 1"), (name, value)]);
        let error = Settings::read(|name| variables.get(name).map(|it| it.to_string())).unwrap_err();
        assert!(error.message.starts_with(&format!("{name}={value}: ")), "{error}");
    }
}
