//! Replaces several files of a folder atomically, using only renames, which every file system has.
//!
//! New files are written in a staging folder. One rename of that folder commits them. They are then moved
//! into place, and until that is done a reader takes them from the committed folder. Other files are not
//! touched.

use std::fmt::Display;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tfwire::{Code, Error, Result};

use super::url::local_path;

const STAGING: &str = ".tfwire-draft";
const COMMITTED: &str = ".tfwire-committed";
/// A file in the staging folder with a random number, which tells it from one that a crash has left
/// elsewhere.
const TOKEN: &str = ".token";

#[derive(Clone, Copy)]
pub(super) struct Folder<'a>(&'a Path);

impl<'a> Folder<'a> {
    pub(super) fn new(path_or_url: &'a Path) -> Result<Self> {
        local_path(path_or_url).map(Self)
    }

    /// The path from which to read the file of this name.
    pub(super) fn current(self, name: &str) -> PathBuf {
        Some(self.0.join(COMMITTED).join(name)).filter(|it| it.exists()).unwrap_or_else(|| self.0.join(name))
    }

    /// The path at which to write the file of this name.
    pub(super) fn staged(self, name: &str) -> PathBuf {
        self.0.join(STAGING).join(name)
    }

    /// Creates an empty staging folder and returns its token. First completes or discards what a crash has
    /// left.
    pub(super) fn begin(self) -> Result<u64> {
        let staging = self.0.join(STAGING);
        fs::create_dir_all(self.0).map_err(failed("create", self.0))?;
        self.move_committed_files()?;
        self.abandon();
        fs::create_dir(&staging).map_err(failed("create", &staging))?;
        let token = RandomState::new().hash_one(());
        write_new(&self.staged(TOKEN), &token.to_le_bytes())?;
        Ok(token)
    }

    /// Checks that this rank sees the staging folder that rank 0 has created.
    pub(super) fn check_shared(self, token: u64) -> Result<()> {
        let path = self.staged(TOKEN);
        match fs::read(&path) {
            Ok(found) if found == token.to_le_bytes() => Ok(()),
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(failed("read", &path)(cause)),
            _ => Err(Code::NotFound.because(format!(
                "{} is not the folder that rank 0 writes to: a dump needs one that all ranks share",
                self.0.display()
            ))),
        }
    }

    pub(super) fn abandon(self) {
        let _ = fs::remove_dir_all(self.0.join(STAGING));
    }

    /// The staged files must have been synced.
    pub(super) fn commit(self) -> Result<()> {
        let staging = self.0.join(STAGING);
        fs::remove_file(self.staged(TOKEN)).map_err(failed("commit", &staging))?;
        sync(&staging)?;
        fs::rename(&staging, self.0.join(COMMITTED)).map_err(failed("commit", &staging))?;
        sync(self.0)?;
        self.move_committed_files()
    }

    fn move_committed_files(self) -> Result<()> {
        let committed = self.0.join(COMMITTED);
        let entries = match fs::read_dir(&committed).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries.map_err(failed("list", &committed))?,
        };
        for entry in entries {
            let target = self.0.join(entry.file_name());
            fs::rename(entry.path(), &target).map_err(failed("replace", &target))?;
        }
        sync(self.0)?;
        fs::remove_dir(&committed).map_err(failed("remove", &committed))
    }
}

/// Fails if the file exists, as where the file system ignores case and two tables differ only by it.
pub(super) fn write_new(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create_new(path).map_err(failed("create", path))?;
    file.write_all(bytes).and_then(|()| file.sync_all()).map_err(failed("write", path))
}

fn sync(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|it| it.sync_all()) {
        // Some network file systems cannot sync a folder.
        Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        synced => synced.map_err(failed("sync", folder)),
    }
}

pub(super) fn failed(doing: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let code = match cause.kind() {
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
            ErrorKind::StorageFull
            | ErrorKind::QuotaExceeded
            | ErrorKind::FileTooLarge
            | ErrorKind::OutOfMemory => Code::ResourceExhausted,
            _ => Code::FailedPrecondition,
        };
        code.because(format!("cannot {doing} {}: {cause}", path.display()))
    }
}

pub(super) fn damaged(path: &Path, problem: impl Display) -> Error {
    Code::DataLoss.because(format!("cannot load {}: {problem}", path.display()))
}
