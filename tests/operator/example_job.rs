//! A job that needs RDMA does not start where there is none.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use support::lab;
use support::operator::Run;

/// Runs a command where `railyard` is on the path, beside a `torchrun` that says that it has started.
fn without_rails(command: &[&str]) -> Run {
    let directory = tempfile::tempdir().unwrap();
    let torchrun = directory.path().join("torchrun");
    fs::write(&torchrun, "#!/bin/sh\necho started\n").unwrap();
    fs::set_permissions(torchrun, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!(
        "{}:{}:/bin",
        directory.path().display(),
        lab::require("RAILYARD_BIN", "the built executables")
    );
    Run::from_command(Command::new("/usr/bin/env").env("PATH", path).args(command))
}

#[test]
fn the_examples_own_command_fails_without_rails_and_so_does_an_eval() {
    let pod = lab::yaml_file("conf-examples/two-rails.pod.yaml").remove(0);
    let example = pod["spec"]["containers"][0]["command"].as_array().unwrap();
    let example = Vec::from_iter(example.iter().map(|word| word.as_str().unwrap()));
    assert_eq!(without_rails(&["torchrun"]).exits(0, &[]), "started\n");
    for command in [
        &example[..],
        &["sh", "-c", r#"eval "$(railyard env)" && exec torchrun"#],
    ] {
        assert_eq!(
            without_rails(command).exits(1, &["no interface here has an RDMA device"]),
            ""
        );
    }
}
