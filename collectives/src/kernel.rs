//! The arithmetic, compiled for several instruction sets and picked at run time.
//!
//! Every NaN leaves as the same one. Which payload survives is up to the processor and the order of
//! its operands, and ranks must agree to the bit.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use multiversion::multiversion;

use crate::narrow::{Brain, Half};
use crate::{DType, Reduction, denormals};

/// One reduction on one type.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub(crate) dtype: DType,
    pub(crate) reduction: Reduction,
    /// What an average is divided by.
    pub(crate) group_size: usize,
}

/// Calls a generic function with the type of a dtype's numbers.
macro_rules! with_number {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            DType::I8 => $function::<i8> $arguments,
            DType::I16 => $function::<i16> $arguments,
            DType::I32 => $function::<i32> $arguments,
            DType::I64 => $function::<i64> $arguments,
            DType::U8 | DType::Bool => $function::<u8> $arguments,
            DType::U16 => $function::<u16> $arguments,
            DType::U32 => $function::<u32> $arguments,
            DType::U64 => $function::<u64> $arguments,
            DType::F16 => $function::<Half> $arguments,
            DType::BF16 => $function::<Brain> $arguments,
            DType::F32 | DType::C64 => $function::<f32> $arguments,
            DType::F64 | DType::C128 => $function::<f64> $arguments,
        }
    };
}

impl Kernel {
    /// Reduces `next` into `total`, element by element.
    pub(crate) fn fold(self, total: &mut [u8], next: &[u8]) {
        assert_eq!(total.len(), next.len());
        denormals::kept(&mut || with_number!(self.dtype, fold(self.reduction, total, next)));
    }

    /// Turns the fold over all ranks into the result.
    pub(crate) fn finish(self, total: &mut [u8]) {
        if self.reduction == Reduction::Average {
            denormals::kept(&mut || with_number!(self.dtype, divide(total, self.group_size)));
        }
    }
}

fn fold<T: Number>(reduction: Reduction, total: &mut [u8], next: &[u8]) {
    match reduction {
        Reduction::Sum | Reduction::Average => zip(total, next, T::sum),
        Reduction::Min => zip(total, next, T::least),
        Reduction::Max => zip(total, next, T::greatest),
        Reduction::Product => zip(total, next, T::product),
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn zip<T: Pod, F: Fn(T, T) -> T>(total: &mut [u8], next: &[u8], combine: F) {
    for (total, next) in total.chunks_exact_mut(size_of::<T>()).zip(next.chunks_exact(size_of::<T>())) {
        total.copy_from_slice(bytes_of(&combine(pod_read_unaligned(total), pod_read_unaligned(next))));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn divide<T: Number>(total: &mut [u8], divisor: usize) {
    for total in total.chunks_exact_mut(size_of::<T>()) {
        total.copy_from_slice(bytes_of(&pod_read_unaligned::<T>(total).over(divisor)));
    }
}

trait Number: Pod {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn over(self, divisor: usize) -> Self;
}

/// Implements [`Number`], inlined so that each version of a loop gets its own instructions.
macro_rules! number {
    ($($type:ty),*: |$a:ident, $b:ident| $sum:expr, $product:expr, $least:expr, $greatest:expr, $over:expr) => {$(
        impl Number for $type {
            #[inline(always)] fn sum(self, $b: Self) -> Self { let $a = self; $sum }
            #[inline(always)] fn product(self, $b: Self) -> Self { let $a = self; $product }
            #[inline(always)] fn least(self, $b: Self) -> Self { let $a = self; $least }
            #[inline(always)] fn greatest(self, $b: Self) -> Self { let $a = self; $greatest }
            #[inline(always)] fn over(self, $b: usize) -> Self { let $a = self; $over }
        }
    )*};
}

macro_rules! canonical {
    ($value:expr) => {{
        let value = $value;
        if value.is_nan() { Self::NAN } else { value }
    }};
}

number!(i8, i16, i32, i64: |a, b|
    a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b), (a as i64 / b as i64) as Self);
number!(u8, u16, u32, u64: |a, b|
    a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b), (a as u64 / b as u64) as Self);
number!(f32, f64: |a, b|
    canonical!(a + b),
    canonical!(a * b),
    canonical!(if b < a || b.is_nan() { b } else { a }),
    canonical!(if b > a || b.is_nan() { b } else { a }),
    canonical!(a / b as Self));
number!(Half, Brain: |a, b|
    Self::round(a.widen().sum(b.widen())),
    Self::round(a.widen().product(b.widen())),
    Self::round(a.widen().least(b.widen())),
    Self::round(a.widen().greatest(b.widen())),
    Self::round(a.widen().over(b)));

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, pod_collect_to_vec};
    use half::{bf16, f16};

    use super::*;

    /// Reduces two tensors that are not aligned.
    fn reduce<T: Pod>(dtype: DType, reduction: Reduction, a: &[T], b: &[T]) -> Vec<T> {
        let [mut total, next] = [a, b].map(|values| [&[0], cast_slice::<T, u8>(values)].concat());
        let kernel = Kernel { dtype, reduction, group_size: 3 };
        kernel.fold(&mut total[1..], &next[1..]);
        kernel.finish(&mut total[1..]);
        pod_collect_to_vec(&total[1..])
    }

    #[test]
    fn every_half_precision_number_is_rounded_as_the_half_crate_does() {
        let a: Vec<u16> = (0..=u16::MAX).chain(0..7).collect();
        let mut b = a.clone();
        fastrand::Rng::with_seed(1).shuffle(&mut b);
        macro_rules! check {
            ($dtype:expr, $type:ident) => {
                let average = |a: $type, b: $type| (a + b) / $type::from_f32(3.0);
                let operations: [(_, &dyn Fn($type, $type) -> $type); 2] =
                    [(Reduction::Average, &average), (Reduction::Product, &|a, b| a * b)];
                for (reduction, operation) in operations {
                    for ((&a, &b), found) in a.iter().zip(&b).zip(reduce($dtype, reduction, &a, &b)) {
                        let exact = operation($type::from_bits(a), $type::from_bits(b));
                        assert_eq!(found, if exact.is_nan() { $type::NAN } else { exact }.to_bits());
                    }
                }
            };
        }
        check!(DType::F16, f16);
        check!(DType::BF16, bf16);
    }

    #[test]
    fn a_nan_wins_from_either_side_and_loses_its_payload() {
        let odd = f32::from_bits(0xffc0_1234);
        let (a, b) = ([odd, 1.0].repeat(41), [2.0, odd].repeat(41));
        for reduction in [Reduction::Sum, Reduction::Min, Reduction::Max, Reduction::Product] {
            assert!(
                reduce(DType::F32, reduction, &a, &b).iter().all(|it| it.to_bits() == f32::NAN.to_bits())
            );
        }
    }

    #[test]
    fn integers_wrap_and_their_average_is_rounded_towards_zero() {
        assert_eq!(reduce(DType::I8, Reduction::Sum, &[127i8], &[1]), [-128]);
        assert_eq!(reduce(DType::I32, Reduction::Average, &[-4, 4], &[-1, 1]), [-1, 1]);
        assert_eq!(reduce(DType::U64, Reduction::Average, &[u64::MAX], &[0]), [u64::MAX / 3]);
    }
}
