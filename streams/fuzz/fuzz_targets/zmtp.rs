#![no_main]

#[path = "../../src/zmtp/codec.rs"]
#[expect(dead_code, reason = "only what reads is fuzzed")]
mod codec;

use std::io::{self, sink};

use codec::{Header, SocketType};

fn converse(mut input: &[u8]) -> io::Result<()> {
    codec::handshake(SocketType::Pull, &mut input, &mut sink())?;
    while codec::await_frame(&mut input) {
        match Header::read(&mut input)? {
            header if header.is_command() => {
                codec::answer_ping(&header.read_short(&mut input)?, &mut sink())?
            }
            header => codec::skip(&mut input, header.len)?,
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = converse(input);
});
