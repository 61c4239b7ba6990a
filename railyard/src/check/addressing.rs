//! A network's `ipam` section as the IPAM reads it, and the room in its ranges.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use addresses::config::{
    AddressRequest, Addressing, CompatMode, IpamSection, IpamSettings, NODE_NAME, PfSelector,
    RangeSource,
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
use crate::cluster::range_usage::{RangeUsage, Taken, TakenAddresses};
use crate::report::finding::{Finding, Topic, listed, some_of};

/// How long a store or the API server is waited for.
pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const IPAM: &str = "ipam-whereabouts-rs";
pub const UPSTREAM_IPAM: &str = "whereabouts";

#[derive(Deserialize)]
struct Typed {
    r#type: Option<String>,
}

/// What one network's config tells Railyard's IPAM.
#[derive(Clone)]
pub struct IpamConfig {
    /// Its name in findings.
    pub network: String,
    /// The config's `name`, which its Leases have.
    pub name: String,
    pub settings: IpamSettings,
    pub addressing: Addressing,
    /// How its config may lead to a kubeconfig that is not Railyard's.
    pub foreign_kubeconfig: Option<String>,
}

/// `ipam.type` of one plugin's config.
pub fn ipam_type(config: &Config) -> Result<Option<String>> {
    Ok(config
        .section::<Typed>("ipam", UnknownKeys::Ignore)?
        .and_then(|section| section.r#type))
}

impl IpamConfig {
    /// None if the config has no IPAM, or another's.
    pub fn from_config(network: &str, config: &Config) -> Result<Option<Self>> {
        let name = ipam_type(config)?.filter(|name| name == IPAM || name == UPSTREAM_IPAM);
        name.map(|name| Self::read(network, config, CompatMode::from_plugin_name(&name)))
            .transpose()
    }

    pub fn read(network: &str, config: &Config, compat_mode: CompatMode) -> Result<Self> {
        let section = IpamSection::read(config, compat_mode)?;
        let settings = section.settings(std::env::var_os(NODE_NAME))?;
        let foreign_kubeconfig = section.foreign_kubeconfig();
        let name = config
            .get("name")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned();
        Ok(Self {
            network: network.to_owned(),
            name,
            settings,
            addressing: section.addressing()?,
            foreign_kubeconfig,
        })
    }

    /// What ADD would give a pod under each ToR, as far as the config alone tells; each after its ranges in words.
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
        let result = |pools: Vec<Pool>| {
            let given: Vec<IpAddr> = pools
                .iter()
                .filter_map(|pool| pool.usable.pick(0))
                .collect();
            Ok((
                listed(&pools),
                addressing
                    .plan(pools, &AddressRequest::default(), &ObservedNode::default())?
                    .result(&given)?,
            ))
        };
        choices
            .into_iter()
            .filter(|pools| !pools.is_empty())
            .map(result)
            .collect()
    }

    /// This node as an ADD of `device` would see it.
    pub async fn host_for(&self, device: &DeviceId) -> Result<ObservedNode> {
        let Self {
            settings,
            addressing,
            ..
        } = self;
        let selector = PfSelector {
            device: Some(device.to_string()),
            master: None,
        };
        let mut host = ObservedNode::observe(&settings.node_name, &selector, addressing)?;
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
            excluded,
            free,
            ..
        } = taken_addresses.usage(&self.addressing.space, pool);
        let message = format!(
            "{pool} has {free} of {size} addresses free ({used} used, {excluded} excluded)"
        );
        match free {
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

/// A warning for each network that some of these Leases were taken on. `subject` names it, given the config's name.
pub fn outside_ranges(leases: &[&Lease], subject: impl Fn(&str) -> String) -> Vec<Finding> {
    let mut holders = BTreeMap::<_, Vec<String>>::new();
    for (lease, pod_holder) in leases
        .iter()
        .filter_map(|lease| Some((lease, lease.pod_holder()?)))
    {
        holders
            .entry(pod_holder.owner.network.as_str())
            .or_default()
            .push(format!("{} ({pod_holder})", lease.address_key.address));
    }
    let finding = |(name, holders): (&str, Vec<String>)| {
        Topic::new(subject(name), "holders").warning(
            format!("its pods hold addresses outside its ranges: {}", some_of(holders)),
            "they keep them until they end: replace those pods before anything else gets the addresses",
        )
    };
    holders.into_iter().map(finding).collect()
}

/// A store's Leases, asked for in the plugins' own way.
pub async fn entries_at(location: &Location) -> Result<Vec<LeaseEntry>> {
    // Listing would make a file store's folder.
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

/// What is taken there.
pub async fn taken_addresses_at(location: &Location) -> Result<TakenAddresses> {
    Ok(entries_at(location)
        .await?
        .iter()
        .map(Taken::from)
        .collect())
}
