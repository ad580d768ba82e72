//! The types of a tensor's elements. Collectives and streams both take their facts from this table.

/// What is known about one type.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Info {
    /// As in NumPy and in TensorFlow's Python.
    pub name: &'static str,
    /// NumPy's type string without the byte order, such as `f4`.
    pub numpy_code: Option<&'static str>,
    /// Its number in TensorFlow's `DataType`.
    pub tensorflow_number: u32,
    /// The bytes of one element, or of one string's length.
    pub size: usize,
}

/// Every type. The variants of the collectives' `DType` and of the streams' `Dtype` are in this order.
pub const TABLE: [Info; 16] = [
    row("bool", Some("b1"), 10, 1),
    row("int8", Some("i1"), 6, 1),
    row("int16", Some("i2"), 5, 2),
    row("int32", Some("i4"), 3, 4),
    row("int64", Some("i8"), 9, 8),
    row("uint8", Some("u1"), 4, 1),
    row("uint16", Some("u2"), 17, 2),
    row("uint32", Some("u4"), 22, 4),
    row("uint64", Some("u8"), 23, 8),
    row("float16", Some("f2"), 19, 2),
    row("bfloat16", None, 14, 2),
    row("float32", Some("f4"), 1, 4),
    row("float64", Some("f8"), 2, 8),
    row("complex64", Some("c8"), 8, 8),
    row("complex128", Some("c16"), 18, 16),
    row("string", None, 7, 8),
];

const fn row(
    name: &'static str,
    numpy_code: Option<&'static str>,
    tensorflow_number: u32,
    size: usize,
) -> Info {
    Info { name, numpy_code, tensorflow_number, size }
}
