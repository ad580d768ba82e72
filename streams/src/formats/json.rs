//! pyzmq's recipe: `{"dtype": …, "shape": …}` or a list of those, and then a frame for each array.

use bytes::Bytes;
use serde_json::{Value, json};
use tfwire::{Code, Result};

use super::builder::{Builder, RawTensor};
use super::checks::{cannot_carry, flat_key, malformed, pickle};
use super::encoder::Encoder;
use crate::dtype::Layout;
use crate::{Array, Dtype, Path, Step};

/// Parsing takes many times the memory of the text.
const MAX_HEADER: usize = 1 << 20;

pub(super) fn is_header(frame: &[u8]) -> bool {
    // The second character counts too, so that a topic such as `[train]` is not taken for a header.
    let mut characters = frame.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!(
        [characters.next(), characters.next()],
        [Some(b'{'), Some(b'"' | b'\'' | b'}')] | [Some(b'['), Some(b'{')]
    )
}

pub(super) fn read(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let (header, data) = (&frames[0], &frames[1..]);
    if header.len() > MAX_HEADER {
        return Err(Code::ResourceExhausted.because(format!("its header has over {MAX_HEADER} bytes")));
    }
    let header =
        serde_json::from_slice(header).map_err(|why| malformed(format!("its header is not JSON: {why}")))?;
    let headers = if let Value::Array(headers) = header { headers } else { vec![header] };
    if headers.len() != data.len() {
        let problem = format!("it describes {} array(s), and {} frame(s) follow", headers.len(), data.len());
        return Err(malformed(problem));
    }
    let mut names = Vec::new();
    for (index, (header, data)) in headers.iter().zip(data).enumerate() {
        let name = header["name"].as_str().unwrap_or_default().to_owned();
        let mut add = |builder: &mut Builder<'_>| {
            builder.add(index.into(), array(header, data))?;
            names.push(name.clone());
            Ok(())
        };
        if name.is_empty() {
            add(builder)?
        } else {
            builder.add_under(&Path(vec![Step::Key(name.clone())]), add)?
        }
    }
    builder.set_names(names);
    Ok(())
}

fn array(header: &Value, data: &Bytes) -> Result<RawTensor> {
    let layout = match header["dtype"].as_str().ok_or_else(|| malformed("its header has no \"dtype\""))? {
        "object" | "|O" => return Err(pickle()),
        dtype => Layout::parse(dtype)?,
    };
    let size = |size: &Value| size.as_u64().and_then(|size| size.try_into().ok());
    let shape = header["shape"].as_array().and_then(|shape| shape.iter().map(size).collect());
    let shape = shape.ok_or_else(|| malformed("its header has no \"shape\" that is a list of sizes"))?;
    // Other unknown keys are ignored, but ignoring these would scramble the items.
    if header["order"] == "F" || header["fortran_order"] == true {
        return Err(Code::InvalidArgument.because("it is in Fortran order; send np.ascontiguousarray(array)"));
    }
    Ok(RawTensor::new(layout, shape, data.clone()))
}

pub(super) fn write<'a>(arrays: &'a [Array<'a>], encoder: &mut Encoder<'a>) -> Result<()> {
    let describe = |array: &Array<'_>| {
        let mut header = json!({"dtype": array.dtype.name(), "shape": array.shape});
        match flat_key(array)? {
            _ if array.dtype == Dtype::String => return Err(cannot_carry(array, "strings")),
            Some("") => return Err(cannot_carry(array, "an empty key")),
            Some(name) => header["name"] = name.into(),
            None => {}
        }
        Ok(header)
    };
    let mut headers = arrays.iter().map(describe).collect::<Result<Vec<_>>>()?;
    let header = if headers.len() == 1 { headers.remove(0) } else { headers.into() };
    encoder.bytes = header.to_string().into_bytes();
    for array in arrays {
        encoder.start_frame();
        encoder.put_array(array);
    }
    Ok(())
}
