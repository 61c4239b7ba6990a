//! Finding the networks in a file: conflists, single configs and NADs, in JSON or YAML.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use model::syntax_error;
use serde_json::Value;

use crate::cluster::nad::{KIND, Nad};

const MAX_FILE: u64 = 16 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// One network, as written.
pub enum Document {
    /// A conflist or a single config.
    Config(Value),
    Nad(Nad),
}

/// The bytes of a file, or of stdin for `-`.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let source: Box<dyn Read> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        let mut bytes = Vec::new();
        source.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(
            u64::try_from(bytes.len())? <= MAX_FILE,
            "it is over {} MiB: split it",
            MAX_FILE >> 20
        );
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {path:?}"))
}

/// The object in a file, if the file holds nothing else.
pub fn lone_object(bytes: &[u8]) -> Option<Value> {
    serde_json::from_slice(bytes).ok().filter(Value::is_object)
}

/// The networks in a file. Other Kubernetes objects are skipped.
pub fn parse(bytes: &[u8]) -> Result<Vec<Document>> {
    let text = str::from_utf8(bytes).context("it is not UTF-8 text")?;
    let mut documents = Vec::new();
    for value in values(text.trim_start_matches(BYTE_ORDER_MARK))? {
        collect(&value, &mut documents)?;
    }
    // kubectl skips the mark, and Go's JSON parser does not.
    ensure!(
        !text.starts_with(BYTE_ORDER_MARK)
            || documents
                .iter()
                .all(|document| matches!(document, Document::Nad(_))),
        "it starts with a byte order mark, which no container runtime reads"
    );
    Ok(documents)
}

/// What starts as JSON must be JSON: YAML would forgive a comma that the runtime does not.
fn values(text: &str) -> Result<Vec<Value>> {
    // kubectl takes a comment before an object, and a runtime takes none.
    let is_comment = |line: &str| {
        line.starts_with(['/', '*']) || (line.starts_with('#') && !text.contains("kind"))
    };
    let first = text
        .lines()
        .map(str::trim_start)
        .find(|line| !line.is_empty() && !is_comment(line));
    if first.is_some_and(|line| line.starts_with(['{', '['])) && !text.contains("\n---") {
        let values: Result<_, _> = serde_json::Deserializer::from_str(text)
            .into_iter()
            .collect();
        return values
            .map_err(|error| anyhow!("it is not JSON: {}", syntax_error(text.as_bytes(), &error)));
    }
    serde_saphyr::from_multiple(text)
        .map_err(|error| anyhow!("it is neither JSON nor YAML: {}", error.without_snippet()))
}

fn collect(value: &Value, documents: &mut Vec<Document>) -> Result<()> {
    match value["kind"].as_str() {
        _ if value.is_null() => {}
        _ if !value.is_object() => bail!("it holds something other than an object with keys"),
        Some(KIND) => documents.push(Document::Nad(Nad::from_json(value))),
        Some(kind) if kind.eq_ignore_ascii_case(KIND) => {
            bail!("kind is {kind:?}, which Kubernetes spells {KIND}")
        }
        Some(kind) if kind.ends_with("List") => {
            for item in value["items"].as_array().into_iter().flatten() {
                collect(item, documents)?;
            }
        }
        Some(_) => {}
        None => documents.push(Document::Config(value.clone())),
    }
    Ok(())
}
