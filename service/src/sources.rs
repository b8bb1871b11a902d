//! Takes each setting from its flag, or else `BATON_*`, or else the `--config` file.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs, io,
    ops::Deref,
    path::{Path, PathBuf},
};

use clap::{
    Arg, ArgMatches, Args, Command, FromArgMatches,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};

use crate::{Settings, foreign};

const PREFIX: &str = "BATON_";

/// The settings, and where each came from.
#[derive(Clone)]
pub struct Sourced {
    settings: Settings,
    at_start: Vec<Effective>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effective {
    pub name: String,
    /// The value in force, masked if it is a secret.
    pub value: Option<String>,
    pub source: &'static str,
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error(transparent)]
    Usage(#[from] clap::Error),
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{path}: {problem}")]
    Config { path: PathBuf, problem: String },
}

impl Sourced {
    /// `command` with every setting as a flag and a variable.
    pub fn command(command: Command) -> Command {
        Settings::augment_args(command).args_override_self(true).mut_args(|arg| {
            let variable = variable_of(name_of(&arg));
            arg.env(variable).hide_env_values(true).ignore_case(true)
        })
    }

    /// The first of `arguments` is the program's name.
    pub fn parse(command: Command, arguments: &[OsString]) -> Result<Self, SettingsError> {
        let command = Self::command(command);
        let first_pass = command.clone().try_get_matches_from(arguments).map_err(with_advice)?;
        let config = first_pass.get_one::<PathBuf>("config");
        let filed = config.map(|path| read_config(path, &command)).transpose()?.unwrap_or_default();
        let command = command.mut_args(|arg| match filed.get(name_of(&arg)) {
            Some(value) => arg.default_value(value),
            None => arg,
        });
        let matches = command.clone().try_get_matches_from(arguments)?;
        let settings = Settings::from_arg_matches(&matches)?;
        let shown = command.get_arguments().filter(|arg| !arg.is_hide_set());
        let at_start = shown.map(|arg| effective(arg, &matches, &settings, &filed)).collect();
        Ok(Self { settings, at_start })
    }

    pub fn effective(&self) -> Vec<Effective> {
        let changed = crate::log::level().filter(|&level| level != self.process.log_level);
        let now = |setting: &Effective| match changed.filter(|_| setting.name == "log-level") {
            Some(level) => Effective {
                value: Some(level.as_str().to_lowercase()),
                source: "api",
                ..setting.clone()
            },
            None => setting.clone(),
        };
        self.at_start.iter().map(now).collect()
    }

    pub fn is_given(&self, name: &str) -> bool {
        self.at_start.iter().any(|setting| setting.name == name && setting.source != "default")
    }

    /// Records the value in force of a setting whose default depends on the device.
    pub fn settle(&mut self, name: &str, value: impl ToString) {
        if let Some(setting) = self.at_start.iter_mut().find(|setting| setting.name == name) {
            setting.value = Some(value.to_string());
        }
    }

    /// A line for each `BATON_*` variable that is no setting.
    pub fn stray_variables() -> Vec<String> {
        let command = Self::command(Command::new(""));
        let known: Vec<_> = command.get_arguments().map(|arg| variable_of(name_of(arg))).collect();
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names
            .filter(|name| name.starts_with(PREFIX) && !known.contains(name))
            .map(|name| unknown(&name, known.iter().map(String::as_str)))
            .collect()
    }
}

impl Deref for Sourced {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

fn effective(
    arg: &Arg,
    matches: &ArgMatches,
    settings: &Settings,
    filed: &BTreeMap<String, String>,
) -> Effective {
    let id = arg.get_id().as_str();
    let name = name_of(arg);
    let source = match matches.value_source(id) {
        Some(ValueSource::CommandLine) => "flag",
        Some(ValueSource::EnvVariable) => "environment",
        _ if filed.contains_key(name) => "config",
        _ => "default",
    };
    let given = matches.get_raw(id).map(|values| match Settings::SECRETS.contains(&name) {
        true => "(hidden)".into(),
        false => values.map(|value| value.to_string_lossy()).collect::<Vec<_>>().join(","),
    });
    Effective { name: name.into(), value: given.or_else(|| settings.derived(name)), source }
}

/// Each key as a flag's name, with its value as it would be typed.
fn read_config(path: &Path, command: &Command) -> Result<BTreeMap<String, String>, SettingsError> {
    let text = fs::read_to_string(path)
        .map_err(|source| SettingsError::Unreadable { path: path.into(), source })?;
    let bad = |problem| SettingsError::Config { path: path.into(), problem };
    let table = parse_toml(&text).map_err(bad)?;
    let args = || command.get_arguments().filter(|arg| name_of(arg) != "config");
    let mut filed = BTreeMap::new();
    for (key, value) in table {
        let name = key.replace('_', "-");
        let arg = args().find(|arg| name_of(arg) == name);
        let arg = arg.ok_or_else(|| {
            bad(foreign::advice(&key).unwrap_or_else(|| unknown(&key, args().map(name_of))))
        })?;
        let value = typed(&value, arg.get_value_delimiter().is_some())
            .ok_or_else(|| bad(format!("{key} cannot be a value of type {}", value.type_str())))?;
        if value.is_empty() && arg.get_value_delimiter().is_some() {
            continue;
        }
        let alone = Command::new("").arg(arg.clone());
        alone.try_get_matches_from(["", &format!("--{name}={value}")]).map_err(|error| {
            let error = error.to_string();
            let lines = error.lines().take_while(|line| !line.is_empty()).map(str::trim);
            bad(Vec::from_iter(lines).join(" ").trim_start_matches("error: ").into())
        })?;
        if filed.insert(name, value).is_some() {
            return Err(bad(format!("{key} is set twice")));
        }
    }
    Ok(filed)
}

pub(crate) fn parse_toml(text: &str) -> Result<toml::Table, String> {
    toml::from_str(text).map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().unwrap_or_default().start).unwrap_or_default();
        format!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })
}

/// For another server's flag, the one that is spelt most like it is seldom the right one.
fn with_advice(error: clap::Error) -> clap::Error {
    let flag =
        error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    match flag.and_then(|flag| foreign::advice(&flag.to_string())) {
        Some(advice) => clap::Error::raw(ErrorKind::UnknownArgument, advice + "\n"),
        None => error,
    }
}

fn typed(value: &toml::Value, may_be_list: bool) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Integer(number) => Some(number.to_string()),
        toml::Value::Float(number) => Some(number.to_string()),
        toml::Value::Boolean(switch) => Some(switch.to_string()),
        toml::Value::Array(items) if may_be_list => {
            Some(items.iter().map(|item| typed(item, false)).collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => None,
    }
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let nearest = known.min_by_key(|known| strsim::damerau_levenshtein(name, known));
    format!("{name:?} is not a setting; the nearest is {}", nearest.unwrap_or_default())
}

fn name_of(arg: &Arg) -> &str {
    arg.get_long().unwrap_or_default()
}

fn variable_of(name: &str) -> String {
    format!("{PREFIX}{}", name.to_uppercase().replace('-', "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(config: &str, flags: &[&str]) -> Result<Sourced, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, config).unwrap();
        let mut arguments = vec!["baton".into(), "--config".into(), file.path().into()];
        arguments.extend(flags.iter().map(OsString::from));
        Sourced::parse(Command::new("baton"), &arguments).map_err(|error| error.to_string())
    }

    #[test]
    fn a_flag_beats_the_file_and_each_source_is_told() {
        let config = "port = 1\nmax_queued = 2\ndecode-workers = ['a:1', 'b:2']\napi-key = 'k'\ndevice = 'CPU'";
        let settings = parse(config, &["--port", "3", "--cache-dtype", "f32"]).unwrap();
        assert_eq!((settings.process.port, settings.scheduler.max_queued), (Some(3), 2));
        assert_eq!(settings.cluster.decode_workers, ["a:1", "b:2"]);
        let shown = |name| {
            let setting = settings.at_start.iter().find(|setting| setting.name == name).unwrap();
            (setting.value.as_deref().unwrap(), setting.source)
        };
        assert_eq!(shown("port"), ("3", "flag"));
        assert_eq!(shown("api-key"), ("(hidden)", "config"));
        assert_eq!(shown("index-dtype"), ("f32", "default"));
    }

    #[test]
    fn a_bad_file_is_refused_in_one_line_that_says_what_is_wrong() {
        for (config, complaint) in [
            ("prot = 1", "the nearest is port"),
            ("port = 70000", "70000"),
            ("device = 'tpu'", "possible values: auto, cpu, cuda"),
            ("port = [1]", "port cannot be a value of type array"),
            ("\nport = ", "line 2"),
            ("max-queued = 1\nmax_queued = 2", "set twice"),
        ] {
            let error = parse(config, &[]).err().unwrap();
            assert!(error.contains(complaint) && !error.contains('\n'), "{error}");
        }
    }
}
