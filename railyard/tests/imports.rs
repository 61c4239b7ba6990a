//! The direction of imports, between the workspace's packages and between the modules of `railyard`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Each place, and all that it may import. A place may name only places below it, so there is no circle.
type Layers = &'static [(&'static str, &'static str)];

const PACKAGES: Layers = &[
    (
        "railyard",
        "cni-sriov-rdma cni-sbr attach routing addresses vf cni kubelet nri sandbox model netlink topology",
    ),
    (
        "cni-sriov-rdma",
        "attach vf cni sandbox model netlink topology",
    ),
    ("cni-sbr", "routing cni model netlink"),
    ("ipam-whereabouts-rs", "addresses cni sandbox model"),
    // Never `addresses`, which would link the Kubernetes client into `cni-sriov-rdma`.
    ("attach", "vf kubelet sandbox model netlink topology"),
    ("routing", "model netlink"),
    ("addresses", "sandbox model netlink topology"),
    ("vf", "kubelet sandbox model netlink topology"),
    ("cni", "model"),
    ("kubelet", "model"),
    ("sandbox", "model netlink"),
    ("nri", ""),
    ("model", ""),
    ("netlink", ""),
    ("topology", ""),
];

const MODULES: Layers = &[
    (
        "commands",
        "agent controller doctor check migrate selftest prepare fabric sweep resources cluster host report",
    ),
    (
        "agent",
        "prepare fabric sweep resources cluster host report",
    ),
    ("controller", "fabric sweep cluster report"),
    ("doctor", "check fabric resources cluster host report"),
    ("check", "resources cluster host report"),
    ("migrate", "cluster host report"),
    ("selftest", "host report"),
    ("prepare", "host"),
    ("fabric", "cluster report"),
    ("sweep", "cluster host report"),
    ("resources", "cluster host report"),
    ("cluster", "host report"),
    ("host", "report"),
    ("report", ""),
];

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn children(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn file_name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        children(path)
            .iter()
            .flat_map(|child| rust_files(child))
            .collect()
    } else {
        Vec::from_iter(file_name(path).ends_with(".rs").then(|| path.to_owned()))
    }
}

fn assert_allowed(layers: Layers, place: &str, imported: &str, file: &Path) {
    let Some((_, allowed)) = layers.iter().find(|(name, _)| *name == place) else {
        panic!("{place} is new: give it a layer in {}", file!());
    };
    assert!(
        imported == place || allowed.split(' ').any(|name| name == imported),
        "{} imports {imported}, and {place} may import only: {allowed}",
        file.display()
    );
}

/// The top-level modules that a file names through `crate::`, or through enough `super::` to reach the crate's root.
fn imported_modules(source: &str, depth: usize) -> BTreeSet<&str> {
    let to_root = "super::".repeat(depth);
    let paths = ["crate::", &to_root]
        .into_iter()
        .flat_map(|start| source.split(start).skip(1))
        .collect::<Vec<_>>();
    let mut modules = BTreeSet::new();
    for path in paths {
        // In `crate::{a, b::c}` any item may start with a module.
        let items = match path.strip_prefix('{') {
            Some(group) => group.split(';').next().unwrap().split(',').collect(),
            None => vec![path],
        };
        for item in items {
            let first = item
                .trim_start()
                .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                .next();
            modules.extend(first.filter(|first| MODULES.iter().any(|(name, _)| name == first)));
        }
    }
    modules
}

#[test]
fn every_arrow_points_down() {
    for layers in [PACKAGES, MODULES] {
        for (index, (place, allowed)) in layers.iter().enumerate() {
            for name in allowed.split_whitespace() {
                let is_below = layers[index + 1..].iter().any(|(below, _)| *below == name);
                assert!(is_below, "{name} is not below {place}");
            }
        }
    }
}

#[test]
fn a_package_depends_only_on_those_that_its_arrow_lists() {
    let mut directories = children(&repository().join("crates"));
    directories.extend(
        PACKAGES[..4]
            .iter()
            .map(|(name, _)| repository().join(name)),
    );
    for directory in &directories {
        let file = directory.join("Cargo.toml");
        let manifest: toml::Table = fs::read_to_string(&file).unwrap().parse().unwrap();
        let package = file_name(directory);
        let dependencies = manifest["dependencies"]
            .as_table()
            .unwrap()
            .keys()
            .map(String::as_str);
        let is_ours = |name: &&str| {
            directories
                .iter()
                .any(|directory| file_name(directory) == *name)
        };
        for dependency in dependencies.filter(is_ours).chain([package]) {
            assert_allowed(PACKAGES, package, dependency, &file);
        }
    }
}

#[test]
fn a_module_imports_only_those_that_its_arrow_lists() {
    let source = repository().join("railyard/src");
    for directory in children(&source) {
        let module = file_name(&directory);
        if ["lib.rs", "main.rs", "bin"].contains(&module) {
            continue;
        }
        for file in rust_files(&directory) {
            let parts = file.strip_prefix(&source).unwrap().components().count();
            let depth = parts - usize::from(file.ends_with("mod.rs"));
            let text = fs::read_to_string(&file).unwrap();
            for imported in imported_modules(&text, depth).into_iter().chain([module]) {
                assert_allowed(MODULES, module, imported, &file);
            }
        }
    }
}

#[test]
fn imports_are_found_in_every_spelling() {
    let source = "use crate::{\n cluster, host::node};\nuse super::check;\nlet x = super::super::agent::run(crate::report::A);";
    assert_eq!(
        imported_modules(source, 2),
        ["agent", "cluster", "host", "report"].into()
    );
}
