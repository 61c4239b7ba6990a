//! kubectl's habits.

use std::process::Stdio;

use support::operator::{Run, railyard};
use support::{lab, sh};

#[test]
fn exit_statuses_tell_misuse_from_failure() {
    Run::from_command(&mut railyard("--help")).exits(0, &["Examples:", "Exit status"]);
    Run::from_command(&mut railyard("instal")).exits(2, &["install"]);
    Run::from_command(&mut railyard("install -o yaml")).exits(2, &["table, json"]);
    Run::from_command(&mut railyard("install --node a --token-lifetime 1m"))
        .exits(2, &["at least 10m"]);
    Run::from_command(&mut railyard("install --node a")).exits(1, &["KUBECONFIG", "--kubeconfig"]);
    Run::from_command(&mut railyard("install --config-dir /nonexistent")).exits(1, &["--node"]);
}

#[test]
fn bash_completes_a_command() {
    let script = format!(
        "eval \"$({} completion bash)\"; COMP_WORDS=(railyard ins); COMP_CWORD=1; \
         _railyard railyard ins railyard; echo $COMPREPLY",
        lab::executable("railyard").display()
    );
    assert_eq!(sh(&format!("bash -c '{script}'")), "install");
}

#[test]
fn a_reader_that_leaves_early_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(
        Run::from_command(railyard("completion zsh").stdout(Stdio::from(writer))).exits(0, &[]),
        ""
    );
}
