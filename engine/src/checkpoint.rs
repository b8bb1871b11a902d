//! The files of a checkpoint: its config, and sharded safetensors behind a memory map.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::{Advice, Mmap, UncheckedAdvice};
use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::TensorInfo};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{LoadError, quantization::FP8_BLOCK};

pub const TOKENIZER: &str = "tokenizer.json";
const INDEX: &str = "model.safetensors.index.json";
const SINGLE_SHARD: &str = "model.safetensors";

/// A JSON file that errors can name.
pub struct JsonFile {
    path: PathBuf,
    value: serde_json::Value,
}

pub fn read_text(path: &Path) -> Result<String, LoadError> {
    let text = fs::read_to_string(path).map_err(LoadError::reading(path))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

impl JsonFile {
    /// A model that also sees has the sizes of its text model in a section, which is lifted.
    pub fn read_config(folder: &Path) -> Result<Self, LoadError> {
        let mut config = Self::read(folder.join("config.json"))?;
        let text_keys = config.value["text_config"].as_object().cloned().unwrap_or_default();
        if let Some(keys) = config.value.as_object_mut() {
            text_keys.into_iter().for_each(|(key, value)| _ = keys.entry(key).or_insert(value));
        }
        Ok(config)
    }

    pub fn read(path: PathBuf) -> Result<Self, LoadError> {
        match serde_json::from_str(&read_text(&path)?) {
            Ok(value) => Ok(Self { path, value }),
            Err(error) => Err(LoadError::Invalid { path, reason: error.to_string() }),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, LoadError> {
        serde_path_to_error::deserialize(&self.value).map_err(|error| self.invalid(error))
    }

    /// The same text for the same settings, however the file spaces and orders them.
    pub fn canonical(&self) -> String {
        let mut value = self.value.clone();
        value.sort_all_objects();
        value.to_string()
    }

    /// Lowers the number at `key` to `most`, if it is larger.
    pub fn lower(&mut self, key: &str, most: usize) {
        if let Some(value) = self.value.get_mut(key).filter(|own| own.as_u64() > Some(most as u64))
        {
            *value = most.into();
        }
    }

    /// Fails with `rule` unless it `holds`.
    pub fn require(&self, holds: bool, rule: &str) -> Result<(), LoadError> {
        if holds { Ok(()) } else { Err(self.invalid(rule)) }
    }

    /// Refuses a file that sets `key` to anything but `value`.
    pub fn only(&self, key: &str, value: impl Into<serde_json::Value>) -> Result<(), LoadError> {
        let found = &self.value[key];
        let value = value.into();
        if found.is_null() || *found == value {
            return Ok(());
        }
        Err(self.unsupported(format!("{key} is {found}, not {value}")))
    }

    pub fn invalid(&self, reason: impl ToString) -> LoadError {
        LoadError::Invalid { path: self.path.clone(), reason: reason.to_string() }
    }

    pub fn unsupported(&self, reason: impl ToString) -> LoadError {
        LoadError::Unsupported { path: self.path.clone(), reason: reason.to_string() }
    }
}

struct Shard {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
}

pub struct Checkpoint {
    pub folder: PathBuf,
    shards: Vec<Arc<Shard>>,
    tensors: HashMap<String, (usize, TensorInfo)>,
    /// The rows and columns of FP8 weights that share a scale.
    pub fp8_block: [usize; 2],
}

/// A tensor that is read where it lies, for as long as the model is served.
pub struct MappedTensor {
    shard: Arc<Shard>,
    /// In its file.
    pub place: Range<usize>,
}

/// A tensor whose bytes leave memory again when it is dropped.
pub struct Tensor<'a> {
    name: &'a str,
    shard: &'a Arc<Shard>,
    info: &'a TensorInfo,
}

impl Checkpoint {
    /// Reads and checks the headers, and none of the weights.
    pub fn open(folder: &Path) -> Result<Self, LoadError> {
        let mut shards = Vec::new();
        let mut tensors = HashMap::new();
        for name in shard_names(folder)? {
            let path = folder.join(name);
            // SAFETY: a checkpoint is not rewritten while a worker has it open.
            let map = match File::open(&path).and_then(|file| unsafe { Mmap::map(&file) }) {
                Ok(map) => map,
                Err(source) => return Err(LoadError::Read { path, source }),
            };
            let (header_bytes, header) = match SafeTensors::read_metadata(&map) {
                Ok(header) => header,
                Err(error) => return Err(LoadError::Invalid { path, reason: explain(&error) }),
            };
            for (name, info) in header.tensors() {
                tensors.insert(name, (shards.len(), info.clone()));
            }
            shards.push(Shard { path, map, data_start: size_of::<u64>() + header_bytes }.into());
        }
        Ok(Self { folder: folder.into(), shards, tensors, fp8_block: FP8_BLOCK })
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor<'_>, LoadError> {
        let (name, (shard, info)) = self.tensors.get_key_value(name).ok_or_else(|| {
            LoadError::MissingTensor { folder: self.folder.clone(), name: name.into() }
        })?;
        Ok(Tensor { name, shard: &self.shards[*shard], info })
    }

    pub fn is_quantised(&self) -> bool {
        let plain = [Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::I64];
        self.tensors.values().any(|(_, info)| !plain.contains(&info.dtype))
    }

    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    /// The bytes of all tensors.
    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| (shard.map.len() - shard.data_start) as u64).sum()
    }
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>, LoadError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if !folder.join(INDEX).exists() {
        return Ok([SINGLE_SHARD.into()].into());
    }
    let index = JsonFile::read(folder.join(INDEX))?;
    let names: BTreeSet<_> = index.parse::<Index>()?.weight_map.into_values().collect();
    match names.iter().find(|name| name.contains('/')) {
        Some(name) => Err(index.invalid(format!("shard {name:?} is outside its folder"))),
        None => Ok(names),
    }
}

fn explain(error: &SafeTensorError) -> String {
    match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            "its size is not what its header says; it may be truncated".into()
        }
        other => format!("it is not a safetensors file ({other})"),
    }
}

impl Tensor<'_> {
    pub fn dtype(&self) -> Dtype {
        self.info.dtype
    }

    pub fn dimensions(&self) -> usize {
        self.info.shape.len()
    }

    pub fn bytes(&self) -> &[u8] {
        let (start, end) = self.info.data_offsets;
        &self.shard.map[self.shard.data_start..][start..end]
    }

    pub fn keep_mapped(&self) -> MappedTensor {
        let (start, len) = (self.shard.data_start + self.info.data_offsets.0, self.bytes().len());
        // Without the advice, the kernel only reads more around each row than is needed.
        let _ = self.shard.map.advise_range(Advice::Random, start, len);
        MappedTensor { shard: self.shard.clone(), place: start..start + len }
    }

    pub fn with_shape(self, shape: &[usize]) -> Result<Self, LoadError> {
        if self.info.shape == shape {
            return Ok(self);
        }
        Err(self.bad(format!("has shape {:?}, but config.json implies {shape:?}", self.info.shape)))
    }

    pub fn bad(&self, problem: String) -> LoadError {
        LoadError::BadTensor { path: self.shard.path.clone(), name: self.name.into(), problem }
    }
}

impl MappedTensor {
    pub fn path(&self) -> &Path {
        &self.shard.path
    }

    pub fn bytes(&self) -> &[u8] {
        &self.shard.map[self.place.clone()]
    }
}

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        let start = self.shard.data_start + self.info.data_offsets.0;
        let len = self.bytes().len();
        // SAFETY: the map is a read-only view of a file, so dropped pages come back unchanged.
        // Failure only leaves them resident until the map goes.
        let _ =
            unsafe { self.shard.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, len) };
    }
}
