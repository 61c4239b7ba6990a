//! Where the lab's parts are.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// A variable that the lab's scripts set once `prerequisite` is there.
pub fn require(variable: &str, prerequisite: &str) -> String {
    env::var(variable).unwrap_or_else(|_| {
        panic!("this test needs {prerequisite}: start it with `tests/run SUITE`")
    })
}

/// One of Railyard's executables, or a link to one under an upstream name.
pub fn executable(name: &str) -> PathBuf {
    existing(Path::new(&require("RAILYARD_BIN", "the built executables")).join(name))
}

/// One of upstream's reference plugins.
pub fn upstream(name: &str) -> PathBuf {
    existing(Path::new(&require("LAB_CNI_PLUGINS", "upstream's plugins")).join(name))
}

/// One of upstream's released files, in the directory that `tests/run upstream` was given.
pub fn released(name: &str) -> PathBuf {
    let path = Path::new(&require("RAILYARD_UPSTREAM", "upstream's released files")).join(name);
    assert!(
        path.exists(),
        "{} is missing: CONTRIBUTING.md lists the files that the directory must hold",
        path.display()
    );
    path
}

/// One of the servers that the lab has unpacked, such as `sbin/lldpd`.
pub fn server(path: &str) -> PathBuf {
    existing(
        Path::new(&require("LAB_SERVERS", "lldpd and Prometheus"))
            .join("usr")
            .join(path),
    )
}

fn existing(path: PathBuf) -> PathBuf {
    assert!(
        path.exists(),
        "{} is missing: `tests/run SUITE` builds and installs it",
        path.display()
    );
    path
}

/// A `CNI_PATH` with our executables first and upstream's second.
pub fn cni_path() -> String {
    format!(
        "{}:{}",
        require("RAILYARD_BIN", "the built executables"),
        require("LAB_CNI_PLUGINS", "upstream's plugins")
    )
}

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The objects in a YAML file of the repository.
pub fn yaml_file(path: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(repository(path)).unwrap()).unwrap()
}

/// A JSON file of the repository.
pub fn json_file(path: &str) -> Value {
    serde_json::from_slice(&fs::read(repository(path)).unwrap()).unwrap()
}

/// The two-rail example without `reserve`, for the tests in which an address ends with its pod.
pub fn two_rails_without_reserve() -> Value {
    let mut conflist = json_file("conf-examples/two-rails.conflist");
    let ipam = conflist["plugins"][0]["ipam"].as_object_mut().unwrap();
    ipam.remove("reserve").unwrap();
    conflist
}
