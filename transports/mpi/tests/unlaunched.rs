//! What happens outside an MPI job.

use tfwire_api::{ErrorKind, Provider};
use tfwire_conformance::Rig;
use tfwire_mpi::Mpi;

#[test]
fn outside_a_job_the_error_says_how_to_start_one() {
    let host = Rig::new(Mpi).host();
    for error in [Mpi.check(host.clone()).err(), Mpi.open(host).err()].map(Option::unwrap) {
        assert_eq!(error.kind, ErrorKind::Unusable);
        assert!(error.message.contains("mpirun"), "{error}");
    }
    assert!(!mpi::environment::is_initialized());
}

#[test]
fn the_settings_of_tensorflow_networking_are_declared() {
    let settings = Mpi.settings();
    for name in ["MPI_DISABLED", "MPI_OPTIMAL_PATH"] {
        assert!(settings.iter().any(|setting| setting.name == name), "{name}");
    }
}
