//! The counters of links and RDMA ports.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::Sysfs;
use crate::sysfs::{entries, read_trimmed};

/// Counts by the driver's own names.
pub type Counters = BTreeMap<String, u64>;

impl Sysfs {
    /// The standard and the driver's own counters of an RDMA port. The latter show only in the device's namespace.
    pub fn rdma_counters(&self, name: &str, port: u32) -> Result<Counters> {
        self.rdma_counters_named(name, port, |_| true)
    }

    /// Only the `wanted` ones, since reading a counter may ask the card's firmware.
    pub fn rdma_counters_named(
        &self,
        name: &str,
        port: u32,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Counters> {
        let port = self.rdma_directory(name).join(format!("ports/{port}"));
        let mut counters = counters_in(&port.join("counters"), &wanted)?;
        counters.extend(counters_in(&port.join("hw_counters"), &wanted)?);
        // `lifespan` is not a counter, but the time for which the kernel caches the counters.
        counters.remove("lifespan");
        Ok(counters)
    }

    /// The counters of a link that this view shows.
    pub fn link_counters(&self, name: &str) -> Result<Counters> {
        counters_in(
            &self.root.join("class/net").join(name).join("statistics"),
            |_| true,
        )
    }
}

/// A counter that the hardware lacks has a file all the same, which is unreadable or holds text.
fn counters_in(directory: &Path, wanted: impl Fn(&str) -> bool) -> Result<Counters> {
    let read = |name: String| {
        let count = read_trimmed(&directory.join(&name))?.parse().ok()?;
        Some((name, count))
    };
    Ok(entries(directory)?
        .into_iter()
        .filter(|name| wanted(name))
        .filter_map(read)
        .collect())
}
