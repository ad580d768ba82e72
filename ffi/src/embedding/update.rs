//! Writing to a rank's own rows.

use std::ffi::c_char;

use tfwire::{Code, Result};
use tfwire_embedding::{PooledGradient, Rule, Update};

use super::exchange::workers;
use super::{tfwire_floats, tfwire_table};
use crate::runtime::runtime;
use crate::types::{array, borrow, guard, text, tfwire_bytes, tfwire_status};

/// Updates this rank's rows at `indices`, which are rows of the shard or a dynamic table's keys.
///
/// `how` is "add", which adds `scale` times the values, or "overwrite"; these skip a key that is missing.
/// "insert" takes such a key, and "replace" also drops all the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_table_update(
    table: *const tfwire_table,
    how: *const c_char,
    scale: f32,
    indices: *const i64,
    indices_len: usize,
    values: *const f32,
    values_len: usize,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a table, a string and arrays of those lengths, or null.
        let (mut table, how, indices, values) = unsafe {
            (
                borrow(table, "table")?.read_mut()?,
                text(how, "how")?,
                array(indices, indices_len, "indices")?,
                array(values, values_len, "values")?,
            )
        };
        let update = match how {
            "add" => Update::Add(scale),
            "overwrite" => Update::Overwrite,
            "insert" => Update::Insert,
            "replace" => Update::Replace,
            _ => return Err(Code::InvalidArgument.because(format!("there is no update {how:?}"))),
        };
        table.write(update, indices, values, workers()?)
    })
}

/// Adds `scale` times one of the results of `tfwire_tables_send_gradient`. A key that is missing is skipped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_table_add_gradient(
    table: *const tfwire_table,
    scale: f32,
    gradient: tfwire_bytes,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a table and bytes, or null.
        let (mut table, gradient) =
            unsafe { (borrow(table, "table")?.read_mut()?, gradient.get("gradient")?) };
        table.add_gradient(scale, PooledGradient::from_bytes(gradient)?, runtime()?.pool(), workers()?)
    })
}

/// Takes an optimizer's step on the distinct rows at `indices`. A key that is missing is inserted.
///
/// `tables` is the table and then its float32 slots, `count` in all. The `parameters` are the part of a row
/// that decays first, the learning rate, and the rule's own:
///
/// | `rule` | Slots | Its own parameters |
/// |---|---|---|
/// | "sgd" | | |
/// | "momentum", "nesterov" | The velocity | The momentum |
/// | "adagrad" | The sum of squares | epsilon |
/// | "adam", whose rate includes the correction for bias | m, v | 1 - beta1, 1 - beta2, epsilon |
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_table_step(
    tables: *const tfwire_table,
    count: usize,
    rule: *const c_char,
    parameters: tfwire_floats,
    indices: *const i64,
    indices_len: usize,
    gradient: tfwire_floats,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes tables that do not overlap, a string and arrays of those lengths, or
        // null.
        let (tables, (rule, decay), indices, gradient) = unsafe {
            (
                array(tables, count, "tables")?.iter().map(|it| it.read_mut()).collect::<Result<Vec<_>>>()?,
                rule_and_decay(text(rule, "rule")?, parameters.get("parameters")?)?,
                array(indices, indices_len, "indices")?,
                gradient.get("gradient")?,
            )
        };
        let mut tables = tables.into_iter();
        let mut table = tables.next().ok_or_else(|| Code::InvalidArgument.because("a step needs a table"))?;
        let mut slots: Vec<_> = tables.map(|slot| slot.rows).collect();
        table.step(rule, decay, &mut slots, indices, gradient, workers()?)
    })
}

fn rule_and_decay(name: &str, parameters: &[f32]) -> Result<(Rule, f32)> {
    let rule = match (name, parameters) {
        ("sgd", &[_, rate]) => Rule::Sgd { rate },
        ("momentum" | "nesterov", &[_, rate, momentum]) => {
            Rule::Momentum { rate, momentum, is_nesterov: name == "nesterov" }
        }
        ("adagrad", &[_, rate, epsilon]) => Rule::Adagrad { rate, epsilon },
        ("adam", &[_, rate, first, second, epsilon]) => Rule::Adam { rate, gains: [first, second], epsilon },
        _ => {
            let count = parameters.len();
            return Err(
                Code::InvalidArgument.because(format!("there is no rule {name:?} of {count} parameters"))
            );
        }
    };
    Ok((rule, parameters[0]))
}
