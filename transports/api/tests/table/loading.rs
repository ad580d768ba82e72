//! Tables of other releases, and tables with null entries.

use super::*;

#[test]
fn a_plugin_of_the_first_release_or_a_later_one_is_accepted() {
    for size in [PLUGIN_TABLE_SIZE, size_of::<PluginTable>() + 64] {
        let table = resized(&TABLE, size);
        load(table.as_ptr().cast()).unwrap().check(Arc::new(RecordingHost::default())).unwrap();
    }
    let error = load(resized(&TABLE, PLUGIN_TABLE_SIZE - 8).as_ptr().cast()).err().unwrap();
    assert!(error.message.starts_with("the plug-in has a table of 152 bytes"), "{error}");
}

#[test]
fn a_host_of_the_first_release_or_a_later_one_is_accepted() {
    let events = as_plugin(|host| {
        for size in [HOST_TABLE_SIZE, size_of::<HostTable>() + 64] {
            assert_eq!(check_under(resized(host, size)), (0, String::new()));
        }
        assert!(check_under(resized(host, HOST_TABLE_SIZE - 8)).1.starts_with("the host has a table of 80"));
    });
    assert_eq!(events, ["allocate", "allocate"]);
}

#[test]
fn each_null_entry_of_a_plugin_is_refused_by_name() {
    let names = "name settings check open transport_free needs_socket forget link link_free offer connect \
                 is_connected capabilities post progress arm expose withdraw close";
    for (index, name) in (1..PLUGIN_TABLE_SIZE / 8).zip(names.split(' ')) {
        let mut table = resized(&TABLE, PLUGIN_TABLE_SIZE);
        table[index] = 0;
        let expected = ErrorKind::Unusable.because(format!("the plug-in has a table whose `{name}` is null"));
        assert_eq!(load(table.as_ptr().cast()).err(), Some(expected));
    }
}

#[test]
fn each_null_entry_of_a_host_is_refused_by_name() {
    as_plugin(|host| {
        let names = "release address setting log helpers spawn allocate free allocation";
        for (index, name) in (2..HOST_TABLE_SIZE / 8).zip(names.split(' ')) {
            let mut table = resized(host, HOST_TABLE_SIZE);
            table[index] = 0;
            assert_eq!(check_under(table), (1, format!("the host has a table whose `{name}` is null")));
        }
        // SAFETY: null is checked.
        assert_eq!(failure(|error| unsafe { (TABLE.check)(ptr::null(), error) }), "the host has no table");
    });
}
