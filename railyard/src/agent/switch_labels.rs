//! The rails' switches, as values of labels and of DRA's attributes.

use std::collections::{BTreeMap, BTreeSet};

use addresses::node::Switches;
use topology::PciAddress;

use crate::host::inventory::Pf;
use crate::resources::config::Name;

/// The start of the Node's labels that name its switches.
pub const LABEL_PREFIX: &str = "switch.railyard.cni/";
const DIGEST_LENGTH: usize = 8;
/// Leaves space in a label's 63 characters for a hyphen and the digest.
const MAX_STEM: usize = 54;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SwitchLabels {
    pub by_pf: BTreeMap<PciAddress, String>,
    /// The same on all nodes whose rails are on the same leaves. None unless each rail's switch is known.
    pub leaf_group: Option<String>,
}

impl SwitchLabels {
    /// A pulled cable changes no label, since the node has not moved.
    pub fn new(rails: &[&Pf], switches: &Switches) -> Self {
        let of_pf = |pf: &&Pf| {
            Some((
                pf.address,
                label_value(&switches.last_heard(&pf.name())?.name),
            ))
        };
        let by_pf: BTreeMap<_, _> = rails.iter().filter_map(of_pf).collect();
        let leaves = Vec::from_iter(BTreeSet::from_iter(by_pf.values().map(String::as_str)));
        let first = leaves.first().filter(|_| by_pf.len() == rails.len());
        Self {
            leaf_group: first.map(|first| with_digest(first, &leaves)),
            by_pf,
        }
    }
}

/// The name itself if a label can hold it. Two names that would be spelled alike get different digests.
fn label_value(name: &str) -> String {
    Name::try_from(name.to_owned()).map_or_else(|_| with_digest(name, &[name]), |Name(valid)| valid)
}

fn with_digest(stem: &str, parts: &[&str]) -> String {
    let Name(stem) = Name::nearest_to(stem).unwrap_or(Name("switch".into()));
    format!(
        "{stem:.MAX_STEM$}-{:.DIGEST_LENGTH$}",
        sandbox::hex_digest(parts)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_gives_a_valid_value_of_its_own() {
        assert_eq!(label_value("Leaf-a.dc1"), "Leaf-a.dc1");
        let long = "a".repeat(255);
        let names = [
            "leaf a",
            "leaf/a",
            "leaf_a",
            "\"},x=\"",
            "機",
            "器",
            &long,
            &long[1..],
        ];
        let values = BTreeSet::from(names.map(label_value));
        assert_eq!(values.len(), names.len());
        assert!(
            values
                .into_iter()
                .all(|value| Name::try_from(value).is_ok())
        );
    }
}
