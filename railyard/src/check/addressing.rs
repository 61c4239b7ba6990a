//! A network's `ipam` section as the IPAM reads it, and the usage of the section's ranges.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use addresses::config::{
    AddressRequest, Addressing, CompatMode, IpamSection, IpamSettings, NODE_NAME, PfSelector,
    RangeSource, Reserve,
};
use addresses::deadline::Deadline;
use addresses::lease::Lease;
use addresses::node::{Identity, LabelCache};
use addresses::plan::{ObservedNode, Pool};
use addresses::protocol::Session;
use addresses::store::{ApiServer, Location, Query};
use anyhow::Result;
use model::{Config, NetworkResult, UnknownKeys};
use serde::Deserialize;
use serde_json::Value;
use topology::DeviceId;

use crate::cluster::leases::LeaseEntry;
use crate::cluster::range_usage::{RangeUsage, TakenAddresses};
use crate::report::finding::{Finding, Topic, listed, some_of};

/// How long a store or the API server is waited for.
pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const IPAM: &str = "ipam-whereabouts-rs";
pub const UPSTREAM_IPAM: &str = "whereabouts";

#[derive(Deserialize)]
struct IpamType {
    r#type: Option<String>,
}

/// What one network's config tells Railyard's IPAM.
#[derive(Clone)]
pub struct IpamConfig {
    /// The network's name in findings.
    pub network: String,
    /// The config's `name`, which the network's Leases carry.
    pub name: String,
    /// The resource that the network's NAD names, if any.
    pub resource: Option<String>,
    pub settings: IpamSettings,
    pub addressing: Addressing,
    /// How the config may lead to a kubeconfig that is not Railyard's.
    pub foreign_kubeconfig: Option<String>,
}

impl IpamConfig {
    /// None if the config has no IPAM, or another's.
    pub fn from_config(network: &str, config: &Config) -> Result<Option<Self>> {
        let plugin = ipam_type(config)?;
        let Some(plugin @ (IPAM | UPSTREAM_IPAM)) = plugin.as_deref() else {
            return Ok(None);
        };
        let section = IpamSection::read(config, CompatMode::from_plugin_name(plugin))?;
        let settings = section.settings(std::env::var_os(NODE_NAME))?;
        let foreign_kubeconfig = section.foreign_kubeconfig();
        let name = config
            .get("name")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned();
        Ok(Some(Self {
            network: network.to_owned(),
            name,
            resource: None,
            settings,
            addressing: section.addressing()?,
            foreign_kubeconfig,
        }))
    }

    /// What ADD would give a pod under each ToR, as far as the config alone tells.
    /// Each result comes with a description of its ranges.
    pub fn sample_results(&self) -> Result<Vec<(String, NetworkResult)>> {
        let addressing = &self.addressing;
        let choices: Vec<Vec<Pool>> = match &addressing.source {
            RangeSource::Ranges(_) => vec![addressing.pools(&ObservedNode::default())?],
            RangeSource::Tors(tors) => tors
                .iter()
                .map(|tor| addressing.pools_of(tor, &[]))
                .collect(),
            RangeSource::PfSubnets(_) => Vec::new(),
        };
        let mut results = Vec::new();
        for pools in choices {
            if pools.is_empty() {
                continue;
            }
            let ranges = listed(&pools);
            let given: Vec<IpAddr> = pools
                .iter()
                .filter_map(|pool| pool.usable.pick(0))
                .collect();
            let plan =
                addressing.plan(pools, &AddressRequest::default(), &ObservedNode::default())?;
            results.push((ranges, plan.result(&given)?));
        }
        Ok(results)
    }

    /// This node as an ADD of `device` would see it.
    pub async fn host_for(&self, device: &DeviceId) -> Result<ObservedNode> {
        let settings = &self.settings;
        let addressing = &self.addressing;
        let selector = PfSelector {
            device: Some(device.to_string()),
            ..Default::default()
        };
        let mut host = ObservedNode::observe(settings, &selector, addressing)?;
        if addressing.needs_labels(&host) {
            let identity = Identity::for_this_machine(settings.node_name.clone())?;
            let cache = LabelCache::new(
                &settings.data_dir,
                &identity,
                ApiServer::from_kubeconfig(&settings.kubeconfig),
            );
            host.labels = cache
                .refresh(cache.fresh().as_ref(), &Deadline::after(TIMEOUT))
                .await?;
        }
        Ok(host)
    }

    /// Says how many of a pool's addresses are left.
    pub fn usage(&self, topic: &Topic, pool: &Pool, taken_addresses: &TakenAddresses) -> Finding {
        let RangeUsage {
            size,
            used,
            reserved,
            excluded,
            free,
            ..
        } = taken_addresses.usage(&self.addressing.space, pool);
        let message = format!(
            "{pool} has {free} of {size} addresses free ({used} used, {excluded} excluded)"
        );
        match free {
            // A range whose devices have their addresses needs no free one, and `capacity` says whether all can.
            _ if reserved > 0 && self.addressing.reserve == Reserve::Device => topic.ok(message),
            0 => topic.fault(
                message,
                "widen the range, or end some pods: `railyard ip list` shows the holders",
            ),
            _ if free <= size / 10 => {
                topic.warning(message, "widen the range before the next large job")
            }
            _ => topic.ok(message),
        }
    }
}

/// `ipam.type` of one plugin's config.
pub fn ipam_type(config: &Config) -> Result<Option<String>> {
    Ok(config
        .section::<IpamType>("ipam", UnknownKeys::Ignore)?
        .and_then(|section| section.r#type))
}

/// A warning for each network that some of these Leases were taken on. `subject` names the network, given the config's name.
pub fn outside_ranges(leases: &[&Lease], subject: impl Fn(&str) -> String) -> Vec<Finding> {
    let mut holders = BTreeMap::<_, Vec<String>>::new();
    for lease in leases {
        if let Some(holder) = lease.user() {
            let described = format!("{} ({holder})", lease.address_key.address);
            holders
                .entry(holder.owner.network.as_str())
                .or_default()
                .push(described);
        }
    }
    let remedy =
        "they keep them until they end: replace those pods before anything else gets the addresses";
    let mut findings = Vec::new();
    for (name, holders) in holders {
        let message = format!(
            "its pods hold addresses outside its ranges: {}",
            some_of(holders)
        );
        findings.push(Topic::new(subject(name), "holders").warning(message, remedy));
    }
    findings
}

/// A store's Leases, asked for in the plugins' own way.
pub async fn entries_at(location: &Location) -> Result<Vec<LeaseEntry>> {
    // Listing would make a file store's directory.
    if matches!(location, Location::Directory(directory) if !directory.exists()) {
        return Ok(Vec::new());
    }
    let listed = Session {
        store: &location.open(),
        retry_policy: &Deadline::after(TIMEOUT),
    }
    .list(&Query::All)
    .await?;
    Ok(listed
        .into_iter()
        .map(|stored| LeaseEntry {
            stored,
            orphaned_since: None,
        })
        .collect())
}
