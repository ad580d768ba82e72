//! tensorcom's format: a header and then the data for each array.
//!
//! A header is a dtype code and an info string of 8 bytes each, the rank, and the dimensions. The pieces
//! are frames of their own, or chunks of one frame: the magic, a length, and the piece, padded to 64.

use bytes::{BufMut, Bytes};
use tfwire::Result;

use super::builder::{Builder, Found, shape};
use super::cursor::Cursor;
use super::draft::padding;
use super::{Draft, beyond_format, label, malformed, only_frame};
use crate::dtype::Layout;
use crate::element::MAX_COMPONENTS;
use crate::{Array, Dtype, Path};

pub(super) const MAGIC: &[u8] = b"~TenBin~";
const FIELD: usize = 8;
/// tensorcom writes no more.
const MAX_RANK: usize = 9;

pub(super) fn is_header(frame: &[u8]) -> bool {
    frame.len() >= 3 * FIELD && matches!(frame, [b'a'..=b'z', b'1'..=b'9', _, 0, 0, 0, 0, 0, ..])
}

pub(super) fn read(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let pieces = if frames[0].starts_with(MAGIC) { &chunks(only_frame(frames)?)? } else { frames };
    let (pairs, []) = pieces.as_chunks() else {
        return Err(Path::from(pieces.len() / 2).blame(malformed("its header has no data after it")));
    };
    let mut infos = Vec::new();
    for (index, [header, data]) in pairs.iter().enumerate() {
        builder.add(index.into(), array(Cursor::new(header), data, &mut infos))?;
    }
    builder.label(infos);
    Ok(())
}

fn chunks(frame: &Bytes) -> Result<Vec<Bytes>> {
    let (mut frame, mut chunks) = (Cursor::new(frame), Vec::new());
    // Beyond that, the builder refuses the message.
    while frame.remaining() > 0 && chunks.len() < 2 * (MAX_COMPONENTS + 1) {
        let component = Path::from(chunks.len() / 2);
        chunks.push(chunk(&mut frame).map_err(|cause| component.blame(cause))?);
    }
    Ok(chunks)
}

fn chunk(frame: &mut Cursor<'_>) -> Result<Bytes> {
    if frame.take(MAGIC.len())? != MAGIC {
        return Err(malformed(format!("no chunk starts at byte {}", frame.position() - MAGIC.len())));
    }
    let len = frame.size64()?;
    let chunk = frame.share(len)?;
    frame.take(padding(len).min(frame.remaining()))?;
    Ok(chunk)
}

fn array(mut header: Cursor<'_>, data: &Bytes, infos: &mut Vec<String>) -> Result<Found> {
    let mut text = || header.take(FIELD).map(|field| String::from_utf8_lossy(field).replace('\0', ""));
    let (code, info) = (text()?, text()?);
    infos.push(info);
    let shape = shape(header.size64()?, || header.size64())?;
    Ok(Found::new(Layout::parse(&code)?, shape, data.clone()))
}

pub(super) fn write_multipart<'a>(arrays: &'a [Array<'a>], draft: &mut Draft<'a>) -> Result<()> {
    for array in arrays {
        draft.start_frame();
        draft.bytes.extend(header(array)?);
        draft.start_frame();
        draft.put_array(array);
    }
    Ok(())
}

pub(super) fn write_single<'a>(arrays: &'a [Array<'a>], draft: &mut Draft<'a>) -> Result<()> {
    let start_chunk = |draft: &mut Draft<'_>, len: usize| {
        draft.bytes.extend(MAGIC);
        draft.bytes.put_u64_le(len as u64);
    };
    for array in arrays {
        let header = header(array)?;
        start_chunk(draft, header.len());
        draft.bytes.extend(&header);
        draft.pad(header.len());
        start_chunk(draft, array.len());
        draft.put_array(array);
        draft.pad(array.len());
    }
    Ok(())
}

fn header(array: &Array<'_>) -> Result<Vec<u8>> {
    let is_real = !matches!(array.dtype, Dtype::Bool | Dtype::Complex64 | Dtype::Complex128);
    let code = array.dtype.code().filter(|_| is_real).ok_or_else(|| beyond_format(array, array.dtype))?;
    let info = label(array)?;
    if info.is_some_and(|it| !(1..=FIELD).contains(&it.len()) || !it.is_ascii() || it.contains('\0')) {
        return Err(beyond_format(array, format_args!("a key other than 1 to {FIELD} ASCII characters")));
    }
    if array.shape.len() > MAX_RANK {
        return Err(beyond_format(array, format_args!("over {MAX_RANK} dimensions")));
    }
    let mut header = format!("{code:\0<FIELD$}{:\0<FIELD$}", info.unwrap_or_default()).into_bytes();
    [array.shape.len()].iter().chain(array.shape).for_each(|&size| header.put_u64_le(size as u64));
    Ok(header)
}
