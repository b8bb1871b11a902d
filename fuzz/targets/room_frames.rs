#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| baton_transfer::room::invariants::check_frame(bytes));
