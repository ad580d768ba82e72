//! NCCL's reductions. They take the ranks in another order than tfwire's own, so floats round differently.

use half::{bf16, f16};

const SUM: u32 = 0;
const PRODUCT: u32 = 1;
const MAX: u32 = 2;
const MIN: u32 = 3;
const AVERAGE: u32 = 4;

/// Of an `ncclDataType_t`.
pub(super) fn size(number: u32) -> usize {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][number as usize]
}

pub(super) fn reduce(inputs: &[Vec<u8>], number: u32, operator: u32) -> Vec<u8> {
    macro_rules! fold {
        ($type:ty, $first:expr, $step:expr) => {{
            let column = |index: usize| {
                let at = |input: &Vec<u8>| <$type>::from_ne_bytes(input.as_chunks().0[index]);
                inputs.iter().rev().map(at).map($first).reduce($step).unwrap().to_ne_bytes()
            };
            (0..inputs[0].len() / size(number)).flat_map(column).collect()
        }};
    }
    macro_rules! integers {
        ($type:ty) => {
            fold!($type, |it| it, |a, b| match operator {
                SUM => a.wrapping_add(b),
                PRODUCT => a.wrapping_mul(b),
                MAX => a.max(b),
                MIN => a.min(b),
                _ => panic!("NCCL does not say how it rounds an integer"),
            })
        };
    }
    macro_rules! floats {
        ($type:ty, $narrow:expr) => {{
            let factor: $type = $narrow(if operator == AVERAGE { 1.0 / inputs.len() as f64 } else { 1.0 });
            fold!($type, |it| it * factor, |a, b| match operator {
                SUM | AVERAGE => a + b,
                PRODUCT => a * b,
                _ => panic!("NCCL does not say whether a NaN wins"),
            })
        }};
    }
    match number {
        0 => integers!(i8),
        1 => integers!(u8),
        2 => integers!(i32),
        3 => integers!(u32),
        4 => integers!(i64),
        5 => integers!(u64),
        6 => floats!(f16, f16::from_f64),
        7 => floats!(f32, |it| it as f32),
        8 => floats!(f64, |it| it),
        _ => floats!(bf16, bf16::from_f64),
    }
}
