//! Which ports are in the wrong leaf. Nobody gives Railyard a cabling plan, so the other nodes stand for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::report::{NodePort, group_by};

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

/// For each port that differs from its neighbours', by its ID: where they have that rail.
pub fn miscabled<'p>(ports: &'p [NodePort<'_>]) -> HashMap<&'p str, String> {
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
        // Several nodes that have a leaf to themselves were cabled so on purpose.
        let is_outnumbered_on = |switch| {
            let nodes: usize = on_switch[switch]
                .iter()
                .map(|other| other.nodes.len())
                .sum();
            count >= MAJORITY * size && nodes > 2 * size
        };
        for port in group.nodes.iter().flatten() {
            let rail = port.port.rail.as_str();
            if let (Some(own), Some(theirs)) =
                (group.switches.get(rail), nearest.switches.get(rail))
                && own != theirs
                && ((size == 1 && count > 1) || is_outnumbered_on(own))
            {
                let others =
                    format!("the other {count} nodes of its group have {rail} on {theirs}");
                found.insert(port.id.as_str(), others);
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
        let segment_of = |port: &&NodePort<'a>| Some(port.port.endpoint.as_ref()?.segment.as_str());
        let switches: BTreeMap<_, _> = node.iter().filter_map(switch_of).collect();
        let group = groups.entry(switches.clone()).or_insert_with(|| Group {
            switches,
            segments: node.iter().filter_map(segment_of).collect(),
            nodes: Vec::new(),
        });
        group.nodes.push(node);
    }
    groups.into_values().collect()
}
