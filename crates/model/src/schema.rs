//! JSON Schemas of config types, as [`crate::Config`] decodes them.

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

/// A loose pattern for an IP address. Only the parser checks an address fully.
pub const ADDRESS: &str = r"^ *([0-9]+(\.[0-9]+){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)? *$";
/// A loose pattern for an address with its prefix length.
pub const CIDR: &str = r"^ *([0-9.]+/([12]?[0-9]|3[0-2])|[0-9a-fA-F]*:[0-9a-fA-F:.]+/([1-9]?[0-9]|1[01][0-9]|12[0-8]))? *$";
/// A path from the root.
pub const ABSOLUTE_PATH: &str = "^(/|$)";

/// The schema of `T` in one piece, for draft 7. Every key may be `null`, and unknown keys are accepted.
pub fn for_type<T: JsonSchema>() -> Schema {
    let mut settings = SchemaSettings::draft07();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    RecursiveTransform(|part: &mut Schema| {
        // Rust's names and widths, and defaults that only stand for "absent".
        for key in ["title", "format", "default"] {
            part.remove(key);
        }
        let required = part
            .get("required")
            .and_then(Value::as_array)
            .cloned()
            .unwrap_or_default();
        let keys = part
            .get_mut("properties")
            .and_then(Value::as_object_mut)
            .into_iter()
            .flatten();
        for (_, value) in keys.filter(|(key, _)| !required.contains(&json!(key))) {
            if let Some(kind @ Value::String(_)) = value.get_mut("type") {
                *kind = json!([kind, "null"]);
            }
        }
    })
    .transform(&mut schema);
    schema
}

/// Makes a schema refuse unknown keys at any depth, as [`crate::UnknownKeys::Refuse`] does.
pub fn strict(mut schema: Schema) -> Schema {
    RecursiveTransform(|part: &mut Schema| {
        if part.get("properties").is_some() {
            part.insert("additionalProperties".into(), false.into());
        }
    })
    .transform(&mut schema);
    schema
}
