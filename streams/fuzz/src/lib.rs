//! What must hold for any bytes: no panic, no memory beyond the limit, and only sound tensors.

use std::sync::LazyLock;

use bytes::Bytes;
use tfwire::{ALIGNMENT, Pool};
use tfwire_streams::{Array, Format, Signature};

const LIMIT: usize = 1 << 20;
const BETWEEN_FRAMES: u8 = 0xfe;

static POOL: LazyLock<Pool> = LazyLock::new(|| Pool::new(0));
static SIGNATURES: LazyLock<[Signature; 3]> = LazyLock::new(|| {
    let kinds = [r#""dense""#, r#""sparse""#, r#"{"ragged": {"rank": 2, "splits": "int32"}}"#];
    kinds.map(|kind| {
        format!(r#"[{{"path": [], "position": 0, "dtype": "float16", "kind": {kind}}}]"#).parse().unwrap()
    })
});

pub fn decode(input: &[u8], format: Option<Format>) {
    let frames: Vec<_> = input.split(|&byte| byte == BETWEEN_FRAMES).map(Bytes::copy_from_slice).collect();
    let Ok((_, element)) = tfwire_streams::decode(&frames, format, LIMIT, &POOL) else { return };
    let components = &element.components;
    assert!(components.iter().map(|it| it.data.len()).sum::<usize>() <= LIMIT);
    assert!(components.iter().all(|it| it.data.is_empty() || it.data.as_ptr().addr() % ALIGNMENT == 0));

    let arrays =
        components.iter().map(|it| Array::new(it.path.clone(), it.dtype.name(), &it.shape, &it.data));
    if let Ok(frames) = Format::Wire.encode(&arrays.collect::<Result<Vec<_>, _>>().unwrap(), &POOL) {
        let again = tfwire_streams::decode(&frames, None, LIMIT, &POOL).unwrap().1.components;
        assert!(
            again
                .iter()
                .map(|it| (&it.shape, &it.data))
                .eq(components.iter().map(|it| (&it.shape, &it.data)))
        );
    }
    SIGNATURES.iter().for_each(|signature| _ = signature.apply(&mut element.clone(), &POOL));
}
