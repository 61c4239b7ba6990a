//! `railyard schema`: the plugins' own schemas, put together as a config puts the plugins together.

use anyhow::Result;
use model::Version;
use model::schema::strict;
use serde_json::{Value, json};

use crate::check::addressing::{IPAM, UPSTREAM_IPAM};
use crate::check::plugin::PluginKind;
use crate::report::ExitStatus;
use crate::report::output::Output;

/// Print the JSON Schema of a conflist or a single config, for editors and CI
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  railyard schema > config.schema.json")]
pub struct Command {}

impl Command {
    pub fn run(self) -> Result<ExitStatus> {
        Output::Json.print(&schema(), |_| String::new())?;
        Ok(ExitStatus::Fine)
    }
}

fn when_typed(names: &[&str], then: impl Into<Value>) -> Value {
    json!({
        "if": {"type": "object", "properties": {"type": {"enum": names}}, "required": ["type"]},
        "then": then.into(),
    })
}

fn schema() -> Value {
    let plugin = json!({"$ref": "#/definitions/plugin"});
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A CNI conflist or single config that uses Railyard's plugins",
        "description": "It knows each key in its documented letter case. `railyard check` also compares keys with each other.",
        "type": "object",
        "properties": {
            "cniVersion": {"enum": Version::ALL.map(Version::as_str)},
            "name": {"type": "string", "pattern": "^[a-zA-Z0-9][a-zA-Z0-9_.-]*$"},
            "plugins": {"type": "array", "minItems": 1, "items": plugin},
        },
        "if": {"not": {"required": ["plugins"]}},
        "then": plugin,
        "definitions": {
            "plugin": {
                "type": "object",
                "required": ["type"],
                "properties": {
                    "type": {"type": "string"},
                    "ipam": {"type": ["object", "null"], "allOf": [{"$ref": "#/definitions/ipam"}]},
                },
                "allOf": PluginKind::ALL.map(|plugin| when_typed(plugin.names(), plugin.schema())),
            },
            "ipam": when_typed(&[IPAM, UPSTREAM_IPAM], strict(addresses::config::schema())),
        },
    })
}
