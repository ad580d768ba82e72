//! The names by which the nodes of the ranks' TensorFlow graphs are matched with each other.

use std::ffi::c_char;

use crate::types::{c_string, guard, output, text, tfwire_status};

/// Gives the name that a graph's node is matched by. Free it with `tfwire_report_free`.
///
/// That is `key` or, if that is empty, the name of the `node` without the parts that depend on the rest of a
/// rank's graph. Set `is_keyed_by_depth` for a key that is unique only within its own function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_match_name(
    node: *const c_char,
    key: *const c_char,
    is_keyed_by_depth: bool,
    name: *mut *mut c_char,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes strings and a place for the result, or null.
        let (node, key, out) = unsafe { (text(node, "node")?, text(key, "key")?, output(name, "name")?) };
        out.write(c_string(&match_name(node, key, is_keyed_by_depth)).into_raw());
        Ok(())
    })
}

fn match_name(node: &str, key: &str, is_keyed_by_depth: bool) -> String {
    if key.is_empty() {
        let scopes: Vec<_> = node.split('/').filter(|scope| !is_serial_number(scope)).collect();
        return scopes.join("/");
    }
    // Functions that are called at one depth run in turn, so the depth is enough to tell equal keys apart.
    match node.matches("PartitionedCall").count() {
        depth @ 1.. if is_keyed_by_depth => format!("{key} at depth {depth}"),
        _ => key.to_owned(),
    }
}

/// Inlining a branch puts a scope such as `_12` into its nodes' names. The number differs between ranks.
fn is_serial_number(scope: &str) -> bool {
    scope.strip_prefix('_').is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::match_name;

    #[test]
    fn a_node_without_a_key_goes_by_its_name_without_serial_numbers() {
        assert_eq!(match_name("cond/then/_12/sum_3/_x", "", true), "cond/then/sum_3/_x");
    }

    #[test]
    fn a_key_gets_its_depth_only_if_asked() {
        let node = "StatefulPartitionedCall/PartitionedCall_1/sum";
        assert_eq!(match_name(node, "loss", true), "loss at depth 2");
        assert_eq!(match_name(node, "loss", false), "loss");
        assert_eq!(match_name("sum", "loss", true), "loss");
    }
}
