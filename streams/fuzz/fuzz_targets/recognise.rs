#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tfwire_streams_fuzz::decode(input, None));
