//! The ranges that another IPAM serves on this node. Neither IPAM sees the other's addresses, so ADD keeps out of them.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use model::ErrorKind;
use sandbox::record::{self, Record};
use serde::{Deserialize, Serialize};

use crate::plan::Pool;
use crate::set::Span;

/// The other IPAM's ranges, as the agent last found them. Empty without an agent.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignRanges {
    ranges: Vec<ForeignRange>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct ForeignRange {
    nad: String,
    space: String,
    first: IpAddr,
    last: IpAddr,
}

impl Record for ForeignRanges {
    const VERSION: u32 = 1;
    // The agent writes the file again.
    const IS_DURABLE: bool = false;
}

fn file_in(data_dir: &Path) -> PathBuf {
    data_dir.join("ipam/foreign-ranges.json")
}

impl ForeignRanges {
    /// The ranges that were last saved under `data_dir`.
    pub fn read(data_dir: &Path) -> Self {
        record::read_if_whole(&file_in(data_dir)).unwrap_or_default()
    }

    /// Adds the addresses that a NAD's pool has for pods, in an address space.
    pub fn add(&mut self, nad: &str, space: &str, pool: &Pool) {
        for span in pool.usable.spans() {
            self.ranges.push(ForeignRange {
                nad: nad.into(),
                space: space.into(),
                first: span.first(),
                last: span.last(),
            });
        }
    }

    /// Saves the ranges under `data_dir`, unless they are unchanged.
    pub fn keep(&self, data_dir: &Path) -> Result<()> {
        match Self::read(data_dir) {
            earlier if earlier == *self => Ok(()),
            _ if self.ranges.is_empty() => record::remove(&file_in(data_dir)),
            _ => record::write(&file_in(data_dir), self),
        }
    }

    /// Fails if one of the pools has an address that the other IPAM may give out.
    pub fn ensure_apart(&self, space: &str, pools: &[Pool]) -> Result<()> {
        for range in &self.ranges {
            if range.space == space
                && let Some(span) = Span::new(range.first, range.last)
                && let Some(pool) = pools
                    .iter()
                    .find(|pool| !pool.usable.reaching_into(span).is_empty())
            {
                return Err(ErrorKind::InvalidConfig.error(format_args!(
                    "the {pool} overlaps {span}, which whereabouts gives out for NAD {}, so two pods could get one \
                     address: move to Railyard with `railyard migrate`, or exclude those addresses; if the networks \
                     are on separate wires, give this one its own ipam.network_name",
                    range.nad
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let text = include_str!("../../tests/fixtures/foreign-ranges-1.json");
        let ranges: ForeignRanges = serde_json::from_str(text).unwrap();
        assert_eq!(ranges.ranges[0].nad, "default/old");
        assert_eq!(record::encode(&ranges).unwrap(), text.trim().as_bytes());
    }
}
