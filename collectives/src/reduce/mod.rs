//! The arithmetic, compiled for several instruction sets and picked at run time.
//!
//! Every NaN leaves as the same one. Which payload survives is up to the processor and the order of
//! its operands, and ranks must agree to the bit.

mod denormals;
mod element;
mod narrow;

pub use self::element::{DType, Reduction};
use bytemuck::Pod;
use multiversion::multiversion;
use tfwire::api::Segment;

use self::narrow::{Bf16, Half};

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
            DType::BF16 => $function::<Bf16> $arguments,
            DType::F32 | DType::C64 => $function::<f32> $arguments,
            DType::F64 | DType::C128 => $function::<f64> $arguments,
        }
    };
}

/// The arguments of [`Kernel::fold`], for whichever thread does it.
#[derive(Clone, Copy)]
pub(crate) struct Fold {
    pub(crate) kernel: Kernel,
    pub(crate) total: Segment,
    pub(crate) next: Segment,
    pub(crate) to: Segment,
}

impl Fold {
    /// # Safety
    /// As for [`Kernel::fold`].
    pub(crate) unsafe fn run(self) {
        // SAFETY: by the caller.
        unsafe { self.kernel.fold(self.total, self.next, self.to) }
    }
}

impl Kernel {
    /// Reduces `total` and `next` into `to`, element by element.
    ///
    /// # Safety
    /// The operands are readable and `to` is writable. It is one of them, or overlaps neither.
    pub(crate) unsafe fn fold(self, total: Segment, next: Segment, to: Segment) {
        assert!(total.len == to.len && next.len == to.len);
        let operands = Operands { total: total.data, next: next.data, to: to.data, len: to.len };
        // SAFETY: by the caller.
        denormals::kept(&mut || unsafe { with_number!(self.dtype, fold(self.reduction, operands)) });
    }

    /// Turns the fold over all ranks into the result.
    ///
    /// # Safety
    /// `total` is writable, and nothing else touches it.
    pub(crate) unsafe fn finish(self, total: Segment) {
        if self.reduction == Reduction::Average && total.len > 0 {
            // SAFETY: by the caller.
            denormals::kept(&mut || unsafe { with_number!(self.dtype, divide(total, self.group_size)) });
        }
    }
}

#[derive(Clone, Copy)]
struct Operands {
    total: *const u8,
    next: *const u8,
    to: *mut u8,
    len: usize,
}

/// # Safety
/// As for [`Kernel::fold`].
unsafe fn fold<T: Number>(reduction: Reduction, operands: Operands) {
    // SAFETY: by the caller.
    unsafe {
        match reduction {
            Reduction::Sum | Reduction::Average => zip(operands, T::sum),
            Reduction::Min => zip(operands, T::least),
            Reduction::Max => zip(operands, T::greatest),
            Reduction::Product => zip(operands, T::product),
        }
    }
}

/// # Safety
/// As for [`Kernel::fold`].
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
unsafe fn zip<T: Pod, F: Fn(T, T) -> T>(operands: Operands, combine: F) {
    let (total, next, to) = (operands.total.cast::<T>(), operands.next.cast::<T>(), operands.to.cast::<T>());
    let count = operands.len / size_of::<T>();
    // The compiler vectorises a loop for pointers that it can see to be the same, or finds to be apart when
    // it runs. So each case has its own loop. A loop over blocks would not do: with link-time optimisation
    // it is vectorised a second time, with gathers, and takes four times as long.
    // SAFETY: by the caller.
    unsafe {
        if total == to {
            zip_elements(to, next, to, count, combine);
        } else if next == to {
            zip_elements(total, to, to, count, combine);
        } else {
            zip_elements(total, next, to, count, combine);
        }
    }
}

/// # Safety
/// `total` and `next` have `count` readable elements, and `to` as many writable ones.
#[inline(always)]
unsafe fn zip_elements<T: Pod>(
    total: *const T,
    next: *const T,
    to: *mut T,
    count: usize,
    combine: impl Fn(T, T) -> T,
) {
    for at in 0..count {
        // SAFETY: by the caller.
        unsafe {
            let result = combine(total.add(at).read_unaligned(), next.add(at).read_unaligned());
            to.add(at).write_unaligned(result);
        }
    }
}

/// # Safety
/// As for [`Kernel::finish`].
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
unsafe fn divide<T: Number>(total: Segment, divisor: usize) {
    let elements = total.data.cast::<T>();
    for at in 0..total.len / size_of::<T>() {
        // SAFETY: by the caller.
        unsafe { elements.add(at).write_unaligned(elements.add(at).read_unaligned().over(divisor)) };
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
number!(Half, Bf16: |a, b|
    Self::round(a.widen().sum(b.widen())),
    Self::round(a.widen().product(b.widen())),
    Self::round(a.widen().least(b.widen())),
    Self::round(a.widen().greatest(b.widen())),
    Self::round(a.widen().over(b)));

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec};
    use half::{bf16, f16};

    use super::*;

    /// Reduces two tensors that are not aligned.
    fn reduce<T: Pod>(dtype: DType, reduction: Reduction, a: &[T], b: &[T]) -> Vec<T> {
        let [mut total, next] = [a, b].map(|values| [&[0], cast_slice::<T, u8>(values)].concat());
        let kernel = Kernel { dtype, reduction, group_size: 3 };
        let in_place = Segment::from(&mut total[1..]);
        // SAFETY: both vectors are this function's.
        unsafe {
            kernel.fold(in_place, next[1..].into(), in_place);
            kernel.finish(in_place);
        }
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
    fn the_result_may_go_to_either_operand_or_elsewhere() {
        let kernel = Kernel { dtype: DType::I32, reduction: Reduction::Sum, group_size: 2 };
        for count in [0, 1, 15, 16, 17, 255, 1000] {
            for destination in 0..3 {
                let mut tensors: [Vec<i32>; 3] =
                    [1, 1000, 0].map(|step| (0..count).map(|it| it * step).collect());
                let mut expected = tensors.clone();
                expected[destination] = (0..count).map(|it| it * 1001).collect();
                let segments = tensors.each_mut().map(|it| Segment::from(cast_slice_mut::<i32, u8>(it)));
                // SAFETY: the vectors are this function's.
                unsafe { kernel.fold(segments[0], segments[1], segments[destination]) };
                assert_eq!(tensors, expected);
            }
        }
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
