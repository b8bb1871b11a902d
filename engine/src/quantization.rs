//! The formats of a release's matrices, by its config and by its tensors.

use std::{collections::BTreeMap, path::Path};

use baton_kernels::{Encoding, ScaleEncoding};
use regex::RegexSet;
use safetensors::Dtype;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    LoadError,
    checkpoint::{Checkpoint, JsonFile, Tensor},
};

pub const FP8_BLOCK: [usize; 2] = [128, 128];
const SMALL_FP8_BLOCK: [usize; 2] = [32, 32];
const MXFP4_BLOCK: [usize; 2] = [1, 32];
const NVFP4_BLOCK: [usize; 2] = [1, 16];

/// Where NVIDIA's ModelOpt says what it quantised, if `config.json` does not.
const MODELOPT_FILE: &str = "hf_quant_config.json";
const COMPRESSED_NVFP4: &str = "nvfp4-pack-quantized";
/// The matrices that no release quantises, whatever its config says.
const NEVER_QUANTISED: [&str; 10] = [
    "embed",
    "*.embed_tokens",
    "head",
    "lm_head",
    "*.gate",
    "*.compressor.*",
    "*.attn.indexer.wk",
    "*.weights_proj",
    "*.eh_proj",
    "*.markov_head.*",
];

#[derive(Deserialize)]
struct Config {
    expert_dtype: Option<String>,
    quantization_config: Option<Keys>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    quant_method: Option<String>,
    expert_dtype: Option<String>,
    scale_fmt: Option<String>,
    weight_block_size: Option<[usize; 2]>,
    /// The whole names of the matrices that are not FP8.
    modules_to_not_convert: Option<Vec<String>>,
    quant_algo: Option<String>,
    /// Patterns for the names of the matrices that are not NVFP4.
    #[serde(alias = "exclude_modules")]
    ignore: Option<Vec<String>>,
    /// Under mixed precision, the prefixes of the names of the NVFP4 matrices.
    quantized_layers: BTreeMap<String, IgnoredAny>,
    /// These three are of compressed-tensors.
    format: Option<String>,
    config_groups: BTreeMap<String, Group>,
    transform_config: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    format: Option<String>,
    targets: Vec<String>,
}

#[derive(Deserialize)]
struct ModelOptFile {
    quantization: Keys,
}

pub struct Quantization {
    nvfp4: Selection,
    mxfp4: Selection,
    fp8: Selection,
    fp8_scales: ScaleEncoding,
    pub fp8_block: [usize; 2],
}

/// Some of a model's matrices, by patterns of their names.
struct Selection {
    included: RegexSet,
    excluded: RegexSet,
}

/// A pattern is a name with wildcards. In compressed-tensors it may be the class of all matrices,
/// or `re:` and an expression for the start of a name.
fn expression(pattern: &str) -> String {
    match pattern.strip_prefix("re:") {
        Some(start) => format!("^(?:{start})"),
        None if pattern == "Linear" => String::new(),
        None => format!("^{}$", regex::escape(pattern).replace(r"\*", ".*")),
    }
}

impl Selection {
    fn new(included: &[String], excluded: &Option<Vec<String>>) -> Result<Self, regex::Error> {
        let excluded =
            NEVER_QUANTISED.into_iter().chain(excluded.iter().flatten().map(String::as_str));
        Ok(Self {
            included: RegexSet::new(included.iter().map(|own| expression(own)))?,
            excluded: RegexSet::new(excluded.map(expression))?,
        })
    }

    fn has(&self, name: &str) -> bool {
        self.included.is_match(name) && !self.excluded.is_match(name)
    }
}

impl Keys {
    /// The patterns of the NVFP4 matrices, or else the name of a format that Baton lacks.
    fn nvfp4(&self) -> Result<Vec<String>, String> {
        match (self.quant_method.as_deref(), self.quant_algo.as_deref()) {
            (Some("fp8"), _)
                if !matches!(self.weight_block_size, Some(FP8_BLOCK | SMALL_FP8_BLOCK)) =>
            {
                Err("fp8 without a scale for each 128 x 128 or 32 x 32".into())
            }
            (None | Some("fp8"), None) => Ok(Vec::new()),
            (None | Some("modelopt"), Some("NVFP4")) => Ok(vec!["*".into()]),
            (None | Some("fp8" | "modelopt"), Some("MIXED_PRECISION")) => {
                Ok(self.quantized_layers.keys().map(|name| format!("{name}.*")).collect())
            }
            (Some("compressed-tensors"), _) => self.compressed_nvfp4(),
            (method, algorithm) => Err(algorithm.or(method).unwrap_or_default().into()),
        }
    }

    fn compressed_nvfp4(&self) -> Result<Vec<String>, String> {
        if self.transform_config.as_ref().is_some_and(|own| !own.is_empty()) {
            return Err("compressed-tensors with transforms".into());
        }
        let groups = || self.config_groups.values();
        let mut formats = groups().map(|own| own.format.as_deref().or(self.format.as_deref()));
        match formats.find(|&format| format != Some(COMPRESSED_NVFP4)) {
            Some(other) => Err(format!("compressed-tensors {}", other.unwrap_or_default())),
            None => Ok(groups().flat_map(|own| own.targets.clone()).collect()),
        }
    }
}

impl Quantization {
    /// Refuses a format that Baton lacks by its name.
    pub fn read(folder: &Path, file: &JsonFile) -> Result<Self, LoadError> {
        let config: Config = file.parse()?;
        let keys = match config.quantization_config {
            Some(keys) => keys,
            None if folder.join(MODELOPT_FILE).exists() => {
                JsonFile::read(folder.join(MODELOPT_FILE))?.parse::<ModelOptFile>()?.quantization
            }
            None => Keys::default(),
        };
        let lacking =
            |name| file.unsupported(format!("Baton has no weights in the format {name:?}"));
        let nvfp4 = keys.nvfp4().map_err(lacking)?;
        let is_fp8 = keys.quant_method.as_deref() == Some("fp8");
        let expert_dtype = config.expert_dtype.as_deref().or(keys.expert_dtype.as_deref());
        let has_fp4_experts = is_fp8 && expert_dtype == Some("fp4");
        let select = |included: &[String], excluded| {
            Selection::new(included, excluded).map_err(|error| file.invalid(error))
        };
        Ok(Self {
            nvfp4: select(&nvfp4, &keys.ignore)?,
            mxfp4: select(has_fp4_experts.then(|| "*.experts.*".into()).as_slice(), &None)?,
            fp8: select(is_fp8.then(|| "*".into()).as_slice(), &keys.modules_to_not_convert)?,
            fp8_block: keys.weight_block_size.filter(|_| is_fp8).unwrap_or(FP8_BLOCK),
            fp8_scales: match keys.scale_fmt.as_deref() {
                Some("ue8m0") => ScaleEncoding::E8M0,
                _ => ScaleEncoding::F32,
            },
        })
    }

    /// A matrix's encoding, and that of its scales with the block that each covers.
    pub fn of(&self, name: &str) -> Option<(Encoding, (ScaleEncoding, [usize; 2]))> {
        if self.nvfp4.has(name) {
            Some((Encoding::NvFp4, (ScaleEncoding::E4M3, NVFP4_BLOCK)))
        } else if self.mxfp4.has(name) {
            Some((Encoding::MxFp4, (ScaleEncoding::E8M0, MXFP4_BLOCK)))
        } else {
            self.fp8.has(name).then_some((Encoding::Fp8, (self.fp8_scales, self.fp8_block)))
        }
    }
}

/// A quantised tensor's encoding, the name of its scales and the block that each one covers.
/// They follow from its type and its siblings: a release's config does not list them all.
pub fn stored_format(
    checkpoint: &Checkpoint,
    name: &str,
    codes: &Tensor<'_>,
) -> Option<(Encoding, &'static str, [usize; 2])> {
    let has = |suffix| checkpoint.tensor(&format!("{name}.{suffix}")).is_ok();
    Some(match codes.dtype() {
        Dtype::F8_E4M3 if has("weight_scale_inv") => {
            (Encoding::Fp8, "weight_scale_inv", checkpoint.fp8_block)
        }
        Dtype::F8_E4M3 => (Encoding::Fp8, "scale", checkpoint.fp8_block),
        Dtype::I8 => (Encoding::MxFp4, "scale", MXFP4_BLOCK),
        Dtype::U8 if has("scale") => (Encoding::MxFp4, "scale", MXFP4_BLOCK),
        Dtype::U8 => (Encoding::NvFp4, "weight_scale", NVFP4_BLOCK),
        _ => return None,
    })
}

pub fn scale_encoding(codes: Encoding, scales: &Tensor<'_>) -> Result<ScaleEncoding, LoadError> {
    match (codes, scales.dtype()) {
        (Encoding::Fp8, Dtype::F32 | Dtype::BF16) => Ok(ScaleEncoding::F32),
        (Encoding::Fp8 | Encoding::MxFp4, Dtype::F8_E8M0) => Ok(ScaleEncoding::E8M0),
        (Encoding::NvFp4, Dtype::F8_E4M3) => Ok(ScaleEncoding::E4M3),
        (_, other) => Err(scales.bad(format!("is {other}, which cannot scale {codes} weights"))),
    }
}
