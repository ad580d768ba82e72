#![no_main]

use tfwire_streams::Format;

libfuzzer_sys::fuzz_target!(|input: &[u8]| tfwire_streams_fuzz::decode(input, Some(Format::Json)));
