//! Random weights from `config.json` alone, in the formats that the release itself would have.

use std::{collections::BTreeMap, path::Path};

use baton_kernels::{Encoding, ScaleEncoding, Weights};
use serde::Deserialize;
use wildmatch::WildMatch;

use crate::{
    LoadError,
    checkpoint::JsonFile,
    loader::{FP8_BLOCK, MXFP4_BLOCK, NVFP4_BLOCK},
};

/// Where NVIDIA's ModelOpt says what it quantised, if `config.json` does not.
const MODELOPT_FILE: &str = "hf_quant_config.json";
/// The matrices that no release quantises, whatever its config says.
const NEVER_QUANTISED: [&str; 9] = [
    "embed",
    "*.embed_tokens",
    "head",
    "lm_head",
    "*.gate",
    "*.compressor.*",
    "*.weights_proj",
    "*.eh_proj",
    "*.markov_head.*",
];

#[derive(Deserialize)]
struct Config {
    dtype: Option<Float>,
    torch_dtype: Option<Float>,
    expert_dtype: Option<String>,
    quantization_config: Option<Quantization>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Float {
    Float32,
    Float16,
    Bfloat16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Quantization {
    quant_method: Option<String>,
    scale_fmt: Option<String>,
    weight_block_size: Option<[usize; 2]>,
    /// The whole names of the matrices that are not FP8.
    modules_to_not_convert: Option<Vec<String>>,
    quant_algo: Option<String>,
    /// Patterns for the names of the matrices that are not NVFP4.
    #[serde(alias = "exclude_modules")]
    ignore: Vec<String>,
    /// Under mixed precision, the prefixes of the names of the NVFP4 matrices.
    quantized_layers: BTreeMap<String, serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct ModelOptFile {
    quantization: Quantization,
}

pub struct Dummy {
    float: Encoding,
    nvfp4: Selection,
    mxfp4: Selection,
    fp8: Selection,
    fp8_scales: ScaleEncoding,
}

/// Some of a model's matrices, by patterns of their names.
struct Selection {
    included: Vec<WildMatch>,
    excluded: Vec<WildMatch>,
}

impl Selection {
    fn new(included: impl IntoIterator<Item = String>, excluded: &[String]) -> Self {
        let excluded = NEVER_QUANTISED.into_iter().chain(excluded.iter().map(String::as_str));
        Self {
            included: included.into_iter().map(|pattern| WildMatch::new(&pattern)).collect(),
            excluded: excluded.map(WildMatch::new).collect(),
        }
    }

    fn has(&self, name: &str) -> bool {
        let matches = |pattern: &WildMatch| pattern.matches(name);
        self.included.iter().any(matches) && !self.excluded.iter().any(matches)
    }
}

impl Dummy {
    pub fn read(folder: &Path, file: &JsonFile) -> Result<Self, LoadError> {
        let config: Config = file.parse()?;
        let quantization = match config.quantization_config {
            Some(quantization) => quantization,
            None if folder.join(MODELOPT_FILE).exists() => {
                JsonFile::read(folder.join(MODELOPT_FILE))?.parse::<ModelOptFile>()?.quantization
            }
            None => Quantization::default(),
        };
        let method = quantization.quant_method.as_deref();
        let nvfp4 = match (method, quantization.quant_algo.as_deref()) {
            (None | Some("fp8"), None) => Vec::new(),
            (None | Some("modelopt"), Some("NVFP4")) => vec!["*".into()],
            (None | Some("fp8" | "modelopt"), Some("MIXED_PRECISION")) => {
                quantization.quantized_layers.keys().map(|name| format!("{name}.*")).collect()
            }
            (method, algorithm) => {
                let name = algorithm.or(method).unwrap_or_default();
                return Err(
                    file.unsupported(format!("Baton has no weights in the format {name:?}"))
                );
            }
        };
        let is_fp8 = method == Some("fp8");
        if is_fp8 && quantization.weight_block_size != Some(FP8_BLOCK) {
            return Err(file.unsupported("FP8 weights must have a scale for each 128 x 128"));
        }
        let has_fp4_experts = is_fp8 && config.expert_dtype.as_deref() == Some("fp4");
        let unconverted = quantization.modules_to_not_convert.unwrap_or_default();
        Ok(Self {
            float: match config.dtype.or(config.torch_dtype) {
                Some(Float::Float32) => Encoding::F32,
                Some(Float::Float16) => Encoding::F16,
                Some(Float::Bfloat16) | None => Encoding::Bf16,
            },
            nvfp4: Selection::new(nvfp4, &quantization.ignore),
            mxfp4: Selection::new(has_fp4_experts.then(|| "*.experts.*".into()), &[]),
            fp8: Selection::new(is_fp8.then(|| "*".into()), &unconverted),
            fp8_scales: match quantization.scale_fmt.as_deref() {
                Some("ue8m0") => ScaleEncoding::E8M0,
                _ => ScaleEncoding::F32,
            },
        })
    }

    pub fn matrix(&self, name: &str, shape: [usize; 2]) -> Weights<'static> {
        let (encoding, scales) = if self.nvfp4.has(name) {
            (Encoding::NvFp4, Some((ScaleEncoding::E4M3, NVFP4_BLOCK)))
        } else if self.mxfp4.has(name) {
            (Encoding::MxFp4, Some((ScaleEncoding::E8M0, MXFP4_BLOCK)))
        } else if self.fp8.has(name) {
            (Encoding::Fp8, Some((self.fp8_scales, FP8_BLOCK)))
        } else {
            (self.float, None)
        };
        Weights::random(shape, encoding, scales, seed_of(name))
    }

    /// A tensor that is never quantised, with small values. Releases keep all but a norm's in F32.
    pub fn floats(&self, name: &str, shape: [usize; 2], is_norm_weight: bool) -> Weights<'static> {
        let is_of_a_norm = is_norm_weight || name.ends_with("norm.bias");
        let encoding = if is_of_a_norm { self.float } else { Encoding::F32 };
        Weights::random(shape, encoding, None, seed_of(name))
    }

    /// A hash-routing table: for each token id, `width` different experts below `limit`.
    pub fn table(name: &str, [lists, width]: [usize; 2], limit: usize) -> Vec<u32> {
        use rand::SeedableRng;
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed_of(name).into());
        let list = |_| rand::seq::index::sample(&mut random, limit, width);
        (0..lists).flat_map(list).map(|id| id as u32).collect()
    }
}

fn seed_of(name: &str) -> u32 {
    crc32fast::hash(name.as_bytes())
}
