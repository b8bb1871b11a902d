//! The kernels and their host code on whatever driver is loaded: the emulator's, or a GPU's.

use parking_lot::Mutex;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{module::Module, *};
use crate::{
    Allocator, Backend, Batch, CacheDtype, Draw, Encoding, Filter, IndexerOps, Ops, Paged, Pairing,
    Rope, RowFormat, ScaleEncoding, Scales, SelfTest, Shapes, Weights,
};

/// Tests run at once, and no other may allocate on a GPU while its ranks gather.
fn ranks(count: u16, block_scaled: bool) -> Vec<Cuda> {
    let first = if count == 1 { 0 } else { 1 };
    let kernel_cache = std::env::current_exe().unwrap().parent().unwrap().with_file_name("kernels");
    Cuda::ranks(
        &Gpus { block_scaled, ..Gpus::new((first..first + count).collect(), kernel_cache) },
        crate::Split::Tensor,
    )
    .unwrap()
}

fn check(shapes: Vec<Shapes>, mut ranks: Vec<Cuda>) {
    let failed = Mutex::new(Vec::new());
    let report =
        |_, found: crate::Finding| failed.lock().extend(Some(found).filter(|f| !f.passed()));
    SelfTest::short(shapes).on_gpus(&mut ranks, &report).unwrap();
    assert!(failed.lock().is_empty(), "{:#?}", failed.lock());
}

#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn every_kernel_agrees_with_the_cpu_at_real_and_odd_sizes() {
    let odd = |dtype| {
        let keys = RowFormat { dtype, width: 77, bf16_tail: 6 };
        let index = RowFormat { dtype, width: 42, bf16_tail: 0 };
        Shapes { keys, value_width: 71, index_keys: Some(index) }
    };
    let odd = [CacheDtype::F32, CacheDtype::Bf16, CacheDtype::Fp8].map(odd);
    let mla_without_indexer = Shapes { index_keys: None, ..odd[1] };
    let shapes = Shapes::of_real_models().into_iter().chain(odd).chain([mla_without_indexer]);
    check(shapes.collect(), ranks(1, false));
}

#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn block_scaled_products_agree_with_a_cpu_that_rounds_the_same_way() {
    check(Vec::new(), ranks(1, true));
}

#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn three_ranks_add_their_parts_in_order() {
    check(Vec::new(), ranks(3, false));

    let mut precise = ranks(3, false);
    precise.iter_mut().for_each(Backend::be_precise);
    let report = |_, found: crate::Finding| assert!(found.passed(), "{found:?}");
    SelfTest::of_exchange().on_gpus(&mut precise, &report).unwrap();
}

#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn any_view_of_any_weights_gives_the_right_product_and_the_same_bits_in_any_batch() {
    const TOKENS: usize = 100;
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let codes = Vec::from_iter((0..2 * 144 * 640).map(|_| random.random::<u8>() & 0xBB));
    let input = Vec::from_iter((0..TOKENS * 640).map(|_| f32::from(random.random::<i8>()) / 64.0));
    let [powers, e4m3s] = [120..124, 0x20..0x40]
        .map(|range| Vec::from_iter((0..6000).map(|_| random.random_range(range.clone()))));
    let scales = |encoding, bytes, block_rows, block_columns| {
        Some(Scales { encoding, bytes, block_rows, block_columns, overall: 1.0 })
    };
    for (encoding, scales) in [
        (Encoding::F16, None),
        (Encoding::Bf16, None),
        (Encoding::Fp8, scales(ScaleEncoding::E8M0, &powers[..], 128, 128)),
        (Encoding::MxFp4, scales(ScaleEncoding::E8M0, &powers, 1, 32)),
        (Encoding::NvFp4, scales(ScaleEncoding::E4M3, &e4m3s, 1, 16)),
    ] {
        let all = Weights::new([144, 640], encoding, &codes, scales);
        let views = [
            all.rows(112..141),
            all.rows(3..20).columns(37..130),
            all.rows(64..144).columns(0..20).transposed(),
            all.rows(0..9).high_precision(),
        ];
        for (view, block_scaled) in
            views.iter().map(|view| (view, false)).chain([(&views[0], true)])
        {
            let outputs = view.outputs();
            let inputs = view.inputs();
            let cuda = &mut ranks(1, block_scaled)[0];
            // These are not bf16 numbers, so only a product that is taken twice gets them right.
            let input = Vec::from_iter(
                input.iter().map(|x| x * if view.is_high_precision { 1.003 } else { 1.0 }),
            );
            let matrix = cuda.matrix(view).unwrap();
            let [mut rows, mut out] =
                [inputs, outputs].map(|width| cuda.rows(TOKENS, width).unwrap());
            let [whole, chunked @ ..] = [TOKENS, 33, 7].map(|chunk| {
                let multiply = |values| {
                    cuda.write(values, &mut rows).unwrap();
                    cuda.matmul(&rows, &mut [(&matrix, &mut out)]);
                    cuda.read(&out).unwrap()
                };
                Vec::from_iter(input[..TOKENS * inputs].chunks(chunk * inputs).flat_map(multiply))
            });
            assert!(chunked.iter().all(|other| *other == whole), "{encoding}");
            for (at, &found) in whole.iter().enumerate().filter(|_| !block_scaled) {
                let term =
                    |k| f64::from(view.value(at % outputs, k) * input[at / outputs * inputs + k]);
                let (sum, size) = (0..inputs)
                    .map(term)
                    .fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
                assert!(
                    (f64::from(found) - sum).abs() <= 1e-5 * size,
                    "{encoding}: {found} is not {sum}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn a_nan_among_the_index_keys_spoils_the_choice_rather_than_losing_it() {
    let cuda = &mut ranks(1, false)[0];
    let row = RowFormat { dtype: CacheDtype::Bf16, width: 128, bf16_tail: 0 };
    let keys = Paged {
        offset: 0,
        page_bytes: 16 * 256,
        entries_per_page: 16,
        tokens_per_entry: 1,
        heads: 1,
        row,
    };
    let cache = cuda.new_cache(16 * 256).unwrap();
    let mut batch = Batch::default();
    batch.push(&[0], 15, 0, &[0]);
    cuda.begin(&batch);
    let ([mut queries, mut angles, mut weights], mut topk) =
        ([128, 2, 1].map(|width| cuda.rows(1, width).unwrap()), cuda.topk_indices(1, 3).unwrap());
    cuda.write(&[1.0; 128], &mut queries).and(cuda.write(&[1.0], &mut weights)).unwrap();
    cuda.write(&[1.0, 0.0], &mut angles).unwrap();
    for (byte, expected) in [(0, &[0, 1, 2][..]), (0xFF, &[])] {
        cache.fill(0..16 * 256, 0);
        cache.fill(9 * 256..9 * 256 + 2, byte);
        let rotation = (&angles, Rope::leading(128, Pairing::Interleaved));
        cuda.index_topk(&mut queries, rotation, &weights, keys, crate::Candidates::All, &mut topk);
        assert_eq!(cuda.read_topk_indices(&topk).unwrap(), [expected]);
    }
}

#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn a_compiled_kernel_is_kept_and_a_damaged_one_is_made_again() {
    let folder = tempfile::tempdir().unwrap();
    let compiler = Compiler::new(120, folder.path().into()).unwrap();
    let cubin = compiler.cubin(Module::Checksum).unwrap();
    let path = std::fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    std::fs::write(&path, [&blake3::hash(b"kept").as_bytes()[..], b"kept"].concat()).unwrap();
    assert_eq!(compiler.cubin(Module::Checksum).unwrap(), b"kept");
    std::fs::write(&path, [&blake3::hash(b"kept").as_bytes()[..], b"torn"].concat()).unwrap();
    assert_eq!(compiler.cubin(Module::Checksum).unwrap().len(), cubin.len());
}

/// The pool is said to begin 2^32 bytes before the cache, so only its page 65,536 exists.
#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn offsets_pass_two_to_the_thirty_second() {
    let cuda = &mut ranks(1, false)[0];
    let row = RowFormat { dtype: CacheDtype::Bf16, width: 128, bf16_tail: 0 };
    let offset = (1usize << 32).wrapping_neg();
    let pool = Paged {
        offset,
        page_bytes: 1 << 16,
        entries_per_page: 16,
        tokens_per_entry: 1,
        heads: 1,
        row,
    };
    let _cache = cuda.new_cache(1 << 16).unwrap();
    let mut batch = Batch::default();
    batch.push(&[0], 0, 0, &[1 << 16]);
    cuda.begin(&batch);
    let [mut rows, mut out] = [cuda.rows(1, 128).unwrap(), cuda.rounded_rows(1, 128).unwrap()];
    cuda.write(&[0.5; 128], &mut rows).unwrap();
    cuda.store(&rows, pool);
    cuda.attend_gqa(&rows, pool, pool, &mut out);
    assert_eq!(cuda.read(&out).unwrap(), [0.5; 128]);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
#[allow(unsafe_code)]
fn a_step_and_a_checksum_do_not_wait_for_a_room_that_is_being_copied() {
    const ROOM_BYTES: usize = 54_321;
    let cuda = &mut ranks(1, false)[0];
    let cache = cuda.new_cache(1 << 16).unwrap();
    let mut rows = cuda.rows(1, 4).unwrap();
    // SAFETY: these are the emulator's declarations, and the backend keeps it loaded.
    let (hold_copies, await_held_copy) = unsafe {
        let emulator = libloading::Library::new("libcuda.so.1").unwrap();
        (
            *emulator.get::<extern "C" fn(usize)>("emulated_hold_copies").unwrap(),
            *emulator.get::<extern "C" fn()>("emulated_await_held_copy").unwrap(),
        )
    };
    hold_copies(ROOM_BYTES);
    let (done, has_stepped) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| cache.copy_in(&[(0, &[1; ROOM_BYTES])]));
        await_held_copy();
        scope.spawn(|| {
            let mut batch = Batch::default();
            batch.push(&[0], 0, 0, &[0]);
            cache.fill(60_000..60_004, 0);
            cuda.begin(&batch);
            cuda.write(&[0.5; 4], &mut rows).unwrap();
            done.send((
                cuda.read(&rows).unwrap(),
                cache.checksums(&[60_000..60_002, 60_002..60_004]),
            ))
        });
        let stepped = has_stepped.recv_timeout(std::time::Duration::from_secs(120));
        hold_copies(0);
        assert_eq!(stepped, Ok((vec![0.5; 4], vec![crc32fast::hash(&[0; 2]); 2])));
    });
}

#[test]
#[ignore = "needs a CUDA driver: run it with `make test-cuda`"]
fn a_mask_that_allows_nothing_fails_its_own_draw_under_any_filter() {
    let cuda = &mut ranks(1, false)[0];
    let mut batch = Batch::default();
    batch.push(&[0; 4], 0, 0, &[0]);
    cuda.begin(&batch);
    let mut logits = cuda.rows(4, 64).unwrap();
    cuda.write(&Vec::from_iter((0..256).map(|at| (at % 64) as f32)), &mut logits).unwrap();
    let plain = Filter { temperature: 1.0, ..Filter::GREEDY };
    let masked = [plain, Filter { top_k: 3, ..plain }, Filter { top_p: 0.5, ..plain }]
        .map(|filter| Draw { allowed: Some([0, 0].into()), filter, ..Draw::default() });
    let drawn = cuda.sample(&logits, &[&masked[..], &[Draw::default()]].concat()).unwrap();
    let tokens = Vec::from_iter(drawn.into_iter().map(|drawn| drawn.ok().map(|own| own.token)));
    assert_eq!(tokens, [None, None, None, Some(63)]);
}
