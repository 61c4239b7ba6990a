//! The message for a value that does not fit its type.

use std::fmt::{self, Display};

use serde::de;
use serde_json::Value;

use super::advice;

const MAX_EXCERPT: usize = 80;

/// Why decoding stopped. The innermost value that fails adds its path to the message.
#[derive(Debug)]
pub enum Mismatch {
    /// The value is wrong, and this is the remedy.
    Value(String),
    Missing(&'static str),
    Unknown {
        key: String,
        known: &'static [&'static str],
    },
    /// The finished message.
    WithPath(String),
}

impl Mismatch {
    pub fn at(self, path: &dyn Display, value: &Value) -> Self {
        if let Self::WithPath(_) = self {
            return self;
        }
        let path = path.to_string();
        let parent = if path.is_empty() {
            String::new()
        } else {
            format!("{path}.")
        };
        Self::WithPath(match &self {
            Self::Value(remedy) if path.is_empty() => remedy.clone(),
            Self::Value(remedy) => format!("{path} is {}: {remedy}", excerpt(value)),
            _ => format!("{parent}{self}"),
        })
    }
}

impl Display for Mismatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(text) | Self::WithPath(text) => formatter.write_str(text),
            Self::Missing(key) => write!(formatter, "{key} is missing: add it"),
            Self::Unknown { key, known } => {
                let key = shorten(key.escape_debug().to_string());
                write!(
                    formatter,
                    "{key} is not a known key: {}",
                    advice::for_unknown_key(&key, known)
                )
            }
        }
    }
}

impl std::error::Error for Mismatch {}

impl de::Error for Mismatch {
    fn custom<T: Display>(remedy: T) -> Self {
        Self::Value(remedy.to_string())
    }

    fn invalid_type(_: de::Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::Value(format!("write {expected}"))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::Missing(key)
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::Unknown {
            key: key.to_owned(),
            known,
        }
    }

    fn unknown_variant(_: &str, known: &'static [&'static str]) -> Self {
        Self::Value(format!("use one of {}", known.join(", ")))
    }
}

/// The value as JSON, short enough for a pod's event.
pub fn excerpt(value: &Value) -> String {
    shorten(value.to_string())
}

pub fn shorten(text: String) -> String {
    match text.char_indices().nth(MAX_EXCERPT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
