//! The node's sweep of addresses: the plugins' own, run on a list that the caller already has.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::time::Duration;

use addresses::deadline::Deadline;
use addresses::lease::{AddressKey, Holder, Lease, Revision, Stored};
use addresses::node::{Identity, Liveness, LocalNode, NodeState, RecordState, Scope};
use addresses::protocol::{Allocator, Repair};
use addresses::set::Span;
use addresses::store::{Answer, Deletion, Location, Query, Store};
use anyhow::Result;

use super::NodeSweep;
use crate::cluster::leases::{LeaseClient, LeaseEntry};
use crate::host::node::is_same_file;
use crate::report::finding::listed;
use crate::report::outcome::{Action, Outcome};

/// For all the requests of one pass to one store.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A store whose list of this node's Leases is known. It notes what it deletes.
struct Listed<'a, S> {
    store: &'a S,
    leases: &'a [Stored],
    deleted: RefCell<Vec<AddressKey>>,
}

impl<S: Display> Display for Listed<'_, S> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(formatter)
    }
}

impl<S: Store> Store for Listed<'_, S> {
    async fn create(&self, lease: &Lease) -> Answer<Option<Revision>> {
        self.store.create(lease).await
    }

    async fn get(&self, address_key: &AddressKey) -> Answer<Option<Stored>> {
        self.store.get(address_key).await
    }

    async fn replace(&self, lease: &Lease, revision: &Revision) -> Answer<Option<Revision>> {
        self.store.replace(lease, revision).await
    }

    async fn delete(&self, address_key: &AddressKey, revision: &Revision) -> Answer<Deletion> {
        let deletion = self.store.delete(address_key, revision).await?;
        self.deleted
            .borrow_mut()
            .extend((deletion == Deletion::Done).then(|| address_key.clone()));
        Ok(deletion)
    }

    async fn list(&self, query: &Query) -> Answer<Vec<Stored>> {
        match query {
            Query::Node(_) => Ok(self.leases.to_vec()),
            other => self.store.list(other).await,
        }
    }

    async fn list_cached(&self, space: &str, span: Span) -> Answer<Vec<IpAddr>> {
        self.store.list_cached(space, span).await
    }
}

impl NodeSweep<'_> {
    /// Sweeps and repairs every store that this node's records name. `cluster` has the node's Leases, as listed
    /// before this call.
    pub async fn addresses(&mut self, cluster: Option<(&LeaseClient, &[LeaseEntry])>) {
        let entries = cluster
            .iter()
            .flat_map(|(_, entries)| *entries)
            .map(|entry| &entry.stored);
        let leases: Vec<Stored> = entries
            .filter(|stored| stored.lease.pod_holder().is_some())
            .cloned()
            .collect();
        let locations = match self.locations() {
            Ok(locations) => locations,
            Err(error) => return self.note("records", Err(error)),
        };
        for (place, location) in locations.iter().enumerate() {
            let swept = match (location, cluster) {
                (Location::Directory(_), _) => self.files(location).await,
                (_, None) => Ok(()),
                // Only the first is always there, and its sweep is of all the Leases.
                (_, Some((lease_client, _))) if self.is_installed(location) => {
                    self.store(
                        &lease_client.store,
                        location,
                        if place == 0 { &leases } else { &[] },
                        Some(&leases),
                    )
                    .await
                }
                (Location::Kubeconfig(path), _) if !path.exists() => Ok(()),
                // Another kubeconfig may lead anywhere, so its records are finished as the plugin would, with no list.
                _ => self.store(&location.open(), location, &[], None).await,
            };
            self.note("addresses", swept.map(|()| None));
        }
        let foreign = self.foreign_records(&locations[0]);
        self.note("records", foreign);
        if let Some((lease_client, _)) = cluster {
            let identified = self.identify_imported(lease_client, &leases).await;
            self.note("imported addresses", identified.map(|()| None));
        }
    }

    fn records(&self, location: &Location) -> Result<LocalNode> {
        let identity = Identity::for_this_machine(self.name.into())?;
        Ok(LocalNode::new(
            identity,
            &self.node.data_dir,
            location.clone(),
            Duration::ZERO,
        )
        .in_container())
    }

    fn foreign_records(&self, location: &Location) -> Result<Option<Outcome>> {
        let records = self.records(location)?;
        let writer = |key: &String| match records.load(key) {
            Ok(RecordState::Foreign(record)) => Some(record.pod_holder.node),
            _ => None,
        };
        let writers: BTreeSet<String> = records
            .keys(Scope::All)?
            .iter()
            .filter_map(writer)
            .collect();
        let note = format!(
            "another machine wrote some, as on a copy of its disk: delete the files in {:?} that name it",
            self.node.data_dir.join("ipam")
        );
        Ok((!writers.is_empty())
            .then(|| Outcome::new("records", listed(writers), Action::Kept, note)))
    }

    /// The installed kubeconfig, and then every other store that a record names or that has files here.
    fn locations(&self) -> Result<Vec<Location>> {
        let installed = Location::Kubeconfig(self.node.plugin_kubeconfig());
        let files = Some(self.node.data_dir.join("leases"))
            .filter(|directory| directory.is_dir())
            .map(Location::Directory);
        let mut locations = Vec::from_iter([installed.clone()].into_iter().chain(files));
        for key in self.records(&installed)?.keys(Scope::All)? {
            let named = self
                .records(&installed)?
                .with_store_of_record(&key)
                .ok()
                .map(|records| records.store().clone());
            locations.extend(named.filter(|named| !locations.contains(named)));
        }
        Ok(locations)
    }

    /// Whereabouts' kubeconfig is a link to the installed one on a node that has migrated.
    fn is_installed(&self, location: &Location) -> bool {
        let installed = self.node.plugin_kubeconfig();
        matches!(location, Location::Kubeconfig(path) if *path == installed || is_same_file(path, &installed))
    }

    async fn files(&mut self, location: &Location) -> Result<()> {
        let (store, records, deadline) = (
            location.open(),
            self.records(location)?,
            Deadline::after(TIMEOUT),
        );
        let leases = Allocator::new(&store, &deadline, &records)
            .session
            .list(&Query::Node(self.name.into()))
            .await?;
        self.store(&store, location, &leases, Some(&leases)).await
    }

    /// Judges `to_check` and finishes the store's records; then, if its Leases are `known`, restores missing ones.
    async fn store<S: Store>(
        &mut self,
        store: &S,
        location: &Location,
        to_check: &[Stored],
        known: Option<&[Stored]>,
    ) -> Result<()> {
        let (records, deadline) = (self.records(location)?, Deadline::after(TIMEOUT));
        let listed = Listed {
            store,
            leases: to_check,
            deleted: RefCell::default(),
        };
        let allocator = Allocator::new(&listed, &deadline, &records);
        let released: Vec<&Lease> = leases_in(known)
            .filter(|lease| is_released(&records, lease))
            .collect();
        let (dead, unknown) = if self.is_dry_run {
            sort(allocator.list_with_liveness().await?)
        } else {
            allocator
                .sweep()
                .await
                .map(|sweep| (sweep.freed, sweep.unknown))?
        };
        let deleted = listed.deleted.take();
        let unchecked = unknown
            .iter()
            .filter(|(lease, _)| !released.contains(&lease) && !super::imported::is(lease));
        self.outcomes.extend(
            unchecked.map(|(lease, reason)| Outcome::from_lease(lease, Action::Kept, reason)),
        );
        self.outcomes.extend(
            dead.iter()
                .map(|lease| Outcome::from_lease(lease, Action::Freed, "its sandbox is gone")),
        );
        for lease in released.into_iter().filter(|lease| !dead.contains(lease)) {
            if self.is_dry_run || deleted.contains(&lease.address_key) {
                self.outcomes.push(Outcome::from_lease(
                    lease,
                    Action::Freed,
                    "its DEL was unfinished",
                ));
            }
        }
        if let Some(known) = known {
            self.outcomes.extend(
                allocator
                    .repair(known, self.is_dry_run)
                    .await?
                    .into_iter()
                    .map(outcome_of),
            );
        }
        Ok(())
    }
}

fn outcome_of(repair: Repair) -> Outcome {
    match repair {
        Repair::Recreated(lease) => {
            Outcome::from_lease(&lease, Action::Recreated, "its Lease had vanished")
        }
        Repair::Recorded(lease) => Outcome::from_lease(
            &lease,
            Action::Recorded,
            "its record on the node had vanished",
        ),
        // The other pod could take the address only once the Lease was gone, unless a restore brought back a dead one's.
        Repair::Conflict(lease, Holder::Pod(newer)) => {
            let note = format!(
                "its Lease vanished, and {newer} on node {} holds it: if that pod runs, it is the newer: replace it",
                newer.node
            );
            Outcome {
                pod_to_notify: newer.pod,
                ..Outcome::from_lease(&lease, Action::Conflict, note)
            }
        }
        Repair::Conflict(lease, holder) => {
            let note = format!("its Lease vanished, and {holder} now holds it: replace this pod");
            let pod_to_notify = lease
                .pod_holder()
                .and_then(|pod_holder| pod_holder.pod.clone());
            Outcome {
                pod_to_notify,
                ..Outcome::from_lease(&lease, Action::Conflict, note)
            }
        }
    }
}

fn leases_in(known: Option<&[Stored]>) -> impl Iterator<Item = &Lease> {
    known.into_iter().flatten().map(|stored| &stored.lease)
}

fn is_released(records: &LocalNode, lease: &Lease) -> bool {
    lease.pod_holder().is_some_and(|pod_holder| {
        matches!(
            records.load(&pod_holder.owner.key()),
            Ok(RecordState::Released(_))
        )
    })
}

/// The dead, and those that cannot be judged.
fn sort(inventory: Vec<(Stored, Liveness)>) -> (Vec<Lease>, Vec<(Lease, String)>) {
    let (mut dead, mut unknown) = (Vec::new(), Vec::new());
    for (Stored { lease, .. }, exit_status) in inventory {
        match exit_status {
            Liveness::Alive => {}
            Liveness::Gone => dead.push(lease),
            Liveness::Unknown(reason) => unknown.push((lease, reason)),
        }
    }
    (dead, unknown)
}
