#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| baton_engine::invariants::check_cache_file(bytes));
