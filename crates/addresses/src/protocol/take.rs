//! Taking addresses for an attachment or a device, and keeping its record true meanwhile.

use std::net::IpAddr;
use std::slice;

use anyhow::Result;
use model::ErrorKind;

use super::Allocator;
use super::holder_record::HolderRecord;
use super::search::{Effort, take_any};
use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Lease, Revision};
use crate::node::{AttachmentRecord, DeviceRecord, DeviceState, NodeState, RecordState};
use crate::plan::Want;
use crate::store::Store;

/// One ADD, under the lock of its `record`.
pub(super) struct RunningAdd<'a, S, P, N, R> {
    pub allocator: &'a Allocator<'a, S, P, N>,
    pub record: &'a mut R,
    /// The node's attachments. Their addresses are in use even if the store has lost their Leases.
    neighbours: Vec<AttachmentRecord>,
    /// The node's devices, which may give their addresses to a pod without asking the store.
    devices: Vec<DeviceRecord>,
}

impl<'a, S: Store, P: RetryPolicy, N: NodeState, R: HolderRecord> RunningAdd<'a, S, P, N, R> {
    pub fn start(allocator: &'a Allocator<'a, S, P, N>, record: &'a mut R) -> Result<Self> {
        let identity = allocator.node.identity();
        let mut devices = allocator.node.devices()?;
        devices.retain(|other| other.holder.boot_id == identity.boot_id);
        Ok(Self {
            allocator,
            record,
            neighbours: allocator.node.attached()?,
            devices,
        })
    }

    /// Takes an address for each want. The caller saves the record.
    pub async fn take_all(
        &mut self,
        space: &str,
        wants: &[Want],
        effort: Effort,
    ) -> Result<Vec<IpAddr>> {
        let mut given = Vec::new();
        for Want { pool, requested } in wants {
            given.push(match *requested {
                Some(address) => {
                    self.take_requested(&AddressKey::new(space, address))
                        .await?
                }
                None => take_any(self, space, pool, &given, effort).await?,
            });
        }
        Ok(given)
    }

    async fn take_requested(&mut self, address_key: &AddressKey) -> Result<IpAddr> {
        let mut has_swept = false;
        let taken = |lease: Lease| {
            Err(ErrorKind::AddressTaken.error(format_args!(
                "the requested address {} is held by {}: request another, or free that one",
                lease.address_key.address, lease.holder
            )))
        };
        while !self.take(address_key).await? {
            if let Some(lease) = self.neighbour_leases(|other| other == address_key)?.pop() {
                return taken(lease);
            }
            let Some(stored) = self.allocator.session.get(address_key).await? else {
                continue;
            };
            if self.is_own(&stored.lease) {
                if self.recover(address_key).await? {
                    break;
                }
            } else if !has_swept && self.allocator.sweep_among(slice::from_ref(&stored)).await? {
                has_swept = true;
            } else {
                return taken(stored.lease);
            }
        }
        Ok(address_key.address)
    }

    pub fn is_own(&self, lease: &Lease) -> bool {
        self.record.holds(self.allocator.node.identity(), lease)
    }

    /// The Leases that live neighbours and other devices should have, by their records, among the addresses that are
    /// `wanted`.
    pub fn neighbour_leases(&self, wanted: impl Fn(&AddressKey) -> bool) -> Result<Vec<Lease>> {
        let node = self.allocator.node;
        let is_wanted = |key: &AddressKey| wanted(key) && !self.record.has_given(key);
        let mut leases = Vec::new();
        for neighbour in &self.neighbours {
            if neighbour
                .given()
                .any(|key| is_wanted(key) && !self.is_own(&neighbour.lease(key)))
                && let Ok(RecordState::Attached(record)) =
                    node.load(&neighbour.pod_holder.owner.key())
                && self.allocator.may_be_alive(&record.pod_holder)?
            {
                leases.extend(record.given().map(|key| record.lease(key)));
            }
        }
        for device in &self.devices {
            if device
                .held()
                .any(|key| is_wanted(key) && !self.is_own(&device.lease(key)))
                && let Ok(DeviceState::Recorded(record)) = node.load_device(&device.holder.device)
            {
                leases.extend(record.held().map(|key| record.lease(key)));
            }
        }
        leases.retain(|lease| is_wanted(&lease.address_key));
        Ok(leases)
    }

    /// Takes over a Lease of this holder's that its record does not know.
    pub async fn recover(&mut self, address_key: &AddressKey) -> Result<bool> {
        // An earlier ADD may have given the address to the pod, so a failure from here on must not free it.
        if !self.record.is_reserved(address_key) {
            self.record.keep_on_failure();
        }
        self.record.note(address_key, None);
        self.take(address_key).await
    }

    /// Creates the address's Lease, or adopts this holder's own. Returns false if another holder has the address.
    pub async fn take(&mut self, address_key: &AddressKey) -> Result<bool> {
        if !self
            .neighbour_leases(|other| other == address_key)?
            .is_empty()
        {
            return Ok(false);
        }
        let mut is_in_doubt = self.record.is_reserved(address_key);
        if !is_in_doubt {
            self.record.note(address_key, None);
        }
        let outcome = self.save_and_write(address_key, &mut is_in_doubt).await;
        match &outcome {
            Ok(Some(revision)) => self.record.note(address_key, Some(revision.clone())),
            // A create that is still on its way may land once the other holder has left, so DEL must look again.
            Ok(None) if is_in_doubt => self.record.note(address_key, None),
            Err(_) if is_in_doubt => {}
            Ok(None) | Err(_) => self.record.remove(address_key),
        }
        Ok(outcome?.is_some())
    }

    async fn save_and_write(
        &self,
        address_key: &AddressKey,
        is_in_doubt: &mut bool,
    ) -> Result<Option<Revision>> {
        self.record.save(self.allocator.node)?;
        let session = &self.allocator.session;
        let lease = self.record.lease(address_key);
        loop {
            // Unless an earlier write is in doubt, a conflict is another holder's Lease, and is not worth a request.
            let existing = if *is_in_doubt {
                session.get(address_key).await?
            } else {
                None
            };
            let written = match existing {
                None => session.create_noting_doubt(&lease, is_in_doubt).await?,
                Some(stored)
                    if stored.lease.pending_exclusion.is_some()
                        && !self.record.has_given(address_key) =>
                {
                    return Ok(None);
                }
                Some(stored) if self.is_own(&stored.lease) => {
                    let adopted = Lease {
                        holder: lease.holder.clone(),
                        ..stored.lease.adopted()
                    };
                    session.replace(&adopted, &stored.revision).await?
                }
                Some(_) => return Ok(None),
            };
            if written.is_some() || !*is_in_doubt {
                return Ok(written);
            }
        }
    }
}
