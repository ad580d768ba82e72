//! A collective as calls of NCCL's.

use tfwire::api::Segment;
use tfwire_cuda::nccl::{Arithmetic, Number, Operator, Step};

use super::Job;
use crate::collective::Signature;
use crate::collective::agreement;
use crate::{DType, Operation, Rank, Reduction};

/// Whether NCCL gives what the host would, but for the rounding of floats. Every rank answers alike.
pub(super) fn has_steps(signature: &Signature) -> bool {
    match signature.operation {
        Operation::AllReduce(reduction) | Operation::ReduceScatter(reduction) => {
            arithmetic(signature.dtype, reduction).is_some()
        }
        _ => true,
    }
}

fn arithmetic(dtype: DType, reduction: Reduction) -> Option<Arithmetic> {
    let number = match dtype {
        DType::I8 => Number::I8,
        DType::Bool | DType::U8 => Number::U8,
        DType::I16 | DType::U16 => return None,
        DType::I32 => Number::I32,
        DType::U32 => Number::U32,
        DType::I64 => Number::I64,
        DType::U64 => Number::U64,
        DType::F16 => Number::F16,
        DType::BF16 => Number::BF16,
        DType::F32 | DType::C64 => Number::F32,
        DType::F64 | DType::C128 => Number::F64,
    };
    let is_float = matches!(number, Number::F16 | Number::BF16 | Number::F32 | Number::F64);
    let operator = match reduction {
        Reduction::Sum => Operator::Sum,
        Reduction::Product => Operator::Product,
        Reduction::Average if is_float => Operator::Average,
        Reduction::Min if !is_float => Operator::Min,
        Reduction::Max if !is_float => Operator::Max,
        // NCCL promises neither that a NaN wins, nor how an integer is rounded.
        Reduction::Average | Reduction::Min | Reduction::Max => return None,
    };
    Some(Arithmetic(number, operator))
}

/// Adds those of a job that [has steps](has_steps). What is empty is left out, at all of its ranks.
pub(super) fn add(steps: &mut Vec<Step>, job: &Job, rank: Rank, size: usize) {
    let (signature, input, output) = (&job.signature, job.memory.input, job.memory.output);
    let counts = &job.launch.counts;
    let how = |reduction| arithmetic(signature.dtype, reduction).expect("it has steps");
    let blocks = |memory, rows: &[usize]| blocks(memory, rows, signature.row_len());
    match signature.operation {
        Operation::AllReduce(_) | Operation::ReduceScatter(_) | Operation::Broadcast { .. }
            if signature.len() == 0 => {}
        Operation::AllReduce(reduction) => steps.push(Step::AllReduce { input, output, how: how(reduction) }),
        Operation::ReduceScatter(reduction) if signature.rows().is_multiple_of(size) => {
            steps.push(Step::ReduceScatter { input, output, how: how(reduction) });
        }
        Operation::ReduceScatter(reduction) => {
            let shares: Vec<_> = (0..size).map(|rank| job.share(rank, size)).collect();
            for (root, input) in blocks(input, &shares) {
                // NCCL uses only the root's output.
                let output = if root == rank { output } else { input };
                steps.push(Step::Reduce { input, output, how: how(reduction), root });
            }
        }
        Operation::Broadcast { .. } => {
            let root = job.launch.root;
            steps.push(Step::Broadcast { input: if root == rank { input } else { output }, output, root });
        }
        Operation::AllGather if input.len > 0 && counts.iter().all(|&rows| rows == signature.rows()) => {
            steps.push(Step::AllGather { input, output });
        }
        Operation::AllGather => {
            for (root, output) in blocks(output, counts) {
                steps.push(Step::Broadcast {
                    input: if root == rank { input } else { output },
                    output,
                    root,
                });
            }
        }
        Operation::AllToAll { .. } => {
            let splits = agreement::splits(signature, size).expect("the coordinator has checked them");
            steps.extend(blocks(input, &splits).into_iter().map(|(to, input)| Step::Send { input, to }));
            steps.extend(
                blocks(output, counts).into_iter().map(|(from, output)| Step::Receive { output, from }),
            );
        }
        Operation::Barrier | Operation::Join => {}
    }
}

/// Each rank that has bytes in `memory`, with those.
fn blocks(memory: Segment, rows: &[usize], row_len: usize) -> Vec<(Rank, Segment)> {
    let (mut blocks, mut offset) = (Vec::new(), 0);
    for (rank, len) in rows.iter().map(|rows| rows * row_len).enumerate().filter(|&(_, len)| len > 0) {
        blocks.push((rank, memory.slice(offset, len)));
        offset += len;
    }
    blocks
}
