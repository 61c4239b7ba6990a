//! Sets a rail's ARP and reverse-path sysctls, and restores them.

use crate::change::Change;
use crate::observe::{ARP_IGNORE, ObservedPod, RAIL_SYSCTLS};

/// Above this, `arp_ignore` answers for other links' addresses again (3), or for none (8).
const STRICTEST_ARP_IGNORE: i32 = 2;

pub fn set(observed: &ObservedPod) -> Vec<Change> {
    let wrong = RAIL_SYSCTLS
        .iter()
        .zip(&observed.sysctls)
        .filter(|((_, wanted), present)| wanted != *present);
    let mut changes: Vec<Change> = wrong
        .map(|(&(sysctl, to), &from)| Change::SetSysctl {
            link: observed.name.clone(),
            sysctl,
            from,
            to,
        })
        .collect();
    if observed.arp_ignore_of_all > STRICTEST_ARP_IGNORE {
        changes.push(Change::SetSysctl {
            link: "all".into(),
            sysctl: ARP_IGNORE,
            from: observed.arp_ignore_of_all,
            to: 1,
        });
    }
    changes
}

/// Leaves alone any value that someone else has changed since ADD.
pub fn restore(observed: &ObservedPod, defaults: &[i32]) -> Vec<Change> {
    let values = RAIL_SYSCTLS.iter().zip(&observed.sysctls).zip(defaults);
    let ours =
        values.filter(|(((_, set), present), default)| set == *present && present != default);
    ours.map(|((&(sysctl, from), _), &to)| Change::SetSysctl {
        link: observed.name.clone(),
        sysctl,
        from,
        to,
    })
    .collect()
}
