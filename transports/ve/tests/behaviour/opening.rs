//! Opening the card, and falling back when DMA is unavailable.

use super::*;

fn check() -> Result<()> {
    Ve.check(Rig::new(Ve).host())
}

fn assert_falls_back(machine: Machine, remedy: &str) {
    machine.run(|folder| {
        let advice = open().unwrap().expect("there is advice");
        assert!(advice.contains("without DMA") && advice.contains(remedy), "{advice}");
        assert_eq!(open(), Ok(None), "it is given once");
        round_trip(MIB).unwrap();
        assert_eq!([folder.lengths("write"), folder.lengths("read")], [[MIB]; 2]);
    });
}

#[test]
fn without_huge_pages_it_says_how_many_to_add() {
    assert_falls_back(Machine::with_switches(&["no-huge-pages"]), "128 huge pages");
}

#[test]
fn a_buffer_that_no_machine_has_is_done_without() {
    assert_falls_back(
        Machine::with_variables(&[("TF_DMA_BUF_SIZE", "18446744073709551615")]),
        "lower TF_DMA",
    );
}

#[test]
fn with_an_older_aveo_it_names_a_newer() {
    assert_falls_back(Machine::with_old_aveo(), "AVEO 2.10");
}

#[test]
fn without_the_library_on_the_ve_it_names_that() {
    assert_falls_back(Machine::with_switches(&["no-libveio"]), "libveio.so");
}

#[test]
fn dma_that_does_not_work_is_found_out() {
    assert_falls_back(Machine::with_switches(&["lossy-dma"]), "a trial DMA");
}

#[test]
fn checking_and_linking_start_no_process() {
    Machine::default().run(|folder| {
        check().unwrap();
        End::new(&*Rig::new(Ve).open(), Side::Dialer);
        assert!(folder.journal().is_empty());
    });
}

#[test]
fn a_missing_library_is_named() {
    for (file, cause) in [("/no/such/file.so", "cannot load libveo"), ("libc.so.6", "is not a libveo")] {
        let error = Ve.check(Rig::new(Ve).setting("TFWIRE_VE_LIBRARY", file).host()).unwrap_err();
        assert!(error.message.contains(file) && error.message.contains(cause), "{error}");
    }
}

#[test]
fn a_missing_card_is_named_and_can_be_tried_again() {
    Machine::with_switches(&["no-card", "dead"]).run(|folder| {
        for error in [check().unwrap_err(), open().unwrap_err()] {
            assert!(
                error.message.starts_with("libveo") && error.message.contains("no /dev/veslot0"),
                "{error}"
            );
        }
        folder.clear("no-card");
        assert!(open().unwrap_err().message.contains("cannot start a process"));
        folder.clear("dead");
        round_trip(1).unwrap();
    });
}
