//! Finding and opening plug-ins, with real files and the real loader.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, thread};

use tfwire::api::plugin::ABI_VERSION;
use tfwire::{Options, TransportInfo};

use crate::harness::*;

/// A folder of the current test's own.
struct Folder(PathBuf);

impl Folder {
    fn new(label: &str) -> Self {
        let name = format!("{}-{}-{label}", process::id(), thread::current().name().unwrap());
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name.replace(':', "-"));
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    fn plugin(&self, name: &str) -> PathBuf {
        self.0.join(format!("libtfwire_{name}.so"))
    }

    /// Compiles C, with the plug-in header, into `library`.
    fn compile(&self, library: &Path, source: &str, linked: &[&Path]) {
        let file = self.0.join("source.c");
        fs::write(&file, source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-include"]);
        cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../ffi/include/tfwire_plugin.h"));
        assert!(cc.arg(file).args(linked).arg("-o").arg(library).status().unwrap().success());
    }

    /// Why `name` cannot be used with this folder on the path. Asking for it says the same, and
    /// nothing else suffers.
    fn problem(&self, name: &str) -> String {
        let variables = [("TFWIRE_PLUGIN_PATH", self.0.to_str().unwrap())];
        let problem = info(name, &variables).problem.expect("it is refused");
        let named = Node::open(runtime(&variables), Options::new("node", "127.0.0.1").transport(name));
        assert_eq!(named.err().unwrap().message, format!("{name} cannot be used: {problem}"));
        let node = Node::new(&[variables[0], ("TFWIRE_TRANSPORTS", &format!("{name},tcp"))]);
        check(&node.connect(&node), 1).unwrap();
        assert_eq!(node.carriers(), ["tcp"]);
        problem
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn info(name: &str, variables: Variables<'_>) -> TransportInfo {
    let known = runtime(&[variables, &[("UCX_NET_DEVICES", "lo")]].concat()).transports();
    known.into_iter().find(|it| it.name == name).expect("the transport is listed")
}

fn beside_this_program(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(format!("libtfwire_{name}.so"))
}

#[test]
fn a_transport_is_linked_in_by_its_feature_and_otherwise_found_beside_the_library() {
    for (name, is_linked, setting) in [
        ("verbs", cfg!(feature = "verbs"), "RDMA_DEVICE"),
        ("ucx", cfg!(feature = "ucx"), "UCX_TLS"),
        ("mpi", cfg!(feature = "mpi"), "TFWIRE_MPI_INIT_TIMEOUT"),
        ("zmq", cfg!(feature = "zmq"), "TFWIRE_ZMQ_PORTS"),
        ("unix", false, "TFWIRE_UNIX_BUFFER"),
    ] {
        let found = info(name, &[]).path.map(|path| path.canonicalize().unwrap());
        assert_eq!(found, (!is_linked).then(|| beside_this_program(name)), "{name}");
        assert!(runtime(&[]).declared_settings().iter().any(|it| it.name == setting), "{name}");
    }
}

#[test]
fn the_first_folder_on_the_path_wins_and_its_plugin_carries_tensors() {
    let (first, second) = (Folder::new("first"), Folder::new("second"));
    fs::copy(beside_this_program("unix"), first.plugin("unix")).unwrap();
    for name in ["unix", "tcp"] {
        fs::write(second.plugin(name), "never opened").unwrap();
    }
    let path = format!("/no/such/folder:{}:{}", first.0.display(), second.0.display());
    let variables = [("TFWIRE_PLUGIN_PATH", &*path), ("TFWIRE_TRANSPORTS", "unix")];
    assert_eq!(info("unix", &variables).path, Some(first.plugin("unix")));
    assert_eq!(
        info("tcp", &variables),
        TransportInfo { name: "tcp".into(), path: None, device: None, problem: None }
    );

    let node = Node::new(&variables);
    check(&node.connect(&node), 1 << 20).unwrap();
    assert_eq!(node.carriers(), ["unix"]);
}

#[test]
fn a_plugin_is_opened_only_on_demand() {
    let folder = Folder::new("");
    fs::copy(beside_this_program("unix"), folder.plugin("unix")).unwrap();
    let is_open = || fs::read_to_string("/proc/self/maps").unwrap().contains(folder.0.to_str().unwrap());
    let node = Node::new(&[("TFWIRE_PLUGIN_PATH", folder.0.to_str().unwrap())]);
    assert!(!is_open());
    Node::open(node.runtime.clone(), Options::new("node", "127.0.0.1").transport("unix")).unwrap();
    assert!(is_open());
}

#[test]
fn a_table_of_another_version_or_size_is_refused_by_name() {
    let folder = Folder::new("");
    for (name, version, expected) in [
        ("newer", ABI_VERSION + 1, format!("has plug-in ABI version {}, not {ABI_VERSION}", ABI_VERSION + 1)),
        ("older", 0, format!("has plug-in ABI version 0, not {ABI_VERSION}")),
        ("short", ABI_VERSION, "has a table of 8 bytes".into()),
    ] {
        let source = format!(
            "const void *tfwire_plugin_{name}(void) {{ static uint32_t h[] = {{{version}, 8}}; return h; }}"
        );
        folder.compile(&folder.plugin(name), &source, &[]);
        let problem = folder.problem(name);
        assert!(problem.starts_with(&format!("{} {expected}", folder.plugin(name).display())), "{problem}");
    }
}

#[test]
fn a_table_with_a_null_entry_is_refused_by_name() {
    let folder = Folder::new("");
    let source = "const TfwirePluginTable *tfwire_plugin_blank(void) {
        static TfwirePluginTable table = {{TfwireAbiVersion, sizeof table}};
        return &table;
    }";
    folder.compile(&folder.plugin("blank"), source, &[]);
    let expected = format!("{} has a table whose `name` is null", folder.plugin("blank").display());
    assert_eq!(folder.problem("blank"), expected);
}

#[test]
#[cfg(not(feature = "verbs"))]
fn a_plugin_whose_library_is_missing_says_what_to_install() {
    let folder = Folder::new("");
    let needed = folder.0.join("libneeded.so");
    folder.compile(&needed, "void *table(void) { return 0; }", &[]);
    let source = "void *table(void); void *tfwire_plugin_verbs(void) { return table(); }";
    folder.compile(&folder.plugin("verbs"), source, &[&needed]);
    fs::remove_file(needed).unwrap();
    let problem = folder.problem("verbs");
    assert!(problem.contains("libneeded.so") && problem.contains("; install libibverbs1"), "{problem}");
}

#[test]
fn a_library_that_is_not_that_plugin_is_refused() {
    let folder = Folder::new("");
    let unix = beside_this_program("unix");
    fs::copy(&unix, folder.plugin("renamed")).unwrap();
    folder.compile(&folder.plugin("empty"), "void *tfwire_plugin_empty(void) { return 0; }", &[]);
    let alias =
        "void *tfwire_plugin_unix(void); void *tfwire_plugin_alias(void) { return tfwire_plugin_unix(); }";
    folder.compile(&folder.plugin("alias"), alias, &[&unix]);
    for (name, expected) in [
        ("renamed", "has no function tfwire_plugin_renamed"),
        ("empty", "has no table"),
        ("alias", r#"calls itself "unix""#),
    ] {
        assert_eq!(folder.problem(name), format!("{} {expected}", folder.plugin(name).display()));
    }
}

/// Left to the loader, a torn file ends the process with SIGBUS.
#[test]
#[cfg(not(feature = "verbs"))]
fn a_foreign_or_torn_file_is_named_and_no_package_is_blamed() {
    let whole = fs::read(beside_this_program("unix")).unwrap();
    let for_another_processor = [&whole[..18], &[0xff, 0], &whole[20..]].concat();
    for (bytes, expected) in [
        (&b""[..], "is not a shared library"),
        (&b"version https://git-lfs.github.com/spec/v1\n".repeat(9), "is not a shared library"),
        (&for_another_processor, "is built for another kind of processor"),
        (&whole[..30], "is cut short"),
        (&whole[..100], "is cut short"),
        (&whole[..4096], "is cut short"),
        (&whole[..100_000], "is cut short"),
    ] {
        let folder = Folder::new("");
        fs::write(folder.plugin("verbs"), bytes).unwrap();
        let problem = folder.problem("verbs");
        assert!(
            problem.starts_with(&format!("{} {expected}", folder.plugin("verbs").display())),
            "{problem}"
        );
        assert!(!problem.contains("libibverbs"), "{problem}");
    }
    let folder = Folder::new("");
    fs::create_dir(folder.plugin("folder")).unwrap();
    std::os::unix::fs::symlink("nowhere", folder.plugin("dangling")).unwrap();
    assert!(folder.problem("folder").contains("is not a shared library"));
    assert!(folder.problem("dangling").contains("cannot be read: No such file"));
}

#[test]
#[cfg(not(feature = "ucx"))]
fn a_plugin_that_was_not_built_says_what_to_install() {
    const ALONE: &str = "TFWIRE_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        let TransportInfo { path, problem, .. } = info("ucx", &[]);
        assert!(path.is_none() && problem.unwrap().contains("install libucx-dev"));
        let node = Node::new(&[]);
        return check(&node.connect(&node), 1).unwrap();
    }
    // This very test, in a copy of the program that has no plug-in beside it.
    let folder = Folder::new("");
    fs::hard_link(env::current_exe().unwrap(), folder.0.join("program")).unwrap();
    let mut copy = Command::new(folder.0.join("program"));
    let output = copy.args(["--exact", thread::current().name().unwrap()]).env(ALONE, "1").output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{printed}");
}
