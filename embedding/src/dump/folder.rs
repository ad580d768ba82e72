//! Replacing several files of a folder at once, with nothing but renames, which every file system has.
//!
//! New files are written in a draft folder. One rename of that commits them. They are then moved into
//! place, and until that is done a reader takes them from where they are. Other files stay as they are.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tfwire::{Code, Error, Result};

const DRAFT: &str = ".tfwire-draft";
const COMMITTED: &str = ".tfwire-committed";

#[derive(Clone, Copy)]
pub(super) struct Folder<'a>(pub(super) &'a Path);

impl Folder<'_> {
    /// Where the file of this name is to be read.
    pub(super) fn current(self, name: &str) -> PathBuf {
        Some(self.0.join(COMMITTED).join(name)).filter(|it| it.exists()).unwrap_or_else(|| self.0.join(name))
    }

    /// Where it is to be written.
    pub(super) fn draft(self, name: &str) -> PathBuf {
        self.0.join(DRAFT).join(name)
    }

    /// Starts an empty draft, after finishing or dropping what a crash has left.
    pub(super) fn begin(self) -> Result<()> {
        let draft = self.0.join(DRAFT);
        fs::create_dir_all(self.0).map_err(failed("create", self.0))?;
        self.settle()?;
        self.abandon();
        fs::create_dir(&draft).map_err(failed("create", &draft))
    }

    pub(super) fn abandon(self) {
        let _ = fs::remove_dir_all(self.0.join(DRAFT));
    }

    /// The draft's files must have been synced.
    pub(super) fn commit(self) -> Result<()> {
        let draft = self.0.join(DRAFT);
        sync(&draft)?;
        fs::rename(&draft, self.0.join(COMMITTED)).map_err(failed("commit", &draft))?;
        sync(self.0)?;
        self.settle()
    }

    fn settle(self) -> Result<()> {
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
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Code::ResourceExhausted
            }
            _ => Code::FailedPrecondition,
        };
        code.because(format!("cannot {doing} {}: {cause}", path.display()))
    }
}

pub(super) fn damaged(path: &Path, problem: impl Display) -> Error {
    Code::DataLoss.because(format!("cannot load {}: {problem}", path.display()))
}
