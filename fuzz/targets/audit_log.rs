#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| baton_transfer::audit::invariants::check_log(bytes));
