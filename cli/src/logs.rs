//! Where a command finds the records of rooms and requests, and how it prints them.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use baton_records::ReadError;
use baton_transfer::audit::{AuditError, Rooms};

use crate::{Failure, printable};

#[derive(clap::Args)]
pub struct Logs {
    /// State folders, audit folders or audit logs, from any number of hosts [default: the state
    /// folder]
    paths: Vec<PathBuf>,
    /// The state folder to read when no path is given
    #[arg(long, env = "BATON_STATE_DIR", value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub fn rooms(&self) -> Result<Rooms, AuditError> {
        Rooms::read(&self.paths())
    }

    /// What `find` gives for `id` in all the state folders.
    pub fn find<T>(
        &self,
        id: &str,
        find: fn(&Path, &str) -> Result<Vec<T>, ReadError>,
    ) -> Result<Vec<T>, ReadError> {
        let mut found = Vec::new();
        for folder in self.paths().iter().filter(|path| path.is_dir()) {
            found.extend(find(folder, id)?);
        }
        Ok(found)
    }

    /// Prints `data` or its `prose`, and gives the exit code.
    pub fn print(
        &self,
        data: &impl serde::Serialize,
        prose: String,
        is_good: bool,
    ) -> Result<ExitCode, Failure> {
        let text = if self.json { serde_json::to_string(data)? } else { printable(&prose) };
        writeln!(io::stdout(), "{text}").map_err(|error| format!("cannot print: {error}"))?;
        Ok(if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn paths(&self) -> Vec<PathBuf> {
        let usual =
            || vec![self.state_dir.clone().unwrap_or_else(baton_service::default_state_dir)];
        if self.paths.is_empty() { usual() } else { self.paths.clone() }
    }
}
