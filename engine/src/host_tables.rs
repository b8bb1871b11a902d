//! Tables that are too large for any device, and whose rows follow from the token ids alone.
//!
//! They stay in their files' mappings, so a host's workers share one copy in the page cache. A step
//! copies its rows from there, once the scheduler has had them [fetched](HostTables::fetch).

use std::{
    fs::{self, File},
    hint::black_box,
    io::{Read, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
    path::Path,
    thread,
};

use baton_kernels::{Batch, ENGRAM_BLOCK};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;

use crate::{
    LoadError,
    checkpoint::{Checkpoint, MappedTensor, TOKENIZER},
    dummy::seed_of,
    loader::Source,
};

/// Dummy tables repeat after so many rows.
const DUMMY_ROWS: usize = 251;
/// A disk gives scattered rows faster if it is asked for several at once.
const MOST_READERS: usize = 16;
const LEAST_TOKENS_PER_READER: usize = 128;

pub struct TablesSpec {
    pub tables: Vec<TableSpec>,
    pub finder: Box<dyn RowFinder>,
}

/// `<name>.weight` in E4M3, with an E8M0 `<name>.scale` for each [`ENGRAM_BLOCK`] of a row.
pub struct TableSpec {
    pub name: String,
    pub shape: [usize; 2],
}

pub trait RowFinder: Send + Sync {
    /// Adds the rows of the last of `tokens`. If there are at most [`Batch::MOST_EARLIER_TOKENS`],
    /// they are a whole sequence.
    fn find(&self, table: usize, tokens: &[u32], rows: &mut Vec<usize>);

    /// Of all that the rows depend on beside the config.
    fn digest(&self) -> blake3::Hash;
}

pub struct HostTables {
    spec: TablesSpec,
    /// Each table's codes, and its scales.
    parts: Vec<[Part; 2]>,
}

enum Part {
    Mapped(MappedTensor),
    Dummy(Vec<u8>),
}

impl HostTables {
    pub fn open(spec: TablesSpec, source: &Source) -> Result<Self, LoadError> {
        let parts = |table: &TableSpec| match source {
            Source::Checkpoint(checkpoint) => table.map(checkpoint),
            Source::Dummy(_) => Ok(table.dummy()),
        };
        Ok(Self { parts: spec.tables.iter().map(parts).collect::<Result<_, _>>()?, spec })
    }

    pub fn bytes(&self) -> u64 {
        let bytes = |table: &TableSpec| table.shape[0] * table.widths().iter().sum::<usize>();
        self.spec.tables.iter().map(bytes).sum::<usize>() as u64
    }

    /// For each token of a step, the codes of its rows and then their scales.
    pub fn rows_for(&self, table: usize, batch: &Batch) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (tokens, earlier) in batch.sequences() {
            self.visit(table, &tokens, earlier, |row| bytes.extend_from_slice(row));
        }
        bytes
    }

    /// Blocks until the rows of all `tokens` but the `earlier` ones are in memory.
    pub fn fetch(&self, tokens: &[u32], earlier: usize) {
        let share = tokens.len().div_ceil(MOST_READERS).max(LEAST_TOKENS_PER_READER);
        let touch = move |first: usize| {
            for table in 0..self.parts.len() {
                let own = &tokens[..tokens.len().min(first + share)];
                self.visit(table, own, first, |row| _ = black_box([row[0], row[row.len() - 1]]));
            }
        };
        thread::scope(|scope| {
            for first in (earlier..tokens.len()).step_by(share).skip(1) {
                if thread::Builder::new().spawn_scoped(scope, move || touch(first)).is_err() {
                    touch(first);
                }
            }
            touch(earlier);
        });
    }

    fn visit(&self, table: usize, tokens: &[u32], earlier: usize, mut take: impl FnMut(&[u8])) {
        let parts = self.parts[table].each_ref().map(Part::bytes);
        let mut rows = Vec::new();
        for last in earlier..tokens.len() {
            rows.clear();
            self.spec.finder.find(table, &tokens[..=last], &mut rows);
            for (bytes, width) in parts.into_iter().zip(self.spec.tables[table].widths()) {
                rows.iter().for_each(|row| take(&bytes[row * width % bytes.len()..][..width]));
            }
        }
    }

    /// A hash of every byte. A file is read for it only if `cache` does not know it as it is now.
    pub fn digest(&self, cache: Option<&Path>) -> Result<blake3::Hash, LoadError> {
        let mut all = blake3::Hasher::new();
        all.update(self.spec.finder.digest().as_bytes());
        for part in self.parts.iter().flatten() {
            all.update(
                match part {
                    Part::Mapped(own) => {
                        digest_of(own, cache).map_err(LoadError::reading(own.path()))?
                    }
                    Part::Dummy(bytes) => blake3::hash(bytes),
                }
                .as_bytes(),
            );
        }
        Ok(all.finalize())
    }
}

fn digest_of(tensor: &MappedTensor, cache: Option<&Path>) -> std::io::Result<blake3::Hash> {
    let mut file = File::open(tensor.path())?;
    let (meta, place) = (file.metadata()?, &tensor.place);
    // Unlike the time of its last write, the time of a file's last change cannot be set back.
    let identity = (meta.dev(), meta.ino(), meta.size(), meta.ctime(), meta.ctime_nsec(), place);
    let name = format!("v1-{}", blake3::hash(format!("{identity:?}").as_bytes()));
    let known = cache.and_then(|folder| fs::read_to_string(folder.join(&name)).ok()?.parse().ok());
    if let Some(digest) = known {
        return Ok(digest);
    }
    tracing::info!(
        bytes = place.len(),
        "reading a table in {} for the fingerprint",
        tensor.path().display()
    );
    file.seek(SeekFrom::Start(place.start as u64))?;
    let digest = blake3::Hasher::new().update_reader(file.take(place.len() as u64))?.finalize();
    if let Some(folder) = cache
        && let Err(error) = fs::create_dir_all(folder)
            .and_then(|()| fs::write(folder.join(name), digest.to_string()))
    {
        tracing::warn!(%error, "{} cannot be written, so the next start reads it again", folder.display());
    }
    Ok(digest)
}

impl TableSpec {
    /// The bytes of a row's codes, and of its scales.
    fn widths(&self) -> [usize; 2] {
        [self.shape[1], self.shape[1] / ENGRAM_BLOCK]
    }

    fn map(&self, checkpoint: &Checkpoint) -> Result<[Part; 2], LoadError> {
        // Which rows a token has depends on the tokenizer.
        let tokenizer = checkpoint.folder.join(TOKENIZER);
        fs::metadata(&tokenizer).map_err(LoadError::reading(&tokenizer))?;
        let part = |suffix, dtype, width| {
            let tensor = checkpoint.tensor(&format!("{}.{suffix}", self.name))?;
            if tensor.dtype() != dtype {
                return Err(tensor.bad(format!("is {}, where {dtype} is needed", tensor.dtype())));
            }
            Ok(Part::Mapped(tensor.with_shape(&[self.shape[0], width])?.keep_mapped()))
        };
        let [codes, scales] = self.widths();
        Ok([part("weight", Dtype::F8_E4M3, codes)?, part("scale", Dtype::F8_E8M0, scales)?])
    }

    /// Its values are below 2.
    fn dummy(&self) -> [Part; 2] {
        let mut random = ChaCha8Rng::seed_from_u64(seed_of(&self.name).into());
        let [codes, scales] = self.widths().map(|width| DUMMY_ROWS * width);
        [(0..codes).map(|_| random.random::<u8>() & 0xBF).collect(), vec![127; scales]]
            .map(Part::Dummy)
    }
}

impl Part {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped(tensor) => tensor.bytes(),
            Self::Dummy(bytes) => bytes,
        }
    }
}
