//! Comparing a job's pods. Nothing here does I/O.

use std::collections::{BTreeSet, HashMap};

use super::observe::{NO_GID, ObservedInterface, ObservedPod, SAMPLE_TIME, UNLIMITED};
use super::pods::JobPod;
use crate::doctor::memlock::LIFT_THE_LIMIT;
use crate::doctor::siblings::{Comparison, Sibling};
use crate::fabric::diagnosis::Diagnosis;
use crate::fabric::report::port_id;
use crate::fabric::state::State;
use crate::host::rails::natural_order;
use crate::report::finding::{Finding, Status, Topic, listed};

const JOB: &str = "job";

/// A check of one interface of every pod, how its value reads, and the remedy for a difference.
type InterfaceCheck = (&'static str, fn(&ObservedInterface) -> String, &'static str);

const INTERFACE_CHECKS: [InterfaceCheck; 4] = [
    (
        "rail",
        |own| own.rail.clone(),
        "have all pods name the same networks in the same order",
    ),
    (
        "mtu",
        |own| format!("MTU {}", own.mtu),
        "set mtu in the network's config, and give every PF at least that",
    ),
    (
        "gid",
        |own| own.gid.clone(),
        "run `railyard doctor NAMESPACE/POD` on its node",
    ),
    (
        "tos",
        |own| own.tos.map_or("no ToS".into(), |tos| format!("ToS {tos}")),
        "replace the pods that started before the network's rdma.tos was changed",
    ),
];

/// One interface of one pod, with the diagnosis of its PF's port.
struct Member<'a> {
    pod: &'a JobPod,
    name: &'a str,
    interface: &'a ObservedInterface,
    diagnosis: Option<&'a Diagnosis<'a, 'a>>,
}

impl Member<'_> {
    /// Such as `net2 of default/worker-3, on gpu-17 rail1 (leaf-b port 9),`.
    fn describe(&self) -> String {
        let place = self
            .diagnosis
            .map_or(node_of(self.pod).into(), |diagnosis| {
                diagnosis.port.describe()
            });
        format!("{} of {}, on {place},", self.name, self.pod.name)
    }
}

fn node_of(pod: &JobPod) -> &str {
    pod.node.as_deref().unwrap_or_default()
}

pub fn all(pods: &[(&JobPod, ObservedPod)], diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let by_id: HashMap<&str, &Diagnosis> = diagnoses
        .iter()
        .map(|diagnosis| (diagnosis.port.id.as_str(), diagnosis))
        .collect();
    let pods = Vec::from_iter(
        pods.iter()
            .filter(|(pod, observed)| pod.wants_rails || !observed.interfaces.is_empty()),
    );
    let mut members = Vec::new();
    for (pod, observed) in &pods {
        members.extend(observed.interfaces.iter().map(|(name, interface)| {
            Member {
                pod,
                name,
                interface,
                diagnosis: interface
                    .pf
                    .as_ref()
                    .and_then(|pf| by_id.get(port_id(node_of(pod), pf).as_str()).copied()),
            }
        }));
    }
    if members.is_empty() {
        let remedy = "name the rails' networks in the pods' annotation, or in their claims";
        return vec![Topic::new(JOB, "interfaces").fault(
            "no pod that was examined has an interface from Railyard",
            remedy,
        )];
    }
    let mut findings = compare_pods(&pods);
    let mut names = Vec::from_iter(BTreeSet::from_iter(
        members.iter().map(|member| member.name),
    ));
    names.sort_by_key(|name| natural_order(name));
    for name in names {
        findings.extend(compare_interfaces(name, &members));
    }
    findings.extend(probes(&members));
    findings.extend(growing_errors(&members));
    findings
}

fn difference<'a>(whole: &'a str, check: &'static str, remedy: &'a str) -> Comparison<'a> {
    Comparison {
        whole,
        kind: "pods",
        check,
        status: Status::Fault,
        remedy,
    }
}

fn compare_pods(pods: &[&(&JobPod, ObservedPod)]) -> Vec<Finding> {
    let (mut interfaces, mut memlock) = (Vec::new(), Vec::new());
    for (pod, observed) in pods {
        let sibling = |value, is_wrong| Sibling {
            subject: pod.name.clone(),
            description: format!("{}, on {},", pod.name, node_of(pod)),
            value,
            is_wrong,
        };
        interfaces.push(sibling(
            format!("the interfaces {}", listed(observed.interfaces.keys())),
            false,
        ));
        memlock.extend(observed.memlock.map(|bytes| match bytes {
            UNLIMITED => sibling("no limit on locked memory".into(), false),
            _ => sibling(
                format!("a limit of {} KiB on locked memory", bytes / 1024),
                true,
            ),
        }));
    }
    let mut findings =
        difference(JOB, "interfaces", "have all pods name the same networks").of(&interfaces);
    findings.extend(difference(JOB, "memlock", LIFT_THE_LIMIT).of(&memlock));
    findings
}

fn compare_interfaces(name: &str, members: &[Member]) -> Vec<Finding> {
    let compare = |(check, value, remedy): InterfaceCheck| {
        let siblings = members
            .iter()
            .filter(|member| member.name == name)
            .map(|member| Sibling {
                subject: member.pod.name.clone(),
                description: member.describe(),
                value: value(member.interface),
                is_wrong: check == "gid" && member.interface.gid == NO_GID,
            });
        difference(name, check, remedy).of(&Vec::from_iter(siblings))
    };
    INTERFACE_CHECKS.into_iter().flat_map(compare).collect()
}

fn probes(members: &[Member]) -> Vec<Finding> {
    let state = |member: &Member| {
        member
            .diagnosis
            .map_or(State::Unprobed, |diagnosis| diagnosis.state)
    };
    let count = |wanted| {
        members
            .iter()
            .filter(|member| state(member) == wanted)
            .count()
    };
    let troubled = members
        .iter()
        .filter(|member| state(member) != State::Unprobed);
    let mut findings = Vec::from_iter(troubled.filter_map(|member| {
        let finding = member.diagnosis?.finding(&member.pod.name)?;
        Some(Finding {
            message: format!("{}: {}", member.name, finding.message),
            ..finding
        })
    }));
    let (topic, all) = (Topic::new(JOB, "probes"), members.len());
    match count(State::Unprobed) {
        _ if count(State::Ok) == all => {
            findings.push(topic.ok(format!("the ports of all {all} interfaces pass")))
        }
        0 => {}
        unprobed => findings.push(topic.note(
            format!("the ports of {unprobed} of {all} interfaces are not probed"),
            State::Unprobed.remedy(),
        )),
    }
    findings
}

/// One bad link makes its peers' counters grow too, so the fastest comes first.
fn growing_errors(members: &[Member]) -> Vec<Finding> {
    let seconds = SAMPLE_TIME.as_secs();
    let mut growing = Vec::from_iter(
        members
            .iter()
            .filter(|member| !member.interface.errors.is_empty()),
    );
    if growing.is_empty() {
        return vec![
            Topic::new(JOB, "counters").ok(format!("no error counter has grown in {seconds} s")),
        ];
    }
    growing.sort_by_key(|member| std::cmp::Reverse(member.interface.errors.values().max()));
    let finding = |member: &Member| {
        let counts = listed(
            member
                .interface
                .errors
                .iter()
                .map(|(name, count)| format!("{count} {name}")),
        );
        let remedy = "check that port's cable, and the MTU, PFC and ECN settings along its paths";
        Topic::new(&member.pod.name, "counters").warning(
            format!("{} has counted {counts} in {seconds} s", member.describe()),
            remedy,
        )
    };
    growing.into_iter().map(finding).collect()
}
