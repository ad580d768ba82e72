//! Messages as other projects write them, byte for byte.

use bytes::Bytes;
use tfwire::Code;
use tfwire_streams::*;

use crate::harness::{pool, read};

/// int16 `[[0, 1, 2], [3, 4, 5]]`.
const ITEMS: &str = "000001000200030004000500";
const TENBIN_HEADER: &str =
    "6932000000000000 696d670000000000 0200000000000000 0200000000000000 0300000000000000";

/// Frames in hex, between bars. Text is between quotes.
fn frames(text: &str) -> Vec<Bytes> {
    let section = |(index, section): (usize, &str)| match index % 2 {
        0 => hex::decode(section.replace("ITEMS", ITEMS).replace(' ', "")).unwrap(),
        _ => section.as_bytes().to_vec(),
    };
    text.split('|').map(|frame| frame.split('\'').enumerate().flat_map(section).collect()).collect()
}

#[test]
fn each_format_is_written_and_recognised_as_its_project_does() {
    let zeros = |count: usize| "00".repeat(count);
    let (items, image) = (hex::decode(ITEMS).unwrap(), Path(vec![Step::Key("img".into())]));
    for (format, path, message) in [
        (Format::Tenbin, image.clone(), format!("{TENBIN_HEADER} | ITEMS")),
        (
            Format::TenbinSingle,
            image,
            format!(
                "'~TenBin~' 2800000000000000 {TENBIN_HEADER} {} '~TenBin~' 0c00000000000000 ITEMS {}",
                zeros(24),
                zeros(52)
            ),
        ),
        (Format::Nvzmq, 0.into(), "91 83 a6'_shape' 920203 a6'_dtype' a5'int16' a5'_data' c40c ITEMS".into()),
        (
            Format::ZmqOps,
            0.into(),
            "01000000 05000000 02000000 02000000 03000000 0c00000000000000 ITEMS".into(),
        ),
        (
            Format::MsgpackNumpy,
            0.into(),
            "91 85 c402'nd' c3 c404'type' a3'<i2' c404'kind' c400 c405'shape' 920203 c404'data' c40c ITEMS"
                .into(),
        ),
        (Format::Json, 0.into(), r#"'{"dtype":"int16","shape":[2,3]}' | ITEMS"#.into()),
    ] {
        let (message, array) =
            (frames(&message), Array::new(path.clone(), "int16", &[2, 3], &items).unwrap());
        assert_eq!(format.encode(&[array], &pool()).unwrap(), message, "{format}");
        let (recognised, element) = decode(&message, None, 1 << 20, &pool()).unwrap();
        let data = items.clone().into();
        let expected = Component { path, dtype: Dtype::Int16, shape: vec![2, 3], data, is_literal: false };
        assert_eq!((recognised, element.components), (format, vec![expected]));
    }
}

#[test]
fn the_habits_of_senders_change_nothing() {
    for message in [
        "91 84 a5'_data' ac ITEMS a1'x' d40100 c406'_dtype' c405'int16' c406'_shape' dc0002 cc02 cd0003",
        "91 83 a5'_part' 02 a6'_dtype' a3'>i2' a6'_shape' 920203 | | 000000010002000300040005",
        "84 a4'data' ac ITEMS a5'shape' 920203 a4'type' a3'<i2' a2'nd' c3",
        r#"'images' | ' [ {"shape": [2, 3], "t": 1.5, "dtype": "=i2"} ]' | ITEMS"#,
        &format!("'[train]' | {TENBIN_HEADER} ffff | ITEMS"),
    ] {
        let [array] = &read(&frames(message), None).unwrap().components[..] else { panic!("{message}") };
        assert_eq!(
            (array.dtype, &array.shape[..], hex::encode(&array.data)),
            (Dtype::Int16, &[2, 3][..], ITEMS.into())
        );
    }
}

#[test]
fn a_count_that_imitates_another_format_is_still_zmq_ops() {
    for count in [usize::from(b'{'), usize::from(b'['), 0x91, 0x81, 0x0280, 0x0480] {
        let arrays: Vec<_> =
            (0..count).map(|at| Array::new(at.into(), "uint8", &[], &[7]).unwrap()).collect();
        let (format, element) =
            decode(&Format::ZmqOps.encode(&arrays, &pool()).unwrap(), None, 1 << 20, &pool()).unwrap();
        assert_eq!((format, element.components.len()), (Format::ZmqOps, count));
    }
}

#[test]
fn a_bad_message_is_named_with_its_format_component_and_cause() {
    use Code::{DataLoss, InvalidArgument, ResourceExhausted};
    let huge = r#"'{"dtype": "uint8", "shape": [0, 4611686018427387904, 4]}' |"#;
    let part = |part| format!("83 a5'_part' {part} a6'_dtype' a5'uint8' a6'_shape' 90");
    for (message, code, complaint) in [
        ("'hello'", DataLoss, "unknown format: the message has 1 frame(s) and starts b\"hello\""),
        ("8004 95", InvalidArgument, "TENSORPACK_SERIALIZE=msgpack"),
        ("'topic' | 8005 95", InvalidArgument, "it is a pickle"),
        ("91 83 a2'nd' c3 a4'kind' a1'O' a4'data' a0", InvalidArgument, "component 0: it is a pickle"),
        ("91 82 a2'nd' c3 a4'kind' a1'V'", InvalidArgument, "a structured array"),
        (
            &format!("{TENBIN_HEADER} | 00"),
            DataLoss,
            "tenbin format: component 0: its dtype and shape [2, 3] take 12",
        ),
        (
            &format!("{TENBIN_HEADER} | ITEMS | {TENBIN_HEADER}"),
            DataLoss,
            "component 1: its header has no data",
        ),
        ("'~TenBin~' ffffffffffffff7f", DataLoss, "tenbin-single format: component 0: it is cut short"),
        ("01000000 05000000 01000000 ffffffff", DataLoss, "zmq-ops format: component 0: -1 is not a size"),
        ("01000000 14000000 00000000", InvalidArgument, "dtype number 20 is not supported"),
        (&format!("91 {} | 00", part("05")), DataLoss, "nvzmq format: component 0: its \"_part\" is 5"),
        (&format!("92 {0} {0} | 00", part("01")), DataLoss, "component 1: its \"_part\" is 1"),
        ("81 a1'x' 81 a6'_dtype' a4'qint'", InvalidArgument, "component \"x\": the dtype \"qint\""),
        ("dd ffffffff 00", DataLoss, "msgpack-numpy format: it is cut short"),
        (&"91".repeat(100), DataLoss, "it nests over 32 deep"),
        ("92 01 c0", InvalidArgument, "component 1: no tensor can hold nil"),
        (r#"'{"dtype": "uint8"' | 00"#, DataLoss, "json format: its header is not JSON"),
        (r#"'{"dtype": "uint8", "shape": [1]}'"#, DataLoss, "1 array(s), and 0 frame(s) follow"),
        (r#"'{"dtype": "uint8", "shape": [1], "order": "F"}' | 00"#, InvalidArgument, "Fortran order"),
        (huge, DataLoss, "overflows"),
        (r#"'{"dtype": "S0", "shape": [1000000000000]}' |"#, ResourceExhausted, "max_message_bytes"),
    ] {
        let error = read(&frames(message), None).unwrap_err();
        assert!(error.code == code && error.message.contains(complaint), "{message}: {error:?}");
    }
}

#[test]
fn a_fixed_format_takes_no_other() {
    let error = read(&frames("91 91 ac'garbage data'"), Some(Format::Nvzmq)).unwrap_err();
    assert!(error.code == Code::DataLoss && error.message.starts_with("nvzmq format: "), "{error}");
    assert!(read(&frames(&format!("{TENBIN_HEADER} | ITEMS")), Some(Format::Json)).is_err());
}

#[test]
fn a_bool_is_0_or_1_and_text_is_utf8() {
    let data = |message| read(&frames(message), None).unwrap().components.remove(0).data;
    assert_eq!(data(r#"'{"dtype": "bool", "shape": [3]}' | 0001ff"#), [0, 1, 1][..]);
    assert_eq!(
        data(r#"'{"dtype": ">U2", "shape": []}' | 00000100 00000000"#),
        frames("0200000000000000 'Ā'")[0]
    );
}
