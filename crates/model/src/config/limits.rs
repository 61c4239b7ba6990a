//! Limits a config's size. A tree of JSON values takes up to a hundred times the memory of its text, so the text is
//! measured first, with no tree.

use std::fmt;
use std::io::Read;

use anyhow::{Context, Result};
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::advice::syntax_error;
use super::decoder::is_same_key;
use super::mismatch::{excerpt, shorten};
use crate::{ErrorKind, WithKind};

const MAX_BYTES: u64 = 4 << 20;
const MAX_LEVELS: usize = 100;
const MAX_VALUES: usize = 1 << 18;
/// Enough of a path to say where to look, as in `ipam.exclude`.
const NAMED_KEYS: usize = 2;

/// Reads a config's text, and stops as soon as it is too long.
pub fn read(source: impl Read, origin: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {origin}"))
        .with_kind(ErrorKind::Io)?;
    if bytes.len() as u64 > MAX_BYTES {
        let message = format!(
            "{origin} is over {} MiB: split it into several networks",
            MAX_BYTES >> 20
        );
        return Err(ErrorKind::InvalidConfig.error(message));
    }
    Ok(bytes)
}

/// Parses a JSON object without its key `skipped`. Refuses an object that is too deep or has too many values.
pub fn parse_object(bytes: &[u8], origin: &str, skipped: Option<&str>) -> Result<Value> {
    let mut counter = SizeCounter {
        skipped,
        ..SizeCounter::default()
    };
    let measured = counter.deserialize(&mut serde_json::Deserializer::from_slice(bytes));
    if let Some(excess) = counter.excess
        && bytes.trim_ascii_start().starts_with(b"{")
    {
        let keys = counter
            .keys
            .iter()
            .rev()
            .take(NAMED_KEYS)
            .map(|key| shorten(key.escape_debug().to_string()));
        let key = keys.collect::<Vec<_>>().join(".");
        let problem = match excess {
            Excess::Levels => format!("{MAX_LEVELS} levels deep: flatten it, or remove it"),
            Excess::Values => {
                format!("{MAX_VALUES} values: shorten its lists, or split it into several networks")
            }
        };
        return Err(ErrorKind::InvalidConfig.error(format!("{key} takes {origin} over {problem}")));
    }
    let parsed = measured.and_then(|()| match skipped {
        None => serde_json::from_slice(bytes),
        Some(key) => serde_json::Deserializer::from_slice(bytes).deserialize_map(Without(key)),
    });
    let problem = match parsed {
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(other) => format!("it is {}", excerpt(&other)),
        Err(error) => syntax_error(bytes, &error),
    };
    Err(ErrorKind::Undecodable.error(format_args!(
        "{origin} is not a JSON object ({problem}): correct its syntax"
    )))
}

#[derive(Clone, Copy)]
enum Excess {
    Levels,
    Values,
}

/// Counts a JSON text's values and depth without building a tree.
#[derive(Default)]
struct SizeCounter<'a> {
    skipped: Option<&'a str>,
    levels: usize,
    values: usize,
    excess: Option<Excess>,
    /// The path to the value at which counting stopped, innermost first.
    keys: Vec<String>,
}

impl SizeCounter<'_> {
    fn stop<E: Error>(&mut self, excess: Excess) -> Result<(), E> {
        self.excess = Some(excess);
        Err(E::custom("it is too large"))
    }

    fn descend<E: Error>(&mut self) -> Result<(), E> {
        self.levels += 1;
        if self.levels > MAX_LEVELS {
            self.stop(Excess::Levels)
        } else {
            Ok(())
        }
    }
}

impl<'de> DeserializeSeed<'de> for &mut SizeCounter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.values += 1;
        if self.values > MAX_VALUES {
            self.stop(Excess::Values)
        } else {
            deserializer.deserialize_any(self)
        }
    }
}

macro_rules! scalars {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self, $(_: $type)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for &mut SizeCounter<'_> {
    type Value = ();

    scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.descend()?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.levels -= 1;
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.descend()?;
        while let Some(key) = entries.next_key::<String>()? {
            if self.levels == 1
                && self
                    .skipped
                    .is_some_and(|skipped| is_same_key(&key, skipped))
            {
                entries.next_value::<IgnoredAny>()?;
            } else {
                entries
                    .next_value_seed(&mut *self)
                    .inspect_err(|_| self.keys.push(key))?;
            }
        }
        self.levels -= 1;
        Ok(())
    }
}

/// Builds an object without one of its keys. serde_json skips a value of any depth without recursion.
struct Without<'a>(&'a str);

impl<'de> Visitor<'de> for Without<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            if is_same_key(&key, self.0) {
                entries.next_value::<IgnoredAny>()?;
            } else {
                object.insert(key, entries.next_value()?);
            }
        }
        Ok(object.into())
    }
}
