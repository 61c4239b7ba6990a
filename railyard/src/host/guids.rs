//! Withholding VFs that have another function's node GUID. On Ethernet such twins also have one MAC.

use std::collections::HashMap;

use netlink::Guid;
use topology::DeviceId;
use vf::{HostDevices, JournalKey, JournalStore, Role};

use super::health::Flaw;
use super::inventory::{Kind, Survey};
use super::nics::GuidHolder;

/// A twin that a pod has already is left to that pod. Its GUID is known from its journal.
pub fn flag_shared(survey: &mut Survey, node: &HostDevices, journal_store: &JournalStore) {
    let mut holders: HashMap<Guid, Vec<DeviceId>> = HashMap::new();
    for function in survey
        .functions
        .values_mut()
        .filter(|function| function.flaws.first() != Some(&Flaw::Gone))
    {
        if function.guid.is_none() && function.has_rdma {
            let holder = |role| {
                GuidHolder::in_pod(
                    node,
                    journal_store,
                    &JournalKey {
                        role,
                        device: function.id.clone(),
                    },
                )
                .ok()?
            };
            function.guid = [Role::Function, Role::RdmaOnly]
                .into_iter()
                .find_map(holder)
                .map(|holder| holder.guid);
        }
        if let Some(guid) = function.guid.filter(|guid| !guid.is_blank()) {
            holders.entry(guid).or_default().push(function.id.clone());
        }
    }
    for function in survey
        .functions
        .values_mut()
        .filter(|function| function.kind == Kind::Vf && !function.is_hidden)
    {
        let mut sharing = function
            .guid
            .and_then(|guid| holders.get(&guid))
            .into_iter()
            .flatten();
        function.flaws.extend(
            sharing
                .find(|id| **id != function.id)
                .cloned()
                .map(Flaw::SharedGuid),
        );
    }
}
