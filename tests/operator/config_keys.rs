//! The key tables of docs/network-config.md and the configs' JSON Schema name the same keys.
//!
//! A key table's first column is headed "Key", for a plugin's top level, or "Key in `a` or `b`", for
//! every object that is reached through a key `a` or `b`. A path here skips lists, as in
//! `$.ipam.tors.range`.

use std::fs;

use serde_json::Value;
use support::lab::repository;

const TOP_LEVEL: &str = "$";

/// The keys that one section of the page must document.
struct Section {
    /// Text that only this section's heading has.
    heading: String,
    paths: Vec<String>,
}

fn elements(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The path of every key that `schema` describes, at any depth. References are not followed.
fn key_paths(schema: &Value, parent: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for (key, value) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{parent}.{key}");
        paths.extend(key_paths(value, &path));
        paths.push(path);
    }
    let alternatives = ["allOf", "anyOf", "oneOf"]
        .into_iter()
        .flat_map(|keyword| elements(&schema[keyword]));
    for part in alternatives.chain(schema.get("items")) {
        paths.extend(key_paths(part, parent));
    }
    paths
}

/// The schema gives each plugin's keys under a condition on `type`, whose first name is Railyard's.
fn plugin_section(condition: &Value, parent: &str) -> Section {
    let name = condition["if"]["properties"]["type"]["enum"][0]
        .as_str()
        .unwrap();
    Section {
        heading: format!("`{name}`"),
        paths: key_paths(&condition["then"], parent),
    }
}

fn schema_sections() -> Vec<Section> {
    let text = fs::read_to_string(repository("deploy/config.schema.json")).unwrap();
    let schema: Value = serde_json::from_str(&text).unwrap();
    let plugin = &schema["definitions"]["plugin"];
    let network = Section {
        heading: "The network".to_owned(),
        paths: [key_paths(&schema, TOP_LEVEL), key_paths(plugin, TOP_LEVEL)].concat(),
    };
    let ipam = plugin_section(&schema["definitions"]["ipam"], &format!("{TOP_LEVEL}.ipam"));
    let mut sections = vec![network, ipam];
    sections
        .extend(elements(&plugin["allOf"]).map(|condition| plugin_section(condition, TOP_LEVEL)));
    sections
}

fn code_spans(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

/// How the paths of the keys in a section's key tables end, as in `$.mtu` or `.routes.dst`.
fn documented_endings(heading: &str) -> Vec<String> {
    let page = fs::read_to_string(repository("docs/network-config.md")).unwrap();
    let section = page
        .split("\n## ")
        .find(|section| section.lines().next().unwrap().contains(heading))
        .unwrap_or_else(|| panic!("the page has no section on {heading}"));
    let mut endings = Vec::new();
    for paragraph in section.split("\n\n") {
        let mut first_cells = paragraph
            .lines()
            .filter_map(|row| row.strip_prefix("| ")?.split(" |").next());
        let parents: Vec<String> = match first_cells.next() {
            Some("Key") => vec![TOP_LEVEL.to_owned()],
            Some(header) if header.starts_with("Key in ") => code_spans(header)
                .map(|parent| format!(".{parent}"))
                .collect(),
            _ => continue,
        };
        for key in first_cells.flat_map(code_spans) {
            // A key that has dots of its own is written as in `args.cni["a.b"]`.
            let key = key.replace("[\"", ".").replace("\"]", "");
            endings.extend(parents.iter().map(|parent| format!("{parent}.{key}")));
        }
    }
    endings
}

#[test]
fn every_key_of_the_schema_is_in_its_plugins_section() {
    for Section { heading, paths } in schema_sections() {
        assert!(!paths.is_empty(), "the schema has no keys for {heading}");
        let endings = documented_endings(&heading);
        // An object such as `probe` is documented through its own keys.
        let has_keys = |path: &str| {
            let prefix = format!("{path}.");
            paths.iter().any(|other| other.starts_with(&prefix))
        };
        let is_documented = |path: &str| endings.iter().any(|end| path.ends_with(end.as_str()));
        let missing: Vec<&String> = paths
            .iter()
            .filter(|path| !has_keys(path) && !is_documented(path))
            .collect();
        assert!(
            missing.is_empty(),
            "docs/network-config.md lacks these keys under {heading}: {missing:?}"
        );
    }
}

#[test]
fn every_key_in_the_pages_tables_is_in_the_schema() {
    for Section { heading, paths } in schema_sections() {
        let unknown: Vec<String> = documented_endings(&heading)
            .into_iter()
            .filter(|end| !paths.iter().any(|path| path.ends_with(end.as_str())))
            .collect();
        assert!(
            unknown.is_empty(),
            "docs/network-config.md has keys under {heading} that the schema lacks: {unknown:?}"
        );
    }
}
