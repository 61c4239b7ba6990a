//! The rails' priority flow control (PFC), and whether they trust DSCP.

use netlink::Netlink;

use super::siblings::{Comparison, Sibling};
use crate::host::inventory::Pf;
use crate::report::finding::{Finding, Status, Topic, listed};

/// RoCE also runs without PFC, so only a difference between the rails is a warning.
pub fn check(netlink: &Netlink, rails: &[&Pf]) -> Vec<Finding> {
    let (mut findings, mut pfc, mut trust) = (Vec::new(), Vec::new(), Vec::new());
    for link in rails
        .iter()
        .filter(|pf| !pf.is_infiniband)
        .filter_map(|pf| pf.link.as_ref())
    {
        let (name, topic) = (&link.name, Topic::new(&link.name, "pfc"));
        let dcb = match netlink.dcb(link) {
            Ok(Some(dcb)) => dcb,
            Ok(None) => {
                findings.push(topic.note(
                    "its driver reports no PFC or DSCP trust",
                    "ask its maker's tool",
                ));
                continue;
            }
            Err(error) => {
                findings.push(topic.note(error, format!("try `dcb pfc show dev {name}`")));
                continue;
            }
        };
        let priorities = listed(&dcb.pfc_priorities);
        if !dcb.trusts_dscp
            && dcb
                .pfc_priorities
                .first()
                .is_some_and(|lowest| *lowest != 0)
        {
            let message = format!(
                "it has PFC on priority {priorities} and ignores DSCP, so only VLAN traffic is lossless"
            );
            findings.push(
                Topic::new(name, "trust")
                    .note(message, "unless the pods use a VLAN, have it trust DSCP"),
            );
        }
        let sibling = |value| Sibling {
            subject: name.clone(),
            description: name.clone(),
            value,
            is_wrong: false,
        };
        pfc.push(sibling(if dcb.pfc_priorities.is_empty() {
            "no PFC".into()
        } else {
            format!("PFC on priority {priorities}")
        }));
        trust.push(sibling(format!(
            "trust in {}",
            if dcb.trusts_dscp {
                "DSCP"
            } else {
                "the VLAN's priority"
            }
        )));
    }
    for (check, siblings, remedy) in [
        (
            "pfc",
            pfc,
            "give every rail the switches' setting, with `dcb pfc set` or `mlnx_qos --pfc`",
        ),
        (
            "trust",
            trust,
            "give every rail the same setting, with `dcb app` or `mlnx_qos --trust`",
        ),
    ] {
        let comparison = Comparison {
            whole: "node",
            kind: "rails",
            check,
            status: Status::Warning,
            remedy,
        };
        findings.extend(comparison.of(&siblings));
    }
    findings
}
