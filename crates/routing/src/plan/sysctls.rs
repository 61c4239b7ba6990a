//! Sets a rail's ARP and reverse-path sysctls, and restores them.

use crate::change::RoutingChange;
use crate::observe::{ARP_IGNORE, ObservedPod, RAIL_SYSCTLS};

/// Above this, `arp_ignore` answers for other links' addresses again (3), or for none (8).
const STRICTEST_ARP_IGNORE: i32 = 2;

pub fn set(observed: &ObservedPod) -> Vec<RoutingChange> {
    let mut changes = Vec::new();
    for ((sysctl, to), &from) in RAIL_SYSCTLS.into_iter().zip(&observed.sysctls) {
        if from != to {
            changes.push(RoutingChange::SetSysctl {
                link: observed.name.clone(),
                sysctl,
                from,
                to,
            });
        }
    }
    if observed.arp_ignore_of_all > STRICTEST_ARP_IGNORE {
        changes.push(RoutingChange::SetSysctl {
            link: "all".into(),
            sysctl: ARP_IGNORE,
            from: observed.arp_ignore_of_all,
            to: 1,
        });
    }
    changes
}

/// Leaves alone any value that someone else has changed since ADD.
pub fn restore(observed: &ObservedPod, defaults: &[i32]) -> Vec<RoutingChange> {
    let mut changes = Vec::new();
    let values = observed.sysctls.iter().zip(defaults);
    for ((sysctl, set_by_add), (&from, &to)) in RAIL_SYSCTLS.into_iter().zip(values) {
        if from == set_by_add && from != to {
            changes.push(RoutingChange::SetSysctl {
                link: observed.name.clone(),
                sysctl,
                from,
                to,
            });
        }
    }
    changes
}
