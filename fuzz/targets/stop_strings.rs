#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| baton_parse::invariants::check_stops(bytes));
