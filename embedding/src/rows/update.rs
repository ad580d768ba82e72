use super::rule::add_scaled;

/// How a row is updated. A key that is given twice is updated twice, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    /// It gets the new values.
    Overwrite,
    /// It gets this multiple of them added.
    Add(f32),
    /// As `Overwrite`, but a dynamic table inserts a missing key, which the first two variants skip.
    Insert,
    /// As `Insert`, and a dynamic table drops all its other keys. More keys than it can hold are an error.
    Replace,
}

impl Update {
    #[inline(always)]
    pub(crate) fn apply(self, row: &mut [f32], values: &[f32]) {
        match self {
            Self::Add(scale) => add_scaled(row, scale, values),
            _ => row.copy_from_slice(values),
        }
    }
}
