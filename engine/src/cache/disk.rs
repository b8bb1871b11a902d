//! A store in a folder, with a file for each page or snapshot.
//!
//! Nothing is synced: a file that a crash tore fails its CRCs, and is a miss.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use baton_prefix::Key;
use rustix::fs::{Advice, fadvise};

use super::{Name, Store, layout::Kind};

/// Each version of the format has a folder of its own.
const VERSION: &str = "v1";
const UNFINISHED: &str = "unfinished";

pub struct Disk {
    folder: PathBuf,
    _lock: File,
}

impl Disk {
    /// Makes the folder private, and keeps other processes out of it.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let own = folder.join(VERSION);
        DirBuilder::new().recursive(true).mode(0o700).create(&own)?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        let lock = File::open(&own)?;
        lock.try_lock().map_err(|_| io::Error::other("another worker of that name is using it"))?;
        let _ = fs::remove_file(own.join(UNFINISHED));
        Ok(Self { folder: own, _lock: lock })
    }

    fn path(&self, name: &Name) -> PathBuf {
        self.folder.join(file_name(name))
    }
}

pub(super) fn file_name(Name { key, kind, ordinal }: &Name) -> String {
    let kind = if *kind == Kind::Page { "page" } else { "snapshot" };
    format!("{ordinal:06}-{}.{kind}", blake3::Hash::from(key.0))
}

pub(super) fn name_of(file: &str) -> Option<Name> {
    let (ordinal, (key, kind)) =
        file.split_once('-').and_then(|(n, rest)| Some((n, rest.split_once('.')?)))?;
    let kind = if kind == "page" { Kind::Page } else { Kind::Snapshot };
    let name = Name {
        key: Key(blake3::Hash::from_hex(key).ok()?.into()),
        kind,
        ordinal: ordinal.parse().ok()?,
    };
    (file_name(&name) == file).then_some(name)
}

impl Store for Disk {
    fn read(&self, name: &Name) -> io::Result<Arc<Vec<u8>>> {
        fs::read(self.path(name)).map(Arc::new)
    }

    fn write(&self, name: &Name, bytes: Arc<Vec<u8>>) -> io::Result<()> {
        let unfinished = self.folder.join(UNFINISHED);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished);
        let written =
            file?.write_all(&bytes).and_then(|()| fs::rename(&unfinished, self.path(name)));
        written.inspect_err(|_| drop(fs::remove_file(&unfinished)))
    }

    fn remove(&self, name: &Name) {
        let _ = fs::remove_file(self.path(name));
    }

    fn list(&self) -> Vec<(Name, u64)> {
        let entry = |file: fs::DirEntry| {
            Some((name_of(file.file_name().to_str()?)?, file.metadata().ok()?.len()))
        };
        fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(entry).collect()
    }

    fn prefetch(&self, name: &Name) {
        // What is not a file has nothing to read ahead, and opening it might block.
        if self.path(name).is_file()
            && let Ok(file) = File::open(self.path(name))
        {
            let _ = fadvise(file, 0, None, Advice::WillNeed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tiers;

    #[test]
    fn a_folder_is_private_has_one_user_and_is_cut_down_to_size_from_the_ends_of_its_prefixes() {
        let folder = tempfile::tempdir().unwrap();
        let (disk, names) = (
            Disk::open(folder.path()).unwrap(),
            [0, 1, 2].map(|page| Name::page(Key([7; 32]), page)),
        );
        for name in &names {
            disk.write(name, vec![0; 100].into()).unwrap();
        }
        for stray in [UNFINISHED, "notes.txt"] {
            fs::write(disk.folder.join(stray), "torn").unwrap();
        }
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!([mode(folder.path()), mode(&disk.path(&names[0]))], [0o700, 0o600]);
        assert!(Disk::open(folder.path()).is_err());
        drop(disk);

        drop(Tiers::default().with_disk(Disk::open(folder.path()).unwrap(), 250));
        let files = fs::read_dir(folder.path().join(VERSION)).unwrap();
        let mut left =
            Vec::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()));
        left.sort();
        assert_eq!(left, [file_name(&names[0]), file_name(&names[1]), "notes.txt".into()]);
    }
}
