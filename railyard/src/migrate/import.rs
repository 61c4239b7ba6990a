//! From whereabouts' objects and pods' network status to Leases. Whatever any of them calls taken stays taken.

use std::collections::{BTreeMap, BTreeSet};

use addresses::lease::{AddressKey, Holder, Lease, PodHolder, Revision, Stored};
use addresses::store::Deletion;
use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandbox::Owner;

use super::CONCURRENT_WRITES;
use super::snapshot::{LivePod, Snapshot};
use super::whereabouts::Allocation;
use crate::cluster::leases::{LeaseClient, deadline};
use crate::report::outcome::{Action, Outcome};
use crate::report::progress;

/// Begins the reason of an exclusion that keeps a stale entry's address. Later runs know it by this.
const STALE: &str = "whereabouts kept it for the missing pod ";
const UNKNOWN: &str = "unknown";

/// What an import does with the addresses that whereabouts keeps for pods that no longer exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaleAddresses {
    Keep,
    Free,
}

/// What is done about one address.
pub struct Step {
    pub outcome: Outcome,
    write: Option<Write>,
}

enum Write {
    Create(Lease),
    Replace(Lease, Revision),
    Delete(AddressKey, Revision),
}

/// What each source says of one address.
#[derive(Default)]
struct Claims<'a> {
    entries: Vec<&'a Allocation>,
    reservations: Vec<&'a Allocation>,
    reporters: Vec<&'a LivePod>,
}

impl Claims<'_> {
    fn podrefs(&self) -> impl Iterator<Item = &String> {
        self.entries
            .iter()
            .chain(&self.reservations)
            .map(|allocation| &allocation.podref)
    }
}

/// In a repeat Railyard has been allocating, so whereabouts' objects are history and only pods' reports count.
pub fn plan(snapshot: &Snapshot, is_repeat: bool, frees_stale: bool) -> Vec<Step> {
    let (mut reservations, mut steps) = gather(snapshot);
    for network in &snapshot.networks {
        let outcome = |why| Outcome::new(&network.definition, &network.name, Action::Kept, why);
        steps.extend(network.foreign_kubeconfig.as_ref().map(|why| Step {
            outcome: outcome(why),
            write: None,
        }));
    }
    if is_repeat {
        // A pod that is ending may have had its DEL, and still report the address.
        reservations
            .values_mut()
            .for_each(|reservations| reservations.reporters.retain(|live| !live.is_ending));
        reservations.retain(|_, reservations| !reservations.reporters.is_empty());
    }
    for (address_key, reservations) in &reservations {
        let users = users(snapshot, reservations, is_repeat);
        steps.extend(match (users.as_slice(), snapshot.leases.get(address_key)) {
            ([], existing) => stale(address_key, reservations, existing).filter(|_| !frees_stale),
            ([user], existing) => Some(used(
                snapshot,
                address_key,
                reservations,
                user,
                existing,
                is_repeat,
            )),
            (several, existing) => Some(duplicate(address_key, several, existing, is_repeat)),
        });
    }
    let is_used = |address_key| {
        reservations
            .get(address_key)
            .is_some_and(|reservations| !users(snapshot, reservations, is_repeat).is_empty())
    };
    for Stored { lease, revision } in snapshot.leases.values().filter(|_| frees_stale) {
        let is_stale = match &lease.holder {
            Holder::Excluded { reason } => reason.starts_with(STALE),
            Holder::Pod(pod_holder) => {
                // A pod that was restarted during the switch is imported with its predecessor's entry too.
                let has_another = |live: &LivePod| {
                    live.reported.is_some() && live.report_of(&lease.address_key).is_none()
                };
                pod_holder.sandbox.is_none() && snapshot.pod_of(pod_holder).is_none_or(has_another)
            }
            Holder::Unknown(_) => false,
        };
        if is_stale && !is_used(&lease.address_key) {
            let write = Some(Write::Delete(lease.address_key.clone(), revision.clone()));
            steps.push(Step {
                outcome: Outcome::from_lease(lease, Action::Freed, "no pod has it"),
                write,
            });
        }
    }
    steps
}

/// The claims, and a step for each object that says no address.
fn gather(snapshot: &Snapshot) -> (BTreeMap<AddressKey, Claims<'_>>, Vec<Step>) {
    let (mut reservations, mut unreadable) = (BTreeMap::<AddressKey, Claims>::new(), Vec::new());
    let mut note = |name: String, Allocation { podref, .. }: &Allocation| {
        let outcome = Outcome::new(
            name,
            podref,
            Action::Kept,
            "not imported: it stands for no address of a range",
        );
        unreadable.push(Step {
            outcome,
            write: None,
        });
    };
    for pool in &snapshot.pools {
        for (offset, allocation) in &pool.spec.allocations {
            match snapshot.address_key_in(pool, offset) {
                Some(address_key) => reservations
                    .entry(address_key)
                    .or_default()
                    .entries
                    .push(allocation),
                None => note(format!("{}[{offset}]", pool.name()), allocation),
            }
        }
    }
    for reservation in &snapshot.reservations {
        match snapshot.address_key_of(reservation) {
            Some(address_key) => reservations
                .entry(address_key)
                .or_default()
                .reservations
                .push(&reservation.spec),
            None => note(reservation.name().into(), &reservation.spec),
        }
    }
    for live in snapshot.pods.values() {
        for reported in live.reported.iter().flatten() {
            reservations
                .entry(reported.address_key.clone())
                .or_default()
                .reporters
                .push(live);
        }
    }
    (reservations, unreadable)
}

/// The pods that report the address or may be about to; failing those, a living one that an object names.
fn users<'a>(
    snapshot: &'a Snapshot,
    reservations: &Claims<'a>,
    is_repeat: bool,
) -> Vec<&'a LivePod> {
    let mut users = reservations.reporters.clone();
    if !is_repeat {
        let entered = reservations
            .entries
            .iter()
            .filter_map(|entry| snapshot.pods.get(&entry.podref));
        users.extend(entered.filter(|live| live.reported.is_none()));
    }
    users.sort_by_key(|live| live.pod.to_string());
    users.dedup_by_key(|live| &live.pod);
    if users.is_empty() {
        Vec::from_iter(
            reservations
                .podrefs()
                .find_map(|podref| snapshot.pods.get(podref)),
        )
    } else {
        users
    }
}

fn stale(
    address_key: &AddressKey,
    reservations: &Claims,
    existing: Option<&Stored>,
) -> Option<Step> {
    let reason = format!(
        "{STALE}{}",
        reservations
            .podrefs()
            .next()
            .filter(|_| existing.is_none())?
    );
    let lease = Lease::new(address_key.clone(), Holder::Excluded { reason });
    let outcome = Outcome::from_lease(&lease, Action::Excluded, "stale: --free-stale frees it");
    Some(Step {
        outcome,
        write: Some(Write::Create(lease)),
    })
}

/// As an exclusion, so that the first pod's DEL does not hand the address to a third.
fn duplicate(
    address_key: &AddressKey,
    users: &[&LivePod],
    existing: Option<&Stored>,
    is_repeat: bool,
) -> Step {
    let names: Vec<String> = users.iter().map(|live| live.pod.to_string()).collect();
    let lease = Lease::new(
        address_key.clone(),
        Holder::Excluded {
            reason: format!("in use by {}", names.join(" and ")),
        },
    );
    let outcome = Outcome::from_lease(
        &lease,
        Action::Conflict,
        "replace these pods, then run `railyard ip unexclude`",
    );
    let write = match existing {
        None => Some(Write::Create(lease)),
        // Railyard gave this Lease out itself, and a pod's status may be out of date or written by its author.
        Some(stored) if is_repeat => {
            let note = format!(
                "{} report it: replace any that does not hold it",
                names.join(" and ")
            );
            return Step {
                outcome: Outcome::from_lease(&stored.lease, Action::Conflict, note),
                write: None,
            };
        }
        Some(stored) => stored
            .lease
            .pod_holder()
            .map(|_| Write::Replace(lease, stored.revision.clone())),
    };
    Step { outcome, write }
}

fn used(
    snapshot: &Snapshot,
    address_key: &AddressKey,
    reservations: &Claims,
    user: &LivePod,
    old: Option<&Stored>,
    is_repeat: bool,
) -> Step {
    let (pod_holder, notes) = pod_holder(snapshot, address_key, reservations, user);
    let lease = Lease::for_pod(address_key, &pod_holder);
    let step = |action, note: String, write| Step {
        outcome: Outcome::from_lease(&lease, action, note),
        write,
    };
    let Some(Stored {
        lease: old,
        revision,
    }) = old
    else {
        return step(
            Action::Imported,
            notes.join("; "),
            Some(Write::Create(lease.clone())),
        );
    };
    let holder = old
        .pod_holder()
        .map(|holder| (holder, snapshot.pod_of(holder)));
    match holder {
        Some((holder, Some(live)))
            if live.pod == user.pod && (is_repeat || holder.owner == pod_holder.owner) =>
        {
            step(Action::Unchanged, String::new(), None)
        }
        // It is left from an earlier time with Railyard, and its holder no longer has the address.
        Some((_, live))
            if !is_repeat
                && live.is_none_or(|live| live.pod == user.pod || live.reported.is_some()) =>
        {
            step(
                Action::Imported,
                notes.join("; "),
                Some(Write::Replace(lease.clone(), revision.clone())),
            )
        }
        _ => step(
            Action::Conflict,
            format!("it is held by {}: replace this pod", old.holder),
            None,
        ),
    }
}

/// The attachment as its DEL will name it, and where the sources disagree.
fn pod_holder(
    snapshot: &Snapshot,
    address_key: &AddressKey,
    reservations: &Claims,
    user: &LivePod,
) -> (PodHolder, Vec<String>) {
    let podref = user.pod.to_string();
    let entry = reservations
        .entries
        .iter()
        .find(|entry| entry.podref == podref);
    let reservation = reservations
        .reservations
        .iter()
        .find(|reservation| reservation.podref == podref);
    let reported = user.report_of(address_key);
    let ifnames = entry
        .into_iter()
        .chain(reservation)
        .map(|own| &own.ifname)
        .chain(reported.map(|own| &own.ifname));
    let ifname = ifnames.into_iter().find_map(|ifname| ifname.parse().ok());
    let container_id = entry.and_then(|entry| entry.id.parse().ok());
    let network = reported
        .map(|reported| reported.network.as_str())
        .or_else(|| network_of(snapshot, address_key, user));
    let network = network.and_then(|name| name.parse().ok());

    let others: BTreeSet<&String> = reservations
        .podrefs()
        .filter(|other| **other != podref)
        .collect();
    let mut notes: Vec<String> = others
        .iter()
        .map(|other| format!("whereabouts also names {other}"))
        .collect();
    let is_unknown = container_id.is_none() || ifname.is_none() || network.is_none();
    let remarks = [
        (entry.is_none(), "in no pool"),
        (
            reservation.is_none() && !snapshot.reservations.is_empty(),
            "no reservation",
        ),
        (reported.is_none(), "not in the pod's network status"),
        (
            is_unknown,
            "its DEL cannot find it, so its node's agent will free it",
        ),
    ];
    notes.extend(
        remarks
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, remark)| remark.into()),
    );
    let owner = Owner {
        container_id: container_id.unwrap_or_else(unknown),
        ifname: ifname.unwrap_or_else(unknown),
        network: network.unwrap_or_else(unknown),
    };
    let (pod, node) = (Some(user.pod.clone()), user.node.clone());
    (
        PodHolder {
            owner,
            pod,
            node,
            machine_id: None,
            product_uuid: None,
            sandbox: None,
        },
        notes,
    )
}

#[expect(
    clippy::unwrap_used,
    reason = "the constant is a valid name of each kind, as a test shows"
)]
fn unknown<Name: std::str::FromStr>() -> Name {
    UNKNOWN.parse().ok().unwrap()
}

/// The only network that has the address, or the only one of those that the pod asks for.
fn network_of<'a>(
    snapshot: &'a Snapshot,
    address_key: &AddressKey,
    user: &LivePod,
) -> Option<&'a str> {
    let words: Vec<&str> = user
        .request
        .split(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c))
        .collect();
    [false, true].into_iter().find_map(|must_be_asked_for| {
        let is_asked_for = |definition: &str| {
            definition
                .rsplit('/')
                .next()
                .is_some_and(|name| words.contains(&name))
        };
        let having = snapshot
            .networks
            .iter()
            .filter(|network| network.may_give(address_key));
        let having =
            having.filter(|network| !must_be_asked_for || is_asked_for(&network.definition));
        let names: BTreeSet<&str> = having.map(|network| network.name.as_str()).collect();
        names.first().copied().filter(|_| names.len() == 1)
    })
}

pub async fn apply(lease_client: &LeaseClient, steps: &[Step]) -> Result<()> {
    let writes: Vec<&Write> = steps
        .iter()
        .filter_map(|step| step.write.as_ref())
        .collect();
    let progress = progress("writing Leases".into(), Some(writes.len() as u64));
    let writes = stream::iter(progress.wrap_iter(writes.into_iter())).map(Ok);
    writes
        .try_for_each_concurrent(CONCURRENT_WRITES, |write| write.apply(lease_client))
        .await
}

impl Write {
    async fn apply(&self, lease_client: &LeaseClient) -> Result<()> {
        let deadline = deadline();
        let session = lease_client.session(&deadline);
        let (address_key, is_done) = match self {
            Self::Create(lease) => (&lease.address_key, session.create(lease).await?.is_some()),
            Self::Replace(lease, revision) => (
                &lease.address_key,
                session.replace(lease, revision).await?.is_some(),
            ),
            Self::Delete(address_key, revision) => (
                address_key,
                session.delete(address_key, revision).await? != Deletion::Changed,
            ),
        };
        ensure!(
            is_done,
            "the Lease {} changed meanwhile, or was made by hand and has no labels",
            address_key.name()
        );
        Ok(())
    }
}
