//! The files that TLS needs.

use std::{fs, io, path::PathBuf};

use baton_proto::{Credentials, CredentialsError};

use crate::settings::SecuritySettings;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("{0} must be set together")]
    Incomplete(&'static str),
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
}

impl SecuritySettings {
    pub fn credentials(&self) -> Result<Credentials, TlsError> {
        let paths = [&self.cluster_tls_cert, &self.cluster_tls_key, &self.cluster_tls_ca];
        let tls = read(paths, "--cluster-tls-cert, --cluster-tls-key and --cluster-tls-ca")?;
        Ok(Credentials::new(self.cluster_token.as_deref(), tls)?)
    }

    /// The router's certificate chain and key, if it serves HTTPS.
    pub fn public_tls(&self) -> Result<Option<[Vec<u8>; 2]>, TlsError> {
        read([&self.tls_cert, &self.tls_key], "--tls-cert and --tls-key")
    }
}

fn read<const N: usize>(
    paths: [&Option<PathBuf>; N],
    flags: &'static str,
) -> Result<Option<[Vec<u8>; N]>, TlsError> {
    let read = |path: &PathBuf| {
        fs::read(path).map_err(|source| TlsError::Unreadable { path: path.clone(), source })
    };
    let files: Vec<_> = paths.into_iter().flatten().map(read).collect::<Result<_, _>>()?;
    (!files.is_empty()).then(|| files.try_into().or(Err(TlsError::Incomplete(flags)))).transpose()
}
