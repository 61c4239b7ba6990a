//! The steps of a migration: hold one IPAM's ADDs, and hand the addresses from one IPAM to the other.

use std::time::Duration;

use addresses::store::Query;
use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client};

use super::export::ExportPlan;
use super::import::{ImportPlan, StaleAddresses};
use super::policy::{self, IpamKind, MigrationState};
use super::snapshot::Snapshot;
use super::whereabouts;
use crate::cluster::credential::PLUGINS_ACCOUNT;
use crate::cluster::leases::LeaseClient;
use crate::cluster::pages;
use crate::report::outcome::Outcome;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Options {
    /// How long to wait, once one API server enforces a hold, for the others and for writes that are under way
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    settle: Duration,
    /// Show what would change
    #[arg(long)]
    pub dry_run: bool,
}

/// A cluster that has both whereabouts' resources and Railyard.
pub struct Migration<'a> {
    lease_client: &'a LeaseClient,
    options: Options,
    /// None if no migration has begun.
    state: Option<MigrationState>,
}

impl<'a> Migration<'a> {
    pub async fn open(lease_client: &'a LeaseClient, options: Options) -> Result<Self> {
        let state = policy::read_state(&lease_client.client).await?;
        ensure!(
            pages::is_served(&lease_client.client, whereabouts::GROUP).await?,
            "this cluster has no resources of {}: apply whereabouts' CRDs, or there is nothing to migrate",
            whereabouts::GROUP
        );
        ensure_is_installed_in(lease_client).await?;
        Ok(Self {
            lease_client,
            options,
            state,
        })
    }

    /// Makes the API server refuse the ADDs of `ipam`, and returns the new state.
    pub async fn hold(&self, ipam: IpamKind) -> Result<MigrationState> {
        let held = MigrationState {
            allocator: ipam.other(),
            is_paused: false,
        };
        if let Some(state) = self.state.filter(|state| *state != held) {
            bail!(
                "{state}: change that with `railyard migrate import` or `railyard migrate export`"
            );
        }
        if self.state.is_none() && ipam == IpamKind::Whereabouts {
            ensure!(
                !Snapshot::read(self.lease_client)
                    .await?
                    .has_whereabouts_addresses(),
                "whereabouts has given out addresses, which Railyard would give out again: to move to Railyard, run \
                 `railyard migrate hold railyard`"
            );
        }
        if !self.options.dry_run {
            policy::set(self.lease_client, held, self.options.settle).await?;
        }
        Ok(held)
    }

    /// Makes a Lease for each of whereabouts' addresses, and lets Railyard allocate.
    pub async fn import(&self, stale: StaleAddresses) -> Result<Vec<Outcome>> {
        let allocator = self
            .state
            .map_or(IpamKind::Whereabouts, |state| state.allocator);
        let transfer = async |snapshot: Snapshot| {
            let plan = ImportPlan::new(&snapshot, allocator, stale);
            if !self.options.dry_run {
                plan.apply(self.lease_client).await?;
            }
            Ok(plan.outcomes)
        };
        self.hand_over(IpamKind::Railyard, transfer).await
    }

    /// Writes the Leases into whereabouts' objects in `namespace`, and lets whereabouts allocate.
    pub async fn export(&self, namespace: Option<&str>) -> Result<Vec<Outcome>> {
        if !self.is_allocator(IpamKind::Whereabouts) {
            ensure_no_device_has_an_address(self.lease_client).await?;
        }
        let transfer = async |snapshot: Snapshot| {
            // Once whereabouts has allocated, the Leases are what is out of date.
            if self.is_allocator(IpamKind::Whereabouts) {
                return Ok(Vec::new());
            }
            let plan = ExportPlan::new(&snapshot, snapshot.whereabouts_namespace(namespace)?);
            if !self.options.dry_run {
                plan.apply(&self.lease_client.client).await?;
            }
            Ok(plan.outcomes)
        };
        self.hand_over(IpamKind::Whereabouts, transfer).await
    }

    fn is_allocator(&self, ipam: IpamKind) -> bool {
        self.state.is_some_and(|state| state.allocator == ipam)
    }

    /// Holds both IPAMs, runs `transfer`, and lets `to` allocate. If `to` is the allocator already, nothing is held.
    async fn hand_over(
        &self,
        to: IpamKind,
        transfer: impl AsyncFn(Snapshot) -> Result<Vec<Outcome>>,
    ) -> Result<Vec<Outcome>> {
        let transferred = async { transfer(Snapshot::read(self.lease_client).await?).await };
        if self.options.dry_run {
            return transferred.await;
        }
        if !self.is_allocator(to) {
            let paused = MigrationState {
                allocator: to.other(),
                is_paused: true,
            };
            policy::set(self.lease_client, paused, self.options.settle).await?;
        }
        let outcomes = transferred
            .await
            .context("the transfer is unfinished, and ADDs may be held: run this command again")?;
        let done = MigrationState {
            allocator: to,
            is_paused: false,
        };
        policy::set(self.lease_client, done, Duration::ZERO).await?;
        Ok(outcomes)
    }
}

/// Holding Railyard does not stop a node from giving a device's address to a pod, since that makes no request.
async fn ensure_no_device_has_an_address(lease_client: &LeaseClient) -> Result<()> {
    let entries = lease_client.list(&Query::All).await?;
    let reserved = entries
        .iter()
        .filter(|entry| entry.stored.lease.device_holder().is_some());
    let count = reserved.count();
    ensure!(
        count == 0,
        "devices keep {count} addresses, which whereabouts would give out again: remove ipam.reserve from the NADs, \
         replace their pods, and wait until `railyard ip list` shows no reserved address"
    );
    Ok(())
}

/// In any other namespace an export would find no Leases, and whereabouts would give their addresses out again.
async fn ensure_is_installed_in(lease_client: &LeaseClient) -> Result<()> {
    let namespace = lease_client.namespace();
    let accounts = Api::<ServiceAccount>::namespaced(lease_client.client.clone(), namespace);
    ensure!(
        accounts.get_opt(PLUGINS_ACCOUNT).await?.is_some(),
        "namespace {namespace} has no service account {PLUGINS_ACCOUNT}: install Railyard first, and pass its \
         namespace, not whereabouts', with -n"
    );
    Ok(())
}

/// Fails on a cluster that has whereabouts, unless the API server keeps the two from allocating at once.
pub async fn ensure_begun(client: &Client) -> Result<()> {
    ensure!(
        !pages::is_served(client, whereabouts::GROUP).await?
            || policy::read_state(client).await?.is_some(),
        "this cluster uses whereabouts, whose addresses would be given out again: run `railyard migrate hold railyard` \
         first, as docs/migrate.md says"
    );
    Ok(())
}
