use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture;

/// A checkpoint that a test may damage.
pub struct Checkpoint(TempDir);

impl Checkpoint {
    pub fn copy_of(model: &str) -> Self {
        let copy = Self(tempfile::tempdir().unwrap());
        crate::release::copy_files(fixture(model).as_ref(), copy.0.path());
        copy
    }

    /// A fixture's configs, without its weights and its tokenizer.
    pub fn config_of(model: &str) -> Self {
        let copy = Self(tempfile::tempdir().unwrap());
        for name in ["config.json", "hf_quant_config.json"] {
            let original = PathBuf::from(fixture(model)).join(name);
            if original.exists() {
                fs::copy(original, copy.file(name)).unwrap();
            }
        }
        copy
    }

    /// One with these tensors' headers, each a name, a type and a shape, and holes for weights.
    pub fn hollow(config: &Value, shards: &[Vec<(String, &str, Vec<u64>)>]) -> Self {
        let checkpoint = Self(tempfile::tempdir().unwrap());
        let mut index = json!({});
        for (number, tensors) in shards.iter().enumerate() {
            let file = format!("model-{number}.safetensors");
            let mut header = json!({});
            let mut end = 0;
            for (name, dtype, shape) in tensors {
                let bits: u64 = dtype
                    .trim_start_matches(char::is_alphabetic)
                    .split('_')
                    .next()
                    .unwrap()
                    .parse()
                    .unwrap();
                let start = end;
                end += shape.iter().product::<u64>() * bits / 8;
                header[name] =
                    json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
                index["weight_map"][name] = json!(file);
            }
            fs::write(checkpoint.file(&file), framed(&header)).unwrap();
            let file = fs::File::options().write(true).open(checkpoint.file(&file)).unwrap();
            file.set_len(file.metadata().unwrap().len() + end).unwrap();
        }
        fs::write(checkpoint.file("config.json"), config.to_string()).unwrap();
        fs::write(checkpoint.file("model.safetensors.index.json"), index.to_string()).unwrap();
        checkpoint
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn configure(self, key: &str, value: Value) -> Self {
        let mut config = self.json("config.json");
        config[key] = value;
        fs::write(self.file("config.json"), config.to_string()).unwrap();
        self
    }

    /// Lets `edit` change the header of the shard that has `tensor`, and that tensor's bytes.
    pub fn edit(self, tensor: &str, edit: impl FnOnce(&mut Value, &mut [u8])) -> Self {
        let path = self.file(
            self.json("model.safetensors.index.json")["weight_map"][tensor].as_str().unwrap(),
        );
        let mut bytes = fs::read(&path).unwrap();
        let mut data =
            bytes.split_off(8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
        let mut header: Value = serde_json::from_slice(&bytes[8..]).unwrap();
        let [start, end] =
            [0, 1].map(|at| header[tensor]["data_offsets"][at].as_u64().unwrap() as usize);
        edit(&mut header, &mut data[start..end]);
        fs::write(path, [framed(&header), data].concat()).unwrap();
        self
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.file(name)).unwrap()).unwrap()
    }
}

fn framed(header: &Value) -> Vec<u8> {
    let text = header.to_string();
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}
