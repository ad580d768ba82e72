//! Checks a library's file before it is loaded. The loader would map a truncated one, and die of SIGBUS.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;

use libc::{Elf64_Ehdr as Header, Elf64_Phdr as ProgramHeader};

const NOT_A_LIBRARY: &str = "is not a shared library";
const TRUNCATED: &str = "is cut short; copy or install it again";
const MACHINE: Option<u16> = if cfg!(target_arch = "x86_64") {
    Some(libc::EM_X86_64)
} else if cfg!(target_arch = "aarch64") {
    Some(libc::EM_AARCH64)
} else {
    None
};

/// Checks that `path` is a whole library for this processor. The error continues the file's name.
pub(crate) fn check(path: &Path) -> Result<(), String> {
    match problem(path) {
        Ok(problem) => problem.map_or(Ok(()), |problem| Err(problem.into())),
        Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => Err(TRUNCATED.into()),
        Err(cause) => Err(format!("cannot be read: {cause}")),
    }
}

fn problem(path: &Path) -> io::Result<Option<&'static str>> {
    // Before opening it, which blocks on a pipe.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Ok(Some(NOT_A_LIBRARY));
    }
    let (file, mut magic) = (File::open(path)?, Vec::new());
    (&file).take(4).read_to_end(&mut magic)?;
    if magic != b"\x7fELF" {
        return Ok(Some(NOT_A_LIBRARY));
    }
    let machine = u16::from_ne_bytes(field(&file, 0, offset_of!(Header, e_machine))?);
    if MACHINE.is_some_and(|own| own != machine) {
        return Ok(Some("is built for another kind of processor"));
    }
    if field(&file, 0, libc::EI_CLASS)? != [libc::ELFCLASS64] {
        return Ok(None);
    }

    let table = u64::from_ne_bytes(field(&file, 0, offset_of!(Header, e_phoff))?).min(metadata.len());
    for index in 0..u16::from_ne_bytes(field(&file, 0, offset_of!(Header, e_phnum))?) {
        let entry = table + u64::from(index) * size_of::<ProgramHeader>() as u64;
        let start = u64::from_ne_bytes(field(&file, entry, offset_of!(ProgramHeader, p_offset))?);
        let len = u64::from_ne_bytes(field(&file, entry, offset_of!(ProgramHeader, p_filesz))?);
        if start.saturating_add(len) > metadata.len() {
            return Ok(Some(TRUNCATED));
        }
    }
    Ok(None)
}

fn field<const LEN: usize>(file: &File, record: u64, offset: usize) -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    file.read_exact_at(&mut bytes, record + offset as u64).map(|()| bytes)
}
