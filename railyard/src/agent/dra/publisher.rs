//! Keeping the node's ResourceSlices true. The kubelet deletes them when it starts, and 30 s after a driver has gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use model::Failures;
use serde_json::{Value, json};
use topology::Sysfs;

use super::slices::{Pools, Published};
use crate::agent::context::Agent;
use crate::agent::switch_labels::SwitchLabels;
use crate::cluster::nad::dra::{DRIVER, api_resource};
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;
use crate::host::device_holders::Holders;
use crate::resources::offer::Resources;

/// A slice's name, and the digest of its devices.
type SliceSummary = (String, u128);

/// What the pools are made from. The rest, such as a link's speed, is read again once in each interval.
#[derive(PartialEq)]
struct Inputs {
    resources: Arc<Resources>,
    holders: Arc<Holders>,
    switches: Arc<SwitchLabels>,
    is_selected: bool,
}

pub struct SlicePublisher {
    api: Api<DynamicObject>,
    slices: WatchCache<DynamicObject, SliceSummary>,
    /// The slices that there should be, with their inputs and their age.
    wanted: Option<(Vec<SliceSummary>, Inputs, Instant)>,
}

impl SlicePublisher {
    pub fn new(agent: &Agent) -> Self {
        let api = Api::all_with(agent.client.clone(), &api_resource("ResourceSlice"));
        let own = format!("spec.nodeName={},spec.driver={DRIVER}", agent.node_name);
        let keep = |slice: DynamicObject| {
            let spec = &slice.data["spec"];
            Some((slice.name_any(), digest(spec["devices"].clone())))
        };
        Self {
            slices: WatchCache::new(
                api.clone(),
                Config::default().fields(&own).any_semantic(),
                keep,
            ),
            api,
            wanted: None,
        }
    }

    async fn write(&self, agent: &Agent, pool: &str, devices: &[Value]) -> Result<()> {
        let node = &agent.node_name;
        let own_node = agent.shared.own_node.borrow().clone();
        let uid = own_node.and_then(|own| own.uid.clone());
        let uid = uid.with_context(|| format!("there is no Node {node} to own the slices"))?;
        let name = slice_name(pool);
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {
                "name": name,
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true}],
            },
            "spec": {
                "driver": DRIVER,
                "nodeName": node,
                "pool": {"name": pool, "generation": 1, "resourceSliceCount": 1},
                "devices": devices,
            },
        });
        let parameters = PatchParams::apply(DRIVER).force();
        let written = self
            .api
            .patch(&name, &parameters, &Patch::Apply(slice))
            .await;
        written.with_context(|| format!("cannot publish the pool {pool}"))?;
        log::info!("published {} devices as the pool {pool}", devices.len());
        Ok(())
    }

    async fn delete(&self, name: &str) -> Result<()> {
        match self.api.delete(name, &DeleteParams::default()).await {
            Err(kube::Error::Api(answer)) if answer.code == 404 => Ok(()),
            deleted => deleted
                .map(drop)
                .with_context(|| format!("cannot delete the ResourceSlice {name}")),
        }
    }

    async fn publish(&self, agent: &Agent, pools: &Pools, present: &[SliceSummary]) -> Result<()> {
        let mut failures = Failures::default();
        for (name, _) in present {
            if pools.keys().all(|pool| slice_name(pool) != *name) {
                failures.note(self.delete(name).await);
            }
        }
        for (pool, devices) in pools {
            if !present.contains(&summary(pool, devices)) {
                failures.note(self.write(agent, pool, devices).await);
            }
        }
        failures.finish()
    }
}

fn slice_name(pool: &str) -> String {
    format!("railyard-{}", sandbox::hex_digest(&[pool]))
}

fn digest(mut devices: Value) -> u128 {
    devices.sort_all_objects();
    sandbox::digest(&[&devices.to_string()])
}

fn summary(pool: &str, devices: &[Value]) -> SliceSummary {
    (slice_name(pool), digest(devices.into()))
}

impl Task<Agent> for SlicePublisher {
    const NAME: &str = "resource-slices";
    // The scheduler may allocate a sick device until the next run.
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let Some(is_selected) = *agent.shared.uses_dra.borrow() else {
            return Ok(());
        };
        let inputs = Inputs {
            resources: agent.shared.resources(),
            holders: agent.shared.holders(),
            switches: agent.shared.switch_labels.borrow().clone(),
            is_selected,
        };
        let present = self.slices.read(|all| Vec::from_iter(all.cloned())).await?;
        if let Some((wanted, earlier, made)) = &self.wanted
            && *wanted == present
            && *earlier == inputs
            && made.elapsed() < agent.interval
        {
            return Ok(());
        }
        let inventory = agent.shared.inventory.borrow().clone();
        let published = Published {
            node: &agent.node_name,
            resources: &inputs.resources,
            inventory: &inventory,
            holders: &inputs.holders,
            switches: &inputs.switches,
            is_selected,
        };
        let pools = published.pools(&Sysfs::default());
        let mut wanted = Vec::from_iter(pools.iter().map(|(pool, devices)| summary(pool, devices)));
        wanted.sort();
        self.wanted = Some((wanted, inputs, Instant::now()));
        self.publish(agent, &pools, &present).await
    }
}
