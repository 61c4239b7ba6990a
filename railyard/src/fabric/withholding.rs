//! Which ports' devices are kept from new pods.

use std::collections::BTreeSet;

use super::diagnosis::Diagnosis;

/// The isolated ports, or none if they are on more than `max_percent` of the nodes.
///
/// So many failures at once are likelier a filter or a fault of the probe than bad ports. Nodes are counted and not
/// ports, because a job that needs every rail loses a node to one port.
pub fn choose<'d, 'p, 'a>(
    diagnoses: &'d [Diagnosis<'p, 'a>],
    max_percent: u8,
) -> Vec<&'d Diagnosis<'p, 'a>> {
    let count_nodes = |diagnoses: &mut dyn Iterator<Item = &Diagnosis>| {
        BTreeSet::from_iter(diagnoses.map(|diagnosis| diagnosis.port.node())).len()
    };
    let isolated = || diagnoses.iter().filter(|diagnosis| diagnosis.is_isolated);
    let probed = count_nodes(
        &mut diagnoses
            .iter()
            .filter(|diagnosis| diagnosis.port.network().is_some()),
    );
    let limit = (probed * usize::from(max_percent)).div_ceil(100);
    if count_nodes(&mut isolated()) > limit {
        Vec::new()
    } else {
        isolated().collect()
    }
}
