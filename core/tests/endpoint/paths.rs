//! The ways in which a tensor can move. The plug-ins are those that Cargo puts beside this program.

use std::env;

/// A size, or a sixteenth of it in the emulated guest, which moves about 30 MB/s.
pub(crate) fn scaled(len: usize) -> usize {
    if env::var_os("TFWIRE_TEST_EMULATED").is_some() { len / 16 } else { len }
}

/// Defines the given tests once for each path.
macro_rules! on_every_path {
    ($($test:ident),* $(,)?) => {
        on_every_path!(@paths [$($test)*]
            tcp: "tcp", [];
            striped: "tcp", [("TFWIRE_TCP_STREAMS", "3"), ("TFWIRE_HELPERS", "2")];
            tls: "tcp", [("TFWIRE_TCP_TLS", "1"), ("TFWIRE_SECRET", "ours"), ("TFWIRE_CHECKSUM", "1")];
            shm: "shm", [];
            shm_rings: "shm", [("TFWIRE_SHM_READS", "0")];
            zmq: "zmq", [];
            ucx_tcp: "ucx", [("UCX_NET_DEVICES", "lo"), ("UCX_TLS", "tcp")];
            ucx_shm: "ucx", [("UCX_NET_DEVICES", "lo")];
            unix: "unix", [];
            #[ignore = "tests/guest/test.sh runs it where there is an RDMA device"]
            guest_verbs: "verbs", [];
            #[ignore = "tests/guest/test.sh runs it where there is an RDMA device"]
            guest_ucx: "ucx", [("UCX_TLS", "rc_verbs"), ("UCX_NET_DEVICES", "rxe0:1"), ("TFWIRE_ADDRESS", "192.0.2.1")];
        );
    };
    (@paths $tests:tt $($(#[$mark:meta])? $module:ident: $transport:literal, [$($variable:expr),*];)*) => {
        $(
            mod $module {
                use super::on_every_path;
                const VARIABLES: &[(&str, &str)] = &[("TFWIRE_TRANSPORTS", $transport), $($variable),*];
                on_every_path!(@tests $tests [$(#[$mark])?] $transport);
            }
        )*
    };
    (@tests [$($test:ident)*] $marks:tt $transport:literal) => {
        $(on_every_path!(@test $test $marks $transport);)*
    };
    (@test $test:ident [$($mark:tt)*] $transport:literal) => {
        #[test]
        $($mark)*
        fn $test() {
            super::$test($transport, VARIABLES);
        }
    };
}
pub(crate) use on_every_path;
