use bytes::Buf;
use rmp::encode;
use tfwire::Result;

use crate::formats::{Draft, beyond_format};
use crate::{Array, Dtype, Step};

type WriteArray<'a> = fn(&'a Array<'a>, &mut Draft<'a>) -> Result<()>;

pub(in crate::formats) fn write_nvzmq<'a>(arrays: &'a [Array<'a>], draft: &mut Draft<'a>) -> Result<()> {
    if arrays[0].path.0.is_empty() {
        draft.start_list(1);
    }
    tree(arrays, 0, nvzmq_array, draft)
}

pub(in crate::formats) fn write_numpy<'a>(arrays: &'a [Array<'a>], draft: &mut Draft<'a>) -> Result<()> {
    // Or its items would be taken for the element's.
    if arrays[0].path.0.is_empty() && is_plain(&arrays[0]) {
        draft.start_list(1);
    }
    tree(arrays, 0, numpy_array, draft)
}

/// Writes arrays whose paths agree up to `depth`.
fn tree<'a>(
    arrays: &'a [Array<'a>],
    depth: usize,
    write: WriteArray<'a>,
    draft: &mut Draft<'a>,
) -> Result<()> {
    let step = |array: &'a Array<'a>| array.path.0.get(depth);
    let children = arrays.chunk_by(|left, right| left.path.0.get(depth) == right.path.0.get(depth));
    let is_keyed = |array| step(array).map(|step| matches!(step, Step::Key(_)));
    match is_keyed(&arrays[0]) {
        None if arrays.len() == 1 => return write(&arrays[0], draft),
        kind if kind.is_none() || arrays.iter().any(|array| is_keyed(array) != kind) => {
            return Err(arrays[0].refuse("its path and the next do not make one list or dict"));
        }
        Some(true) => draft.start_map(children.clone().count()),
        _ => draft.start_list(children.clone().count()),
    }
    for child in children {
        if let Some(Step::Key(key)) = step(&child[0]) {
            draft.put_text(key);
        }
        tree(child, depth + 1, write, draft)?;
    }
    Ok(())
}

fn nvzmq_array<'a>(array: &'a Array<'a>, draft: &mut Draft<'a>) -> Result<()> {
    if array.dtype == Dtype::String {
        return Err(beyond_format(array, "strings"));
    }
    draft.start_map(3);
    draft.put_text("_shape");
    draft.put_shape(array.shape);
    draft.put_text("_dtype");
    draft.put_text(array.dtype.name());
    draft.put_text("_data");
    draft.put_items(array)
}

fn numpy_array<'a>(array: &'a Array<'a>, draft: &mut Draft<'a>) -> Result<()> {
    if is_plain(array) {
        return plain(array, draft);
    }
    let cannot = || beyond_format(array, format_args!("{} of shape {:?}", array.dtype, array.shape));
    let (order, code) =
        (if array.dtype.size() == 1 { '|' } else { '<' }, array.dtype.code().ok_or_else(cannot)?);
    draft.start_map(5);
    draft.put_bin(b"nd");
    always(encode::write_bool(&mut draft.bytes, true));
    draft.put_bin(b"type");
    draft.put_text(&format!("{order}{code}"));
    draft.put_bin(b"kind");
    draft.put_bin(b"");
    draft.put_bin(b"shape");
    draft.put_shape(array.shape);
    draft.put_bin(b"data");
    draft.put_items(array)
}

/// Whether it goes as msgpack's own values. Padded to one width, a string would lose its last zeros.
fn is_plain(array: &Array<'_>) -> bool {
    (array.is_literal || array.dtype == Dtype::String) && array.shape.len() <= 1
}

fn plain(array: &Array<'_>, draft: &mut Draft<'_>) -> Result<()> {
    check_len(array)?;
    array.shape.iter().for_each(|&len| draft.start_list(len));
    if array.dtype == Dtype::String {
        array.strings().for_each(|text| draft.put_bin(text));
        return Ok(());
    }
    let mut items = vec![0; array.len()];
    array.copy_to(&mut items);
    for mut item in items.chunks_exact(array.dtype.size()) {
        match array.dtype {
            Dtype::Int64 => always(encode::write_sint(&mut draft.bytes, item.get_i64_le())),
            Dtype::Uint64 => always(encode::write_uint(&mut draft.bytes, item.get_u64_le())),
            _ => always(encode::write_f64(&mut draft.bytes, item.get_f64_le())),
        }
    }
    Ok(())
}

fn check_len(array: &Array<'_>) -> Result<u32> {
    array.len().try_into().map_err(|_| beyond_format(array, "4 GiB in one array"))
}

fn always<T, E: std::fmt::Debug>(written: std::result::Result<T, E>) {
    written.expect("a vector takes any bytes");
}

impl<'a> Draft<'a> {
    fn start_list(&mut self, len: usize) {
        always(encode::write_array_len(&mut self.bytes, len as u32));
    }

    fn start_map(&mut self, len: usize) {
        always(encode::write_map_len(&mut self.bytes, len as u32));
    }

    fn put_text(&mut self, text: &str) {
        always(encode::write_str(&mut self.bytes, text));
    }

    fn put_bin(&mut self, bytes: &[u8]) {
        always(encode::write_bin(&mut self.bytes, bytes));
    }

    fn put_shape(&mut self, shape: &[usize]) {
        self.start_list(shape.len());
        shape.iter().for_each(|&len| always(encode::write_uint(&mut self.bytes, len as u64)));
    }

    fn put_items(&mut self, array: &'a Array<'a>) -> Result<()> {
        always(encode::write_bin_len(&mut self.bytes, check_len(array)?));
        self.put_array(array);
        Ok(())
    }
}
