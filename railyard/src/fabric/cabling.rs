//! Which ports are in the wrong leaf. Nobody gives Railyard a cabling plan, so the other nodes stand for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::report::NodePort;
use crate::report::group_by;

/// A group is doubted only beside one that is this many times as large, or if it is a single node.
const MAJORITY: usize = 4;

/// The nodes that have each rail on the same switch.
struct Group<'p, 'a> {
    /// By rail.
    switches: BTreeMap<&'a str, &'a str>,
    /// The segments of the first node. An address stays with its port, whichever cable the port has.
    segments: BTreeSet<&'a str>,
    nodes: Vec<Vec<&'p NodePort<'a>>>,
}

impl Group<'_, '_> {
    /// How alike two groups are. Shared switches count on any rail, or two swapped cables would leave no likeness.
    fn likeness(&self, other: &Self) -> usize {
        let shared = self
            .switches
            .values()
            .filter(|own| other.switches.values().any(|theirs| theirs == *own));
        shared.count() + self.segments.intersection(&other.segments).count()
    }
}

/// A port on another leaf than its neighbours' ports.
pub struct OddLeaf {
    /// Whether the leaf is that of another rail, or the port fails there. Otherwise the cabling may be meant so.
    pub is_wrong: bool,
    /// Where the neighbours have the rail.
    pub others: String,
}

/// By the port's ID. Several nodes that differ alike, and that work, are taken for a layout of their own.
pub fn odd_leaves<'p>(ports: &'p [NodePort<'_>]) -> HashMap<&'p str, OddLeaf> {
    let groups = groups(ports);
    let mut on_switch = HashMap::<&str, Vec<&Group>>::new();
    for group in &groups {
        for switch in BTreeSet::from_iter(group.switches.values()) {
            on_switch.entry(switch).or_default().push(group);
        }
    }
    let mut found = HashMap::new();
    for group in &groups {
        let size = group.nodes.len();
        let others = group
            .switches
            .values()
            .flat_map(|switch| &on_switch[switch]);
        let nearest = others
            .filter(|other| other.switches != group.switches)
            .max_by_key(|other| (group.likeness(other), other.nodes.len()));
        let Some(nearest) = nearest else { continue };
        let count = nearest.nodes.len();
        if count <= size || (size > 1 && count < MAJORITY * size) {
            continue;
        }
        for port in group.nodes.iter().flatten() {
            let rail = port.port.rail.as_str();
            let both = group.switches.get(rail).zip(nearest.switches.get(rail));
            let Some((own, theirs)) = both.filter(|(own, theirs)| own != theirs) else {
                continue;
            };
            let is_wrong =
                nearest.switches.values().any(|other| other == own) || port.port.fails_to_all();
            if is_wrong || size == 1 {
                let others =
                    format!("the other {count} nodes of its group have {rail} on {theirs}");
                found.insert(port.id.as_str(), OddLeaf { is_wrong, others });
            }
        }
    }
    found
}

fn groups<'p, 'a>(ports: &'p [NodePort<'a>]) -> Vec<Group<'p, 'a>> {
    let mut groups = BTreeMap::new();
    for node in group_by(ports, |port| Some(port.node())).into_values() {
        let switch_of = |port: &&NodePort<'a>| {
            Some((
                port.port.rail.as_str(),
                port.port.switch.as_ref()?.name.as_str(),
            ))
        };
        let switches: BTreeMap<_, _> = node.iter().filter_map(switch_of).collect();
        let group = groups.entry(switches.clone()).or_insert_with(|| Group {
            switches,
            segments: node.iter().filter_map(|port| port.segment()).collect(),
            nodes: Vec::new(),
        });
        group.nodes.push(node);
    }
    groups.into_values().collect()
}
