//! Which rows of Engram's tables a token has: one for each head and each length of n-gram that
//! ends in it. No checkpoint has the primes and the multipliers of the hash, so they are derived.

use std::path::Path;

use baton_kernels::{Batch, ENGRAM_BLOCK};
use rand::RngCore;
use rand_pcg::Pcg64;
use serde::Deserialize;

use super::token_map::token_map;
use crate::{
    LoadError,
    checkpoint::JsonFile,
    host_tables::{RowFinder, TableSpec, TablesSpec},
    models::{Outline, outline::size},
};

const MOST_HEADS: usize = 256;

#[derive(Deserialize)]
struct Keys {
    engram_layer_ids: Vec<usize>,
    engram_num_embeddings: Vec<u64>,
    #[serde(deserialize_with = "size")]
    engram_max_ngram_size: usize,
    #[serde(deserialize_with = "size")]
    engram_n_heads: usize,
    #[serde(deserialize_with = "size")]
    engram_head_dim: usize,
    engram_vocab_size: u32,
    engram_pad_token_id: usize,
    #[serde(deserialize_with = "size")]
    engram_compressed_vocab_size: usize,
}

pub struct EngramConfig {
    keys: Keys,
    hashes: Vec<Hash>,
}

/// One Engram layer's n-gram hash.
#[derive(Clone)]
struct Hash {
    layer: usize,
    /// One for each token of the longest n-gram, the latest first.
    multipliers: Vec<u64>,
    /// The rows of each column's stretch of the table.
    primes: Vec<u64>,
}

struct Ngrams {
    hashes: Vec<Hash>,
    token_map: Vec<u32>,
    pad_token: u32,
}

impl EngramConfig {
    pub fn parse(file: &JsonFile, outline: &Outline) -> Result<Self, LoadError> {
        let keys: Keys = file.parse()?;
        let longest = Batch::MOST_EARLIER_TOKENS + 1;
        file.require(
            (2..=longest).contains(&keys.engram_max_ngram_size) && keys.engram_n_heads <= MOST_HEADS,
            &format!("engram_max_ngram_size must be 2 to {longest}, and engram_n_heads at most {MOST_HEADS}"),
        )?;
        file.require(
            keys.engram_head_dim.is_multiple_of(ENGRAM_BLOCK),
            "engram_head_dim must be a multiple of 32",
        )?;
        file.require(
            keys.engram_pad_token_id < outline.vocab_size,
            "engram_pad_token_id must be below vocab_size",
        )?;
        file.require(
            keys.engram_layer_ids.is_sorted_by(|a, b| a < b)
                && keys.engram_layer_ids.len() == keys.engram_num_embeddings.len(),
            "engram_layer_ids must rise, and each have one of engram_num_embeddings",
        )?;
        let is_prime = |&n: &u64| n > 1 && (2..=n.isqrt()).all(|by| !n.is_multiple_of(by));
        let mut primes = (keys.engram_vocab_size.into()..).filter(is_prime);
        let mut hashes = Vec::new();
        let layers =
            keys.engram_layer_ids.iter().take_while(|&&own| own < outline.num_hidden_layers);
        for (&layer, &rows) in layers.zip(&keys.engram_num_embeddings) {
            let primes = Vec::from_iter(primes.by_ref().take(keys.columns()));
            file.require(
                primes.iter().sum::<u64>() == rows,
                "engram_num_embeddings must be sums of the primes from engram_vocab_size on",
            )?;
            hashes.push(Hash { layer, multipliers: keys.multipliers(layer), primes });
        }
        Ok(Self { keys, hashes })
    }

    /// The channels of all of a token's rows of one table.
    pub fn channels(&self) -> usize {
        self.keys.columns() * self.keys.engram_head_dim
    }

    pub fn table_of(&self, layer: usize) -> Option<usize> {
        self.hashes.iter().position(|hash| hash.layer == layer)
    }

    pub fn tables(
        &self,
        folder: &Path,
        vocabulary: usize,
    ) -> Result<Option<TablesSpec>, LoadError> {
        if self.hashes.is_empty() {
            return Ok(None);
        }
        let table = |hash: &Hash| TableSpec {
            name: format!("layers.{}.engram.embed", hash.layer),
            shape: [hash.primes.iter().sum::<u64>() as usize, self.keys.engram_head_dim],
        };
        let finder = Ngrams {
            hashes: self.hashes.clone(),
            token_map: token_map(folder, vocabulary, self.keys.engram_compressed_vocab_size)?,
            pad_token: self.keys.engram_pad_token_id as u32,
        };
        let tables = self.hashes.iter().map(table).collect();
        Ok(Some(TablesSpec { tables, finder: Box::new(finder) }))
    }
}

impl Keys {
    fn columns(&self) -> usize {
        (self.engram_max_ngram_size - 1) * self.engram_n_heads
    }

    /// Odd, and so small that their products with a mapped id fit in 63 bits. They are drawn as
    /// NumPy's `Generator.integers` does, by Lemire's method.
    fn multipliers(&self, layer: usize) -> Vec<u64> {
        let bound = i64::MAX as u64 / self.engram_compressed_vocab_size as u64 / 2;
        let mut random = numpy_generator((layer as u32).wrapping_mul(10_007));
        let draws = std::iter::repeat_with(|| u128::from(random.next_u64()) * u128::from(bound));
        let unbiased = draws.filter(|&product| product as u64 >= bound.wrapping_neg() % bound);
        unbiased.map(|own| 2 * (own >> 64) as u64 + 1).take(self.engram_max_ngram_size).collect()
    }
}

/// `numpy.random.default_rng(seed)`. The constants are those of its `SeedSequence`.
fn numpy_generator(seed: u32) -> Pcg64 {
    let fold = |value: u32| value ^ value >> 16;
    let hasher = |mut state: u32, factor: u32| {
        move |value: u32| {
            let value = value ^ state;
            state = state.wrapping_mul(factor);
            fold(value.wrapping_mul(state))
        }
    };
    let mut hash = hasher(0x43B0_D7E5, 0x931E_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut hash);
    for from in 0..4 {
        for to in (0..4).filter(|&to| to != from) {
            let other = hash(pool[from]).wrapping_mul(0x4973_F715);
            pool[to] = fold(pool[to].wrapping_mul(0xCA01_F9DD).wrapping_sub(other));
        }
    }
    let mut hash = hasher(0x8B51_F9DD, 0x58F3_8DED);
    let [state, stream] = [(); 2].map(|()| {
        let [a, b, c, d] = pool.map(|word| u128::from(hash(word)));
        b << 96 | a << 64 | d << 32 | c
    });
    Pcg64::new(state, stream)
}

impl RowFinder for Ngrams {
    fn find(&self, table: usize, tokens: &[u32], rows: &mut Vec<usize>) {
        let Hash { multipliers, primes, .. } = &self.hashes[table];
        let backwards = tokens.iter().rev().chain(std::iter::repeat(&self.pad_token));
        let terms =
            backwards.zip(multipliers).map(|(&id, by)| u64::from(self.token_map[id as usize]) * by);
        let hashes = terms.scan(0, |hash, term| {
            *hash ^= term;
            Some(*hash)
        });
        let mut first_row = 0;
        for (hash, heads) in
            hashes.skip(1).zip(primes.chunks(primes.len() / (multipliers.len() - 1)))
        {
            for prime in heads {
                rows.push((first_row + hash % prime) as usize);
                first_row += prime;
            }
        }
    }

    fn digest(&self) -> blake3::Hash {
        blake3::hash(&Vec::from_iter(self.token_map.iter().flat_map(|id| id.to_le_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::drafter::Drafter;

    fn config_in(folder: &Path) -> (EngramConfig, usize) {
        let file = JsonFile::read_config(folder).unwrap();
        let outline = Outline::parse(&file, Drafter::None).unwrap();
        (EngramConfig::parse(&file, &outline).unwrap(), outline.vocab_size)
    }

    #[test]
    fn the_map_the_primes_the_multipliers_and_the_rows_are_deepseeks() {
        let folder = Path::new("../tests/fixtures/models/dsv41-tiny");
        let golden = JsonFile::read(folder.join("engram_golden.json")).unwrap();
        let golden: Value = golden.parse().unwrap();
        let (config, vocabulary) = config_in(folder);
        assert_eq!(json!(token_map(folder, vocabulary, 360).unwrap()), golden["token_map"]);
        assert!(token_map(folder, vocabulary, 361).is_err());

        let finder = config.tables(folder, vocabulary).unwrap().unwrap().finder;
        let prompt = Vec::<u32>::deserialize(&golden["prompt_ids"]).unwrap();
        let layer = |(table, Hash { layer, multipliers, primes }): (usize, &Hash)| {
            let mut rows = vec![Vec::new(); prompt.len()];
            rows.iter_mut()
                .enumerate()
                .for_each(|(at, own)| finder.find(table, &prompt[..=at], own));
            json!({"layer": layer, "primes": primes, "multipliers": multipliers, "rows": rows})
        };
        assert_eq!(Value::from_iter(config.hashes.iter().enumerate().map(layer)), golden["layers"]);
    }

    #[test]
    fn the_release_has_its_published_multipliers() {
        let (config, _) = config_in(Path::new("../tests/fixtures/shapes/dsv41-flash"));
        let published = [
            [76632096046245, 4839876093313, 35959672319349, 73987337458391],
            [67716810739261, 51510806800915, 30921347202721, 82619226485591],
        ];
        assert!(config.hashes.iter().map(|hash| &hash.multipliers).eq(&published));
    }
}
