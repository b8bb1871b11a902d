//! The `--keys` file. No message about it quotes a value, since that might be a secret.

use std::{collections::BTreeMap, fs::File, io::Read, ops::RangeInclusive, path::Path};

use toml::{Table, Value};

use crate::{SettingsError, sources::parse_toml};

pub const KEY_WEIGHTS: RangeInclusive<f64> = 0.001..=1000.0;

/// The name of `--api-key` in logs and metrics.
pub const DEFAULT_KEY: &str = "default";
const LARGEST_FILE_BYTES: u64 = 1 << 20;
const LONGEST_NAME: usize = 64;
const FIELDS: [&str; 6] =
    ["name", "secret", "weight", "priority", "max-running", "tokens-per-minute"];

#[derive(Clone, PartialEq)]
pub struct KeyEntry {
    pub name: String,
    pub secret: String,
    pub weight: f64,
    /// The priority of requests that name none. Against other keys, no request gets a better one.
    pub priority: i32,
    pub max_running: Option<u64>,
    pub tokens_per_minute: Option<u64>,
}

pub fn read_keys(path: &Path) -> Result<Vec<KeyEntry>, SettingsError> {
    let mut text = String::new();
    let read = File::open(path)
        .and_then(|file| file.take(LARGEST_FILE_BYTES + 1).read_to_string(&mut text));
    let bytes = read.map_err(|source| SettingsError::Unreadable { path: path.into(), source })?;
    let keys = if bytes as u64 > LARGEST_FILE_BYTES {
        Err("it is over 1 MiB".into())
    } else {
        parse(&text)
    };
    keys.map_err(|problem| SettingsError::Config { path: path.into(), problem })
}

fn parse(text: &str) -> Result<Vec<KeyEntry>, String> {
    let mut keys: Vec<KeyEntry> = Vec::new();
    for (heading, tables) in parse_toml(text)? {
        let tables = tables.as_array().filter(|_| heading.eq_ignore_ascii_case("key"));
        for table in tables.ok_or("each key must begin with the line [[key]]")? {
            let number = keys.len() + 1;
            let key = table.as_table().ok_or("it is not a table".into()).and_then(entry);
            let key = key.map_err(|problem| format!("key {number}: {problem}"))?;
            let is_twin = |other: &KeyEntry| other.name == key.name || other.secret == key.secret;
            if let Some(twin) = keys.iter().position(is_twin) {
                return Err(format!("keys {} and {number} have the same name or secret", twin + 1));
            }
            keys.push(key);
        }
    }
    Ok(keys)
}

fn entry(table: &Table) -> Result<KeyEntry, String> {
    let plain = |(name, value): (&String, _)| (name.to_lowercase().replace('_', "-"), value);
    let fields = BTreeMap::from_iter(table.iter().map(plain));
    if fields.len() < table.len() {
        return Err("it has one field in two spellings".into());
    }
    if !fields.keys().all(|name| FIELDS.contains(&&**name)) {
        return Err(format!("its fields may only be {}", FIELDS.join(", ")));
    }
    let name = field(
        &fields,
        "name",
        "a line of 1 to 64 bytes in quotes, and not \"default\"",
        |value| {
            let is_plain = |name: &&str| !name.contains(char::is_control) && *name != DEFAULT_KEY;
            value.as_str().filter(is_plain).filter(|name| (1..=LONGEST_NAME).contains(&name.len()))
        },
    )?;
    let secret = field(&fields, "secret", "ASCII without spaces, in quotes", |value| {
        value.as_str().filter(|text| !text.is_empty() && text.bytes().all(|c| c.is_ascii_graphic()))
    })?;
    let weight = field(&fields, "weight", "a number from 0.001 to 1000", |value| {
        let number = value.as_float().or(value.as_integer().map(|whole| whole as f64));
        number.filter(|number| KEY_WEIGHTS.contains(number))
    })?;
    let priority =
        field(&fields, "priority", "a whole number from -1000000 to 1000000", |value| {
            value
                .as_integer()
                .filter(|whole| whole.unsigned_abs() <= 1_000_000)
                .map(|whole| whole as i32)
        })?;
    let limit = |name| {
        field(&fields, name, "a whole number of at least 1, or left out", |value| {
            u64::try_from(value.as_integer()?).ok().filter(|&whole| whole > 0)
        })
    };
    Ok(KeyEntry {
        name: name.ok_or("it has no name")?.into(),
        secret: secret.ok_or("it has no secret")?.into(),
        weight: weight.unwrap_or(1.0),
        priority: priority.unwrap_or(0),
        max_running: limit("max-running")?,
        tokens_per_minute: limit("tokens-per-minute")?,
    })
}

fn field<'a, T>(
    fields: &BTreeMap<String, &'a Value>,
    name: &str,
    rule: &str,
    read: impl Fn(&'a Value) -> Option<T>,
) -> Result<Option<T>, String> {
    fields.get(name).map(|value| read(value).ok_or(format!("{name} must be {rule}"))).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANA: &str = "[[key]]\nname = 'ana'\nsecret = 'sesame'\n";

    #[test]
    fn a_file_as_editors_save_it_is_read_like_a_clean_one() {
        let clean = parse(&format!("{ANA}weight = 3.0\nmax-running = 2")).unwrap();
        let saved = "\u{FEFF}\r\n[[Key]]\r\nName = 'ana'\r\n\r\nsecret = 'sesame'\r\nweight = 3\r\nMAX_RUNNING = 2";
        assert!(parse(saved).unwrap() == clean && clean[0].max_running == Some(2));
    }

    #[test]
    fn a_mistake_is_named_and_the_secret_is_not() {
        for (text, complaint) in [
            (format!("{ANA}wieght = 2"), "key 1: its fields may only be"),
            (format!("{ANA}weight = nan"), "weight must be"),
            (format!("{ANA}max-running = 0"), "max-running must be"),
            (format!("{ANA}{}", ANA.replace("ana", "ben")), "keys 1 and 2"),
            (ANA.replace("[[key]]", "[key]"), "[[key]]"),
            (ANA.replace("'sesame'", "sesame"), "line 3"),
            (ANA.replace("'sesame'", "'sesame '"), "secret must be"),
            (ANA.replace("name = 'ana'", ""), "no name"),
        ] {
            let problem = parse(&text).err().unwrap();
            assert!(problem.contains(complaint) && !problem.contains("sesame"), "{problem}");
        }
    }
}
