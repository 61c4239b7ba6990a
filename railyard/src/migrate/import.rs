//! From whereabouts' objects and pods' network status to Leases. Whatever any of them calls taken stays taken.

use std::collections::{BTreeMap, BTreeSet};

use addresses::lease::{AddressKey, Holder, Lease, PodHolder, Revision, Stored};
use addresses::store::Deletion;
use anyhow::{Result, ensure};
use sandbox::Owner;

use super::policy::IpamKind;
use super::snapshot::{LivePod, Snapshot};
use super::whereabouts::Allocation;
use crate::cluster::leases::{LeaseClient, deadline};
use crate::report::outcome::{Action, Outcome};

/// Begins the reason of an exclusion that keeps a stale entry's address. Later runs recognise the exclusion by this text.
const STALE: &str = "whereabouts kept it for the missing pod ";
const UNKNOWN: &str = "unknown";

/// What an import does with the addresses that whereabouts keeps for pods that no longer exist.
#[derive(Clone, Copy, PartialEq)]
pub enum StaleAddresses {
    Keep,
    Free,
}

/// What each source says of one address.
#[derive(Default)]
struct Sources<'a> {
    /// The entries of whereabouts' pools.
    entries: Vec<&'a Allocation>,
    /// Whereabouts' overlapping-range reservations.
    reservations: Vec<&'a Allocation>,
    /// The pods whose network status has the address.
    reporters: Vec<&'a LivePod>,
}

impl Sources<'_> {
    fn podrefs(&self) -> impl Iterator<Item = &String> {
        self.entries
            .iter()
            .chain(&self.reservations)
            .map(|allocation| &allocation.podref)
    }
}

/// What an import reports, and the Leases that it writes.
pub struct ImportPlan<'a> {
    snapshot: &'a Snapshot,
    /// Whether Railyard has been allocating. If so, whereabouts' objects are history and only pods' reports count.
    is_repeat: bool,
    pub outcomes: Vec<Outcome>,
    writes: Vec<LeaseWrite>,
}

impl<'a> ImportPlan<'a> {
    /// `allocator` is the IPAM that has been giving out addresses.
    pub fn new(snapshot: &'a Snapshot, allocator: IpamKind, stale: StaleAddresses) -> Self {
        let mut plan = Self {
            snapshot,
            is_repeat: allocator == IpamKind::Railyard,
            outcomes: Vec::new(),
            writes: Vec::new(),
        };
        let addresses = plan.gather();
        for network in &snapshot.networks {
            if let Some(why) = &network.foreign_kubeconfig {
                plan.outcomes.push(Outcome::new(
                    &network.definition,
                    &network.name,
                    Action::Kept,
                    why,
                ));
            }
        }
        let mut in_use = BTreeSet::new();
        for (address_key, sources) in &addresses {
            let users = plan.users(sources);
            match users[..] {
                [] if stale == StaleAddresses::Free => {}
                [] => plan.keep_stale(address_key, sources),
                [user] => plan.import(address_key, sources, user),
                _ => plan.exclude_duplicate(address_key, &users),
            }
            if !users.is_empty() {
                in_use.insert(address_key);
            }
        }
        if stale == StaleAddresses::Free {
            for (address_key, Stored { lease, revision }) in &snapshot.leases {
                if is_stale(snapshot, lease) && !in_use.contains(address_key) {
                    plan.note(lease, Action::Freed, "no pod has it");
                    plan.writes
                        .push(LeaseWrite::Delete(address_key.clone(), revision.clone()));
                }
            }
        }
        plan
    }

    pub async fn apply(&self, lease_client: &LeaseClient) -> Result<()> {
        let send = async |write: &LeaseWrite| write.send(lease_client).await;
        super::send_all("writing Leases", &self.writes, send).await
    }

    fn note(&mut self, lease: &Lease, action: Action, note: &str) {
        self.outcomes.push(Outcome::from_lease(lease, action, note));
    }

    /// Sorts the sources by address, and reports each object that stands for no address.
    fn gather(&mut self) -> BTreeMap<AddressKey, Sources<'a>> {
        let snapshot = self.snapshot;
        let mut addresses = BTreeMap::<AddressKey, Sources>::new();
        let mut unreadable = |name: &str, allocation: &Allocation| {
            let note = "not imported: it stands for no address of a range";
            self.outcomes
                .push(Outcome::new(name, &allocation.podref, Action::Kept, note));
        };
        for pool in &snapshot.pools {
            for (offset, allocation) in &pool.spec.allocations {
                match snapshot.address_key_in(pool, offset) {
                    Some(key) => addresses.entry(key).or_default().entries.push(allocation),
                    None => unreadable(&format!("{}[{offset}]", pool.name()), allocation),
                }
            }
        }
        for reservation in &snapshot.reservations {
            match snapshot.address_key_of(reservation) {
                Some(key) => addresses
                    .entry(key)
                    .or_default()
                    .reservations
                    .push(&reservation.spec),
                None => unreadable(reservation.name(), &reservation.spec),
            }
        }
        for live in snapshot.pods.values() {
            for reported in live.reported.iter().flatten() {
                let sources = addresses.entry(reported.address_key.clone()).or_default();
                sources.reporters.push(live);
            }
        }
        if self.is_repeat {
            addresses.retain(|_, sources| {
                // A pod that is ending may have had its DEL, and still report the address.
                sources.reporters.retain(|live| !live.is_ending);
                !sources.reporters.is_empty()
            });
        }
        addresses
    }

    /// The pods that report the address or may be about to; or else a live pod that one of whereabouts' objects names.
    fn users(&self, sources: &Sources<'a>) -> Vec<&'a LivePod> {
        let pods = &self.snapshot.pods;
        let mut users = sources.reporters.clone();
        if !self.is_repeat {
            let entered = sources
                .entries
                .iter()
                .filter_map(|entry| pods.get(&entry.podref));
            users.extend(entered.filter(|live| live.reported.is_none()));
        }
        users.sort_by_key(|live| live.pod.to_string());
        users.dedup_by_key(|live| &live.pod);
        if users.is_empty() {
            users.extend(sources.podrefs().find_map(|podref| pods.get(podref)));
        }
        users
    }

    /// Excludes an address that whereabouts keeps for a missing pod.
    fn keep_stale(&mut self, address_key: &AddressKey, sources: &Sources) {
        if let Some(podref) = sources.podrefs().next()
            && !self.snapshot.leases.contains_key(address_key)
        {
            let reason = format!("{STALE}{podref}");
            let lease = Lease::new(address_key.clone(), Holder::Excluded { reason });
            self.note(&lease, Action::Excluded, "stale: --free-stale frees it");
            self.writes.push(LeaseWrite::Create(lease));
        }
    }

    /// Excludes an address that several pods use, so that the first pod's DEL does not hand it to a third.
    fn exclude_duplicate(&mut self, address_key: &AddressKey, users: &[&LivePod]) {
        let names = Vec::from_iter(users.iter().map(|live| live.pod.to_string())).join(" and ");
        let reason = format!("in use by {names}");
        let lease = Lease::new(address_key.clone(), Holder::Excluded { reason });
        let existing = self.snapshot.leases.get(address_key);
        // Railyard gave this Lease out itself, and a pod's status may be out of date or written by its author.
        if self.is_repeat
            && let Some(stored) = existing
        {
            let note = format!("{names} report it: replace any that does not hold it");
            return self.note(&stored.lease, Action::Conflict, &note);
        }
        self.note(
            &lease,
            Action::Conflict,
            "replace these pods, then run `railyard ip unexclude`",
        );
        match existing {
            None => self.writes.push(LeaseWrite::Create(lease)),
            Some(stored) if stored.lease.pod_holder().is_some() => {
                self.writes
                    .push(LeaseWrite::Replace(lease, stored.revision.clone()));
            }
            Some(_) => {}
        }
    }

    /// Gives the address's only user its Lease.
    fn import(&mut self, address_key: &AddressKey, sources: &Sources, user: &LivePod) {
        let snapshot = self.snapshot;
        let (pod_holder, notes) = pod_holder(snapshot, address_key, sources, user);
        let lease = Lease::for_pod(address_key, &pod_holder);
        let Some(existing) = snapshot.leases.get(address_key) else {
            self.note(&lease, Action::Imported, &notes);
            return self.writes.push(LeaseWrite::Create(lease));
        };
        // The pod that a device's Lease names may be out of date, so the node decides.
        if existing
            .lease
            .device_holder()
            .is_some_and(|holder| holder.node == pod_holder.node)
        {
            return self.note(&lease, Action::Unchanged, "");
        }
        if let Some(holder) = existing.lease.pod_holder() {
            let live = snapshot.pod_of(holder);
            let is_same_pod = live.is_some_and(|live| live.pod == user.pod);
            if is_same_pod && (self.is_repeat || holder.owner == pod_holder.owner) {
                return self.note(&lease, Action::Unchanged, "");
            }
            // The Lease is left from an earlier time with Railyard, and its holder no longer has the address.
            if !self.is_repeat && (is_same_pod || live.is_none_or(|live| live.reported.is_some())) {
                self.note(&lease, Action::Imported, &notes);
                return self
                    .writes
                    .push(LeaseWrite::Replace(lease, existing.revision.clone()));
            }
        }
        let note = format!("it is held by {}: replace this pod", existing.lease.holder);
        self.note(&lease, Action::Conflict, &note);
    }
}

/// Whether an earlier import made the Lease for a pod that does not have the address.
fn is_stale(snapshot: &Snapshot, lease: &Lease) -> bool {
    match &lease.holder {
        Holder::Excluded { reason } => reason.starts_with(STALE),
        Holder::Pod(pod_holder) => {
            // A pod that was restarted during the switch is imported with its predecessor's entry too.
            let is_used = snapshot
                .pod_of(pod_holder)
                .is_some_and(|live| live.may_have(&lease.address_key));
            pod_holder.sandbox.is_none() && !is_used
        }
        Holder::Device(_) | Holder::Unknown(_) => false,
    }
}

/// The attachment as its DEL will name it, and a note of where the sources disagree.
fn pod_holder(
    snapshot: &Snapshot,
    address_key: &AddressKey,
    sources: &Sources,
    user: &LivePod,
) -> (PodHolder, String) {
    let podref = user.pod.to_string();
    let entry = sources.entries.iter().find(|entry| entry.podref == podref);
    let reservation = sources
        .reservations
        .iter()
        .find(|reservation| reservation.podref == podref);
    let reported = user.report_of(address_key);
    let ifname = entry
        .into_iter()
        .chain(reservation)
        .map(|own| &own.ifname)
        .chain(reported.map(|own| &own.ifname))
        .find_map(|ifname| ifname.parse().ok());
    let container_id = entry.and_then(|entry| entry.id.parse().ok());
    let network = reported
        .map(|reported| reported.network.as_str())
        .or_else(|| network_of(snapshot, address_key, user))
        .and_then(|name| name.parse().ok());

    let others: BTreeSet<&String> = sources
        .podrefs()
        .filter(|other| **other != podref)
        .collect();
    let mut notes: Vec<String> = others
        .iter()
        .map(|other| format!("whereabouts also names {other}"))
        .collect();
    if entry.is_none() {
        notes.push("in no pool".into());
    }
    if reservation.is_none() && !snapshot.reservations.is_empty() {
        notes.push("no reservation".into());
    }
    if reported.is_none() {
        notes.push("not in the pod's network status".into());
    }
    if container_id.is_none() || ifname.is_none() || network.is_none() {
        notes.push("its DEL cannot find it, so its node's agent will free it".into());
    }
    let pod_holder = PodHolder {
        owner: Owner {
            container_id: container_id.unwrap_or_else(unknown),
            ifname: ifname.unwrap_or_else(unknown),
            network: network.unwrap_or_else(unknown),
        },
        pod: Some(user.pod.clone()),
        node: user.node.clone(),
        machine_id: None,
        product_uuid: None,
        sandbox: None,
    };
    (pod_holder, notes.join("; "))
}

#[expect(
    clippy::unwrap_used,
    reason = "the constant is a valid name of each kind, as a test shows"
)]
fn unknown<Name: std::str::FromStr>() -> Name {
    UNKNOWN.parse().ok().unwrap()
}

/// The only network that has the address, or else the only such network that the pod asks for.
fn network_of<'a>(
    snapshot: &'a Snapshot,
    address_key: &AddressKey,
    user: &LivePod,
) -> Option<&'a str> {
    let words: Vec<&str> = user
        .request
        .split(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c))
        .collect();
    let mut all = BTreeSet::new();
    let mut asked_for = BTreeSet::new();
    for network in snapshot.networks_giving(address_key) {
        all.insert(network.name.as_str());
        if words.contains(&network.definition.rsplit('/').next()?) {
            asked_for.insert(network.name.as_str());
        }
    }
    [all, asked_for]
        .into_iter()
        .find(|names| names.len() == 1)?
        .pop_first()
}

enum LeaseWrite {
    Create(Lease),
    Replace(Lease, Revision),
    Delete(AddressKey, Revision),
}

impl LeaseWrite {
    async fn send(&self, lease_client: &LeaseClient) -> Result<()> {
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
