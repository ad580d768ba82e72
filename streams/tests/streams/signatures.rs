use tfwire::Result;
use tfwire_streams::*;

use crate::harness::{pool, read};

/// Sends int64 tensors, as literals, by their paths and shapes.
fn apply(leaves: &[&str], format: Format, sent: &[(&str, &[usize], &[i64])]) -> Result<Vec<Vec<u8>>> {
    let leaves = leaves.iter().enumerate().map(|(at, leaf)| format!(r#"{{"position": {at}, {leaf}}}"#));
    let signature: Signature = format!("[{}]", Vec::from_iter(leaves).join(",")).parse()?;
    let data: Vec<Vec<u8>> =
        sent.iter().map(|it| it.2.iter().flat_map(|it| it.to_le_bytes()).collect()).collect();
    let arrays = sent
        .iter()
        .zip(&data)
        .map(|(it, data)| Ok(Array::new(it.0.parse()?, "int64", it.1, data)?.literal(true)));
    let mut element = read(&format.encode(&arrays.collect::<Result<Vec<_>>>()?, &pool())?, None)?;
    signature.apply(&mut element, &pool())?;
    Ok(element.components.iter().map(|it| it.data.to_vec()).collect())
}

#[track_caller]
fn assert_refused(outcome: Result<Vec<Vec<u8>>>, complaint: &str) {
    let error = outcome.unwrap_err();
    assert!(error.message.contains(complaint), "{error}");
}

#[test]
fn keys_match_in_any_order_and_a_list_by_position() {
    let dict = [r#""path": ["b"], "dtype": "int64""#, r#""path": ["a"], "dtype": "int64""#];
    let tuple = [r#""path": [0], "dtype": "int64""#, r#""path": [1], "dtype": "int64""#];
    let firsts = |leaves: &[&str], format, paths: &[&str]| {
        let sent = Vec::from_iter(
            paths.iter().zip(&[[1], [2], [3]]).map(|(&path, item)| (path, &[][..], &item[..])),
        );
        apply(leaves, format, &sent).map(|tensors| vec![tensors.iter().map(|it| it[0]).collect()])
    };
    assert_eq!(firsts(&dict, Format::Wire, &[r#"["a"]"#, r#"["c"]"#, r#"["b"]"#]).unwrap(), [[3, 1]]);
    assert_eq!(firsts(&dict, Format::Wire, &["[0]", "[1]"]).unwrap(), [[1, 2]]);
    assert_eq!(firsts(&dict, Format::Tenbin, &[r#"["a"]"#, r#"["b"]"#]).unwrap(), [[2, 1]]);
    assert_eq!(firsts(&tuple, Format::Tenbin, &[r#"["a"]"#, r#"["b"]"#]).unwrap(), [[1, 2]]);
    assert_refused(
        firsts(&dict, Format::Tenbin, &[r#"["a"]"#, r#"["c"]"#]),
        r#"component "b": it is missing"#,
    );
    assert_refused(firsts(&tuple, Format::Wire, &[r#"["a"]"#, r#"["b"]"#]), r#"which has "a", "b""#);
    assert_refused(firsts(&tuple, Format::Wire, &["[0]"]), "has 1 component(s), and the signature 2");
}

#[test]
fn a_plain_number_takes_a_type_that_it_fits_in() {
    let to = |dtype: &str, format, number| {
        apply(&[&format!(r#""path": [0], "dtype": "{dtype}""#)], format, &[("[0]", &[], &[number])])
    };
    assert_eq!(to("int8", Format::Wire, -128).unwrap(), [[0x80]]);
    assert_eq!(to("float16", Format::MsgpackNumpy, 1).unwrap(), [[0, 0x3c]]);
    assert_refused(to("int8", Format::Wire, 128), "128 does not fit in int8");
    assert_refused(to("uint64", Format::Wire, -1), "-1 does not fit in uint64");
    assert_refused(to("float16", Format::Wire, 70_000), "does not fit in float16");
    assert_refused(to("bool", Format::Wire, 1), "it is int64, and the signature says bool");
    assert_refused(to("int8", Format::Tenbin, 1), "it is int64, and the signature says int8");
}

#[test]
fn a_sparse_tensor_stays_inside_its_shape() {
    let sparse = |indices: &[i64], values: &[i64], shape: &[i64]| {
        let leaf = r#""path": [], "dtype": "int64", "shape": [null, 4], "kind": "sparse""#;
        let (rows, count) = ([indices.len() / 2, 2], [values.len()]);
        apply(
            &[leaf],
            Format::Wire,
            &[("[0]", &rows, indices), ("[1]", &count, values), ("[2]", &[2], shape)],
        )
    };
    sparse(&[0, 3, 1, 0], &[7, 8], &[2, 4]).unwrap();
    sparse(&[], &[], &[0, 4]).unwrap();
    assert_refused(sparse(&[0, 4], &[7], &[2, 4]), "the index 4 is outside");
    assert_refused(sparse(&[-1, 0], &[7], &[2, 4]), "the index -1 is outside");
    assert_refused(sparse(&[0, 0], &[7, 8], &[2, 4]), "its indices have the shape [1, 2], not [2, 2]");
    assert_refused(sparse(&[], &[], &[2, 5]), "its shape is [2, 5], and the signature says [None, 4]");
    assert_refused(sparse(&[], &[], &[-2, 4]), "negative");
}

#[test]
fn the_rows_of_a_ragged_tensor_cover_its_values() {
    let ragged = |shape: &str, outer: &[i64], inner: &[i64]| {
        let kind = r#"{"ragged": {"rank": 2, "splits": "int32"}}"#;
        let leaf = format!(r#""path": [], "dtype": "int64", "shape": {shape}, "kind": {kind}"#);
        let (outers, inners) = ([outer.len()], [inner.len()]);
        apply(
            &[&leaf],
            Format::Wire,
            &[("[0]", &[3], &[7, 8, 9]), ("[1]", &outers, outer), ("[2]", &inners, inner)],
        )
    };
    ragged("[2, 1, null]", &[0, 1, 2], &[0, 0, 3]).unwrap();
    for inner in [&[][..], &[1, 2, 3], &[0, 2, 4], &[0, 5, 3]] {
        assert_refused(ragged("null", &[0, 2], inner), "its row splits 1 do not rise from 0 to 3");
    }
    assert_refused(ragged("null", &[0, 3], &[0, 0, 3]), "its row splits 0 do not rise from 0 to 2");
    assert_refused(ragged("[3, null, null]", &[0, 2], &[0, 0, 3]), "it has 1 rows");
    assert_refused(ragged("[null, 1, null]", &[0, 2], &[0, 0, 3]), "its rows differ in length");
}
