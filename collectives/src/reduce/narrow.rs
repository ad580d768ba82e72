//! The 16-bit floats, to and from float32. Every case is computed and one is picked, so that loops are
//! vectorised: with the conversions of the `half` crate, an all-reduce takes three times as long.
//!
//! Rounding is to the nearest, and ties to even. A NaN must be the canonical one.

use bytemuck::{Pod, Zeroable};

/// A bfloat16: the upper half of a float32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16(u16);

impl Bf16 {
    #[inline(always)]
    pub(crate) fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    pub(crate) fn round(value: f32) -> Self {
        Self(shift_rounding(value.to_bits(), 16) as u16)
    }
}

/// A float16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Half(u16);

impl Half {
    const SIGN: u32 = 0x8000;
    const INFINITY: u32 = 0x7c00;
    const NAN: u32 = 0x7e00;
    const LEAST_NORMAL: u32 = 0x0400;
    /// The step between subnormal numbers.
    const UNIT: f32 = 1.0 / (1 << 24) as f32;
    /// The bits of a float32's fraction that it lacks.
    const LOST: u32 = 13;
    /// How much further a float32's exponent is biased.
    const BIAS: u32 = (127 - 15) << 23;

    #[inline(always)]
    pub(crate) fn widen(self) -> f32 {
        let (sign, size) = (u32::from(self.0) & Self::SIGN, u32::from(self.0) & !Self::SIGN);
        let normal = (size << Self::LOST) + if size >= Self::INFINITY { 2 * Self::BIAS } else { Self::BIAS };
        let subnormal = (size as i32 as f32 * Self::UNIT).to_bits();
        f32::from_bits(sign << 16 | if size < Self::LEAST_NORMAL { subnormal } else { normal })
    }

    #[inline(always)]
    pub(crate) fn round(value: f32) -> Self {
        let (sign, size) = (value.to_bits() >> 16 & Self::SIGN, value.abs().to_bits());
        let normal = shift_rounding(size.wrapping_sub(Self::BIAS), Self::LOST).min(Self::INFINITY);
        // Next to a half, a float32's last bit is worth one unit, so the addition does the rounding.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let finite = if size < Self::BIAS + (Self::LEAST_NORMAL << Self::LOST) { subnormal } else { normal };
        Self((sign | if value.is_nan() { Self::NAN } else { finite }) as u16)
    }
}

#[inline(always)]
fn shift_rounding(bits: u32, by: u32) -> u32 {
    bits.wrapping_add((1 << (by - 1)) - 1 + (bits >> by & 1)) >> by
}
