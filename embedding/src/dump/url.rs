//! Telling a folder's name from a URL.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tfwire::Result;

use crate::support::invalid;

/// `pathlib` turns `gs://b` into `gs:/b`, so these schemes make a URL even with one slash. Any other word
/// before `:/` is a folder whose name ends in a colon.
const KNOWN_SCHEMES: [&str; 12] =
    ["abfs", "az", "file", "gs", "har", "hdfs", "http", "https", "oss", "ram", "s3", "viewfs"];

/// The local path that `folder` stands for. A URL that points anywhere else is refused.
pub(super) fn local_path(folder: &Path) -> Result<&Path> {
    let name = folder.as_os_str().as_bytes();
    let Some((scheme, rest)) = split_scheme(name) else {
        return Ok(if name.is_empty() { Path::new(".") } else { folder });
    };
    let refuse = |reason| invalid(format!("cannot use the URL {} for a dump: {reason}", folder.display()));
    if scheme != "file" {
        return Err(refuse(
            "it must be on a mounted file system; give a folder of that name by its absolute path",
        ));
    }
    let path = rest.strip_prefix(b"//localhost").or(rest.strip_prefix(b"//")).unwrap_or(rest);
    if !path.starts_with(b"/") {
        return Err(refuse("it names a host; a local one starts with file:///"));
    }
    let has_escape = path.windows(3).any(|it| it[0] == b'%' && it[1..].iter().all(u8::is_ascii_hexdigit));
    if has_escape {
        return Err(refuse("TensorFlow and the standard read its % differently; give the plain path"));
    }
    Ok(Path::new(OsStr::from_bytes(path)))
}

/// A URL's scheme in lower case, and what follows the colon.
fn split_scheme(name: &[u8]) -> Option<(String, &[u8])> {
    let colon = name.iter().position(|&it| it == b':')?;
    let (scheme, rest) = (str::from_utf8(&name[..colon]).ok()?.to_ascii_lowercase(), &name[colon + 1..]);
    let is_scheme = scheme.starts_with(|it: char| it.is_ascii_alphabetic())
        && scheme.chars().all(|it| it.is_ascii_alphanumeric() || "+-.".contains(it));
    let is_url = rest.starts_with(b"//") || (rest.starts_with(b"/") && KNOWN_SCHEMES.contains(&&*scheme));
    (is_scheme && is_url).then_some((scheme, rest))
}
