//! The crate's entry points: allocate, release and verify addresses, collect garbage, and report availability.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use model::{Attachment, ErrorKind, NetworkName, NetworkResult};
use sandbox::{Observer, Owner, Target};
use topology::DeviceId;

use crate::config::{
    AddressRequest, Addressing, CompatMode, IpamSettings, PfSelector, RangeSource, Reserve,
};
use crate::deadline::Deadline;
use crate::lease::PodHolder;
use crate::node::{
    CONFIRMED_FOR, DeviceState, ForeignRanges, LabelCache, LocalNode, NodeState, RecentCalls,
    RecordState,
};
use crate::plan::{ObservedNode, Pool};
use crate::protocol::{Allocator, Siblings};
use crate::store::{AnyStore, ApiServer, Location, Query};

/// How long an address that another host answers for is kept from pods.
const DECLINED_FOR: Duration = Duration::from_mins(10);
/// The most time that a call spends on other attachments' pending releases.
const PENDING_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a release waits for the API server. A runtime gives all of a pod's DELs one minute, and a later call can
/// finish the release.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
/// The release timeout just after another call has given up on the server: enough to notice that the server is back.
const RELEASE_TIMEOUT_IN_OUTAGE: Duration = Duration::from_millis(500);

/// What the caller of [`release`] knows.
#[derive(Clone, Debug, Default)]
pub struct ReleaseOptions {
    /// The caller saw an allocation succeed, so the store is asked even if the node has no record.
    pub was_allocated: bool,
    /// The caller may run in a container, where a kubeconfig that is not mounted would look removed.
    pub is_in_container: bool,
    /// The device that the config reserves its addresses for.
    pub device: Option<DeviceId>,
}

/// Gives the target one address from each of its ranges. A repeated call returns the same addresses.
pub async fn allocate(
    settings: &IpamSettings,
    target: &Target,
    addressing: &Addressing,
    request: &AddressRequest,
) -> Result<NetworkResult> {
    let operation = Operation::new(settings, settings.node()?);
    let deadline = Deadline::with_time_to_undo(settings.timeout);
    let owner = &target.owner;
    let sandbox = Observer::new()?.identify(&target.namespace, &target.path)?;
    let identity = operation.node.identity();
    let holder = identity.pod_holder(owner.clone(), target.pod.clone(), Some(sandbox));
    operation.recent.forget_container(&owner.container_id).await;

    let outcome = operation
        .allocate(&holder, addressing, request, &deadline)
        .await;
    match &outcome {
        // The store may not have been asked, and the pod must not wait for it.
        Ok(_) if addressing.reserve == Reserve::Device => {}
        Ok(_) => operation.after_success(&deadline).await,
        Err(error) => {
            log::error!("ADD {owner}: {error:#}");
            operation.after_failed_allocation(owner, error).await;
        }
    }
    outcome
}

/// Frees the owner's addresses in the store that gave them, even if the settings now name another store.
///
/// If the store cannot be reached, the release stays pending on the node and a later call finishes it.
pub async fn release(
    settings: &IpamSettings,
    owner: &Owner,
    options: ReleaseOptions,
) -> Result<()> {
    let mut settings = settings.clone();
    if matches!(settings.store, Location::Kubeconfig(_)) {
        settings.timeout = settings.timeout.min(RELEASE_TIMEOUT);
    }
    let mut node = settings.node()?.with_store_of_record(&owner.key())?;
    if options.is_in_container {
        node = node.in_container();
    }
    let operation = Operation::new(&settings, node);
    let released = operation.release(owner, &options).await;
    released.inspect_err(|error| log::error!("DEL {owner}: {error:#}"))?;
    log::info!("DEL {owner}: done");
    Ok(())
}

/// Fails unless the target still holds the Leases of its addresses in `result`.
pub async fn verify(
    settings: &IpamSettings,
    target: &Target,
    addressing: &Addressing,
    result: &NetworkResult,
) -> Result<()> {
    if matches!(&addressing.source, RangeSource::Ranges(ranges) if ranges.is_empty()) {
        return Ok(());
    }
    let leased: Vec<IpAddr> = result
        .ips_of(&target.owner.ifname)
        .map(|ip| ip.address.ip())
        .filter(|&address| !addressing.is_static(address))
        .collect();
    let is_managed = |address| addressing.is_in_a_range(address);
    Operation::new(settings, settings.node()?)
        .allocator(&Deadline::after(settings.timeout))
        .check(&target.owner, &addressing.space, &leased, is_managed)
        .await
}

/// Frees this node's addresses on `network`, except those of the `valid` attachments.
///
/// Without a list of valid attachments, frees only the addresses of sandboxes that are proven gone.
pub async fn collect_garbage(
    settings: &IpamSettings,
    network: &NetworkName,
    valid: Option<&[Attachment]>,
) -> Result<()> {
    let operation = Operation::new(settings, settings.node()?);
    let deadline = Deadline::after(settings.timeout);
    let allocator = operation.allocator(&deadline);
    match valid {
        Some(valid) => allocator.gc(network, valid).await?,
        None => _ = allocator.sweep().await?,
    }
    operation.after_success(&deadline).await;
    Ok(())
}

/// Fails if the store does not answer, or if every allocation that this node could make would meet a full range.
pub async fn ensure_available(
    settings: &IpamSettings,
    addressing: &Addressing,
    pf: &PfSelector,
) -> Result<()> {
    let operation = Operation::new(settings, settings.node()?);
    let deadline = Deadline::after(settings.timeout);
    let allocator = operation.allocator(&deadline);
    let mut host = ObservedNode::observe(settings, pf, addressing)?;
    // STATUS usually names no device, so the next allocation may be under any ToR.
    let choices: Vec<Vec<Pool>> = match &addressing.source {
        RangeSource::Tors(tors) if addressing.needs_pf() && host.pf.is_none() => tors
            .iter()
            .map(|tor| addressing.pools_of(tor, &host.addresses))
            .collect(),
        RangeSource::PfSubnets(_) if host.pf.is_none() => {
            let query = Query::Node(host.node);
            return allocator.session.list(&query).await.map(drop);
        }
        _ => vec![operation.pools(addressing, &mut host, &deadline).await?],
    };
    let mut shortage = String::new();
    for pools in &choices {
        match allocator
            .shortage(&addressing.space, pools, addressing.reserve)
            .await?
        {
            Some(reason) => shortage = reason,
            None => return Ok(()),
        }
    }
    bail!(shortage)
}

/// The store and the node state that one operation works on.
struct Operation<'a> {
    settings: &'a IpamSettings,
    node: LocalNode,
    recent: RecentCalls,
    store: AnyStore,
}

impl<'a> Operation<'a> {
    fn new(settings: &'a IpamSettings, node: LocalNode) -> Self {
        Self {
            settings,
            recent: RecentCalls::new(&settings.node_name, &settings.data_dir, node.store()),
            store: node.store().open(),
            node,
        }
    }

    fn allocator(&'a self, deadline: &'a Deadline) -> Allocator<'a, AnyStore, Deadline, LocalNode> {
        Allocator::new(&self.store, deadline, &self.node)
    }

    async fn allocate(
        &self,
        holder: &PodHolder,
        addressing: &Addressing,
        request: &AddressRequest,
        deadline: &Deadline,
    ) -> Result<NetworkResult> {
        self.settings.ensure_expected_namespace()?;
        let device = match addressing.reserve {
            Reserve::Device => Some(request.pf.reserving_device()?),
            Reserve::Pod => None,
        };
        let mut host = ObservedNode::observe(self.settings, &request.pf, addressing)?;
        let pools = self.pools(addressing, &mut host, deadline).await?;
        // Once Railyard is installed under whereabouts' name, whereabouts' ranges are Railyard's own.
        if addressing.compat_mode == CompatMode::Railyard {
            ForeignRanges::read(&self.settings.data_dir).ensure_apart(&addressing.space, &pools)?;
        }
        let plan = addressing.plan(pools, request, &host)?;
        let allocator = self.allocator(deadline);
        for (address, mac) in &request.declined {
            // A requested address is given again, so that the pod gets it as soon as the other host has left.
            if plan
                .wants
                .iter()
                .all(|want| want.requested != Some(*address))
            {
                let expires = (SystemTime::UNIX_EPOCH.elapsed()? + DECLINED_FOR).as_secs();
                let reason = format!("{mac} answers for it");
                allocator
                    .decline(&holder.owner, *address, &reason, expires)
                    .await?;
            }
        }
        let (space, wants) = (&addressing.space, &plan.wants);
        let given = match &device {
            Some(device) => {
                allocator
                    .add_on_device(holder, device, space, wants)
                    .await?
            }
            None => allocator.add(holder, space, wants).await?,
        };
        log::info!("ADD {}: gave {holder} {given:?}", holder.owner);
        plan.result(&given)
    }

    /// The pools for `host`. Fills in the host's labels if the choice of a ToR depends on them.
    async fn pools(
        &self,
        addressing: &Addressing,
        host: &mut ObservedNode,
        deadline: &Deadline,
    ) -> Result<Vec<Pool>> {
        if !addressing.needs_labels(host) {
            return addressing.pools(host);
        }
        let server = match &self.store {
            AnyStore::Leases(store) => store.server().clone(),
            AnyStore::Files(_) => ApiServer::from_kubeconfig(&self.settings.kubeconfig),
        };
        let cache = LabelCache::new(&self.settings.data_dir, self.node.identity(), server);
        let cached = match addressing.reserve {
            Reserve::Pod => cache.fresh(),
            // The labels must last as long as the Leases, or an outage would fail the ADD all the same.
            Reserve::Device => cache.younger_than(CONFIRMED_FOR),
        };
        if let Some(labels) = &cached {
            host.labels.clone_from(labels);
            // If the cached labels match no ToR, the operator may just have labelled the Node.
            if let Ok(pools) = addressing.pools(host) {
                return Ok(pools);
            }
        }
        host.labels = cache.refresh(cached.as_ref(), deadline).await?;
        addressing.pools(host)
    }

    async fn release(&self, owner: &Owner, options: &ReleaseOptions) -> Result<()> {
        let has_record = |device: &&DeviceId| {
            matches!(self.node.load_device(device), Ok(DeviceState::Recorded(_)))
        };
        let deadline = Deadline::brief(self.settings.timeout);
        let state = self.node.load(&owner.key());
        // The DEL is repeated, or the sandbox has failed, or the record is lost. The addresses are the device's.
        if let Ok(RecordState::Missing) = state
            && let Some(device) = options.device.as_ref().filter(has_record)
        {
            return self.allocator(&deadline).leave_device(device, owner);
        }
        match state {
            // The runtime is only tearing down a network that the sandbox never got.
            Ok(RecordState::Missing)
                if !options.was_allocated && self.recent.is_fully_recorded(&owner.container_id) =>
            {
                Ok(())
            }
            Ok(RecordState::Attached(record) | RecordState::Released(record))
                if record.device.is_some() && record.reservations.is_empty() =>
            {
                self.allocator(&deadline).del(owner).await.map(drop)
            }
            _ => self.release_in_store(owner).await,
        }
    }

    async fn release_in_store(&self, owner: &Owner) -> Result<()> {
        let is_in_outage = self.recent.is_store_unreachable();
        let deadline = if is_in_outage {
            Deadline::one_try(self.settings.timeout.min(RELEASE_TIMEOUT_IN_OUTAGE))
        } else {
            Deadline::brief(self.settings.timeout)
        };
        match self.allocator(&deadline).del(owner).await {
            Ok(siblings) => {
                if siblings == Siblings::Recorded {
                    self.recent.mark_fully_recorded(&owner.container_id).await;
                }
                self.after_success(&deadline).await;
                Ok(())
            }
            Err(error) => {
                // A single try does not prolong the outage, so that a server that is only slow gets its full time again.
                if !is_in_outage {
                    self.note_outage(&error).await;
                }
                self.limit_pending(owner);
                Err(error)
            }
        }
    }

    /// Finishes pending releases, now that the store has answered. A failure here does not fail the operation.
    async fn after_success(&self, deadline: &Deadline) {
        self.recent.mark_store_reachable().await;
        let spare = Deadline::after(deadline.left().min(PENDING_RELEASE_TIMEOUT));
        if let Err(error) = self.allocator(&spare).finish_released().await {
            log::warn!("an earlier DEL is still unfinished: {error:#}");
        }
    }

    /// Saves the DELs that follow a failed ADD from listing Leases: a new sandbox has no imported Lease.
    async fn after_failed_allocation(&self, owner: &Owner, error: &anyhow::Error) {
        if let Ok(RecordState::Missing | RecordState::Released(_)) = self.node.load(&owner.key()) {
            self.recent.mark_fully_recorded(&owner.container_id).await;
        }
        self.note_outage(error).await;
        self.limit_pending(owner);
    }

    async fn note_outage(&self, error: &anyhow::Error) {
        if ErrorKind::from_error(error).is_transient() && matches!(self.store, AnyStore::Leases(_))
        {
            self.recent.mark_store_unreachable().await;
        }
    }

    fn limit_pending(&self, owner: &Owner) {
        if let Err(error) = self.node.limit_pending(&owner.key()) {
            log::warn!("{error:#}");
        }
    }
}
