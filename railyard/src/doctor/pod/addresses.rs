//! An interface's ToR and Leases.

use std::net::IpAddr;

use addresses::deadline::Deadline;
use addresses::lease::{AddressKey, Lease};
use addresses::plan::Pool;
use addresses::protocol::Session;
use addresses::store::{Location, Query};
use anyhow::Result;
use model::Config;

use super::{Interface, REPLACE};
use crate::check::addressing::{IpamConfig, TIMEOUT};
use crate::report::finding::{Finding, listed};

/// Where an attachment's Leases are, and for which node they were taken.
struct Tenancy<'a> {
    store: &'a Location,
    space: &'a str,
    node: &'a str,
}

impl Interface<'_> {
    /// Also returns the gateways that its ranges name.
    pub async fn check_addresses(&self) -> (Vec<Finding>, Vec<IpAddr>) {
        let (ipam, mut findings, mut pools) = (self.ipam(), Vec::new(), Vec::new());
        if let (Some(ipam), Some(device)) = (&ipam, self.device()) {
            let chosen = ipam
                .host_for(&device)
                .await
                .and_then(|host| ipam.addressing.pools(&host));
            match chosen {
                Ok(chosen) => pools = chosen,
                Err(error) => findings.push(
                    self.topic("tor")
                        .warning(error, "correct it before the next pod starts"),
                ),
            }
            findings.extend(pools.iter().map(|pool| self.check_pool(pool)));
        }
        let topic = self.topic("lease");
        match self.tenancy(ipam.as_ref()) {
            Some(tenancy) => findings.extend(
                self.check_leases(&tenancy, &pools)
                    .await
                    .unwrap_or_else(|error| {
                        vec![topic.fault(
                            error,
                            "run `railyard doctor` to check the node's credential",
                        )]
                    }),
            ),
            None => findings.push(topic.note(
                format!(
                    "its addresses ({}) are not from Railyard's IPAM",
                    listed(&self.addresses)
                ),
                "ask the IPAM that gave them",
            )),
        }
        (
            findings,
            pools.iter().filter_map(|pool| pool.gateway).collect(),
        )
    }

    /// The config that ADD was given.
    pub fn ipam(&self) -> Option<IpamConfig> {
        let saved = &self.attachment.journal.as_ref()?.ipam.as_ref()?.config;
        IpamConfig::from_config(
            self.attachment.owner.network.as_str(),
            &Config::parse(saved.as_bytes(), "the journal").ok()?,
        )
        .ok()?
    }

    fn tenancy<'a>(&'a self, ipam: Option<&'a IpamConfig>) -> Option<Tenancy<'a>> {
        let recorded = self.attachment.record.as_ref().and_then(|(store, record)| {
            Some(Tenancy {
                store,
                space: &record.reservations.first()?.address_key.space,
                node: &record.pod_holder.node,
            })
        });
        recorded.or(ipam.map(
            |IpamConfig {
                 settings,
                 addressing,
                 ..
             }| Tenancy {
                store: &settings.store,
                space: &addressing.space,
                node: &settings.node_name,
            },
        ))
    }

    fn check_pool(&self, pool: &Pool) -> Finding {
        let topic = self.topic("tor");
        match self
            .addresses
            .iter()
            .find(|&&address| pool.subnet.contains(address))
        {
            Some(address) => topic.ok(format!("{address} is in {pool}")),
            None => topic.fault(
                format!(
                    "its PF has {pool}, and none of its addresses ({}) is in that",
                    listed(&self.addresses)
                ),
                format!("if the PF's address and cable are right, {REPLACE}"),
            ),
        }
    }

    async fn check_leases(&self, tenancy: &Tenancy<'_>, pools: &[Pool]) -> Result<Vec<Finding>> {
        let (topic, owner) = (self.topic("lease"), &self.attachment.owner);
        let session = Session {
            store: &tenancy.store.open(),
            retry_policy: &Deadline::after(TIMEOUT),
        };
        let is_own = |lease: &Lease| lease.is_held_by(owner, tenancy.node);
        let reservations = || {
            self.attachment
                .record
                .iter()
                .flat_map(|(_, record)| &record.reservations)
        };
        let mut findings = Vec::new();
        for &address in &self.addresses {
            let address_key = AddressKey::new(tenancy.space, address);
            let is_managed = reservations().any(|claim| claim.address_key == address_key)
                || pools.iter().any(|pool| pool.usable.contains(address));
            findings.push(match session.get(&address_key).await?.map(|stored| stored.lease) {
                Some(lease) if is_own(&lease) => topic.ok(format!("{} is held by {}", address_key.name(), lease.holder)),
                Some(lease) if lease.expires.is_none() => topic.fault(
                    format!("{address} is held by {}, so it may be in use twice", lease.holder),
                    lease.pod_holder().map_or("delete this pod at once".into(), |newer| {
                        format!("delete the pod of {newer} at once, which got the address later")
                    }),
                ),
                _ if is_managed => topic.fault(
                    format!("{address} has no Lease, so another pod may get it"),
                    "run `railyard sweep` on this node, which makes a vanished Lease again, or delete the pod",
                ),
                _ => topic.note(format!("{address} is in no range, and has no Lease"), "keep it unique by other means"),
            });
        }
        for stored in session.list(&Query::Owner(owner.clone())).await? {
            let address = stored.lease.address_key.address;
            if is_own(&stored.lease) && !self.addresses.contains(&address) {
                findings.push(topic.fault(
                    format!("it holds {address}, which is no longer on the link"),
                    REPLACE,
                ));
            }
        }
        Ok(findings)
    }
}
