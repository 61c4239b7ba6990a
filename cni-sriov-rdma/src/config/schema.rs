//! The config's JSON Schema, from the types that decode it.

use model::schema::{of, strict};
use schemars::{Schema, json_schema};
use serde_json::{Map, Value, json};

use super::{Keys, LinkKeys, ProbeKeys, ethernet, infiniband, rdma};

/// The keys that the plugin reads under its own name, which include those of its other names.
pub fn schema() -> Schema {
    let parts = [
        of::<Keys>(),
        of::<LinkKeys>(),
        of::<ethernet::Keys>(),
        of::<infiniband::Keys>(),
        of::<rdma::RdmaCniKeys>(),
    ];
    let mut keys = Map::new();
    for (key, value) in parts
        .iter()
        .filter_map(|part| part.get("properties")?.as_object())
        .flatten()
    {
        let both = keys
            .get(key)
            .map(|earlier: &Value| json!({"allOf": [earlier, value]}));
        keys.insert(key.clone(), both.unwrap_or_else(|| value.clone()));
    }
    let sections = [
        ("rdma", strict(of::<Option<rdma::Object>>())),
        ("probe", strict(of::<Option<ProbeKeys>>())),
        ("rdmaIsolation", of::<Option<bool>>()),
        ("logLevel", of::<Option<String>>()),
        ("logFile", of::<Option<String>>()),
    ];
    keys.extend(sections.map(|(key, schema)| (key.into(), schema.into())));
    json_schema!({"properties": keys})
}
