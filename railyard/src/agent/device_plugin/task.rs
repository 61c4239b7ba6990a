//! Finding this node's resources, and offering each to the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use model::Failures;
use netlink::{LinkChange, Rdma, RdmaMode};
use vf::HostDevices;

use super::socket::{GrpcServer, ResourceSocket};
use crate::agent::context::Agent;
use crate::agent::dra::NodeSelector;
use crate::cluster::runner::Task;
use crate::host::device_holders::{self, Holders};
use crate::host::hca::Hcas;
use crate::host::health::UnhealthyReason;
use crate::host::inventory::{self, Inventory};
use crate::host::{attachments, guids};
use crate::report::samples::MetricLabels;
use crate::resources::config::ResourceName;
use crate::resources::offer::{self, Resource, Resources};
use crate::resources::source::ConfigSource;
use crate::resources::withheld::Withheld;
use crate::resources::{Options, whole_nics};

const CANNOT_ASK: &str =
    "cannot ask the kubelet which pod has which device (is the chart's kubeletRoot right?)";

pub struct DevicePluginTask {
    options: Options,
    source: ConfigSource,
    dra: Option<NodeSelector>,
    inventory: Arc<Inventory>,
    /// The shared HCAs' links that have been set up. A link is set up only once, so that an operator can take it down.
    raised: BTreeSet<u32>,
    /// Set once loading the module `rdma_ucm` has failed, so that not every run tries again.
    lacks_rdma_ucm: bool,
    server: GrpcServer,
    sockets: BTreeMap<ResourceName, ResourceSocket>,
}

impl DevicePluginTask {
    pub fn new(
        agent: &Agent,
        options: Options,
        dra: Option<NodeSelector>,
        server: GrpcServer,
    ) -> Self {
        Self {
            source: ConfigSource::new(options.device_config.clone(), &agent.node.data_dir),
            dra,
            inventory: Arc::default(),
            raised: BTreeSet::new(),
            lacks_rdma_ucm: false,
            server,
            sockets: BTreeMap::new(),
            options,
        }
    }

    async fn find(&mut self, agent: &Agent, failures: &mut Failures) -> Result<Resources> {
        let Some(config) = self.source.config() else {
            return Ok(Resources::new());
        };
        // Without the ToRs a VF would first be offered under another name.
        let tors = agent.shared.tors.borrow().clone();
        ensure!(
            tors.is_some() || !config.needs_tors(),
            "the config names ToRs, and the cluster's networks have not been read yet"
        );
        let asked = device_holders::all(&self.options.kubelet_dir, &agent.node.data_dir)
            .await
            .map(|now| agent.shared.holders.send_replace(Arc::new(now)));
        let node = HostDevices::open()?;
        let mut inventory = inventory::refresh(&self.inventory, &node, &tors.unwrap_or_default())?;
        guids::flag_shared(
            &mut inventory,
            &node,
            &attachments::journal_store(&agent.node),
        );
        let mut hcas = if config.shared.is_empty() {
            Hcas::default()
        } else {
            Hcas::observe(&node)?
        };
        Withheld::read(&agent.node.data_dir).flag(&mut inventory, &mut hcas);
        self.inventory = Arc::new(inventory);
        agent
            .shared
            .inventory
            .send_replace(Arc::clone(&self.inventory));
        // Until the kubelet has answered, the slices would list the devices of the device plugin's pods.
        if asked.is_ok() {
            agent.shared.uses_dra.send_replace(self.uses_dra(agent));
        }
        let mut found = offer::resources(config, &self.inventory, &hcas, &agent.shared.holders());
        whole_nics::withhold_needed(&mut found, &self.inventory, &node, &agent.node.data_dir)?;
        if !found.is_empty() {
            failures.note(asked.context(CANNOT_ASK));
            self.load_connection_manager(&node);
        }
        if hcas.mode == Some(RdmaMode::Shared) {
            self.raise_links(&node, &hcas, &found);
        }
        Ok(found)
    }

    /// None until the Node's labels are known, if they decide.
    fn uses_dra(&self, agent: &Agent) -> Option<bool> {
        let own_node = agent.shared.own_node.borrow();
        let labels = own_node.as_ref().map(|own| &own.labels);
        self.dra
            .as_ref()
            .map_or(Some(false), |selector| selector.selects(labels))
    }

    /// A container gets `/dev/infiniband/rdma_cm` only if the file exists when the pod is admitted.
    fn load_connection_manager(&mut self, node: &HostDevices) {
        if self.lacks_rdma_ucm || node.sysfs.rdma_cm_file().is_some() {
            return;
        }
        if let Some(Err(error)) = node.host.rdma.as_ref().map(Rdma::load_connection_manager) {
            log::warn!("{error:#}, so pods get no /dev/infiniband/rdma_cm");
            self.lacks_rdma_ucm = true;
        }
    }

    /// Upstream's plugin sets these links up, so a node that migrates from it may have nothing else that does.
    fn raise_links(&mut self, node: &HostDevices, hcas: &Hcas, resources: &Resources) {
        let shared = hcas.all.iter().filter(|hca| {
            resources
                .values()
                .any(|resource| resource.hcas.contains(&hca.name))
        });
        for link in shared
            .flat_map(|hca| &hca.links)
            .filter(|link| self.raised.insert(link.index) && !link.is_up)
        {
            match node.host.netlink.change_link(link.index, LinkChange::Up) {
                Ok(()) => log::info!("set {} up, since pods share its HCA", link.name),
                Err(error) => log::warn!("cannot set {} up: {error:#}", link.name),
            }
        }
    }

    fn report(agent: &Agent, now: &Resources) {
        let before = agent.shared.resources();
        let counts = &agent.metrics.resource_devices;
        for (name, resource) in now {
            let healthy = resource.healthy();
            let all = resource.devices.len();
            for (health, count) in [("healthy", healthy), ("unhealthy", all - healthy)] {
                counts
                    .get_or_create(&series(name, health))
                    .set(count.try_into().unwrap_or(i64::MAX));
            }
            let summary = |resource: &Resource| (resource.devices.len(), resource.problems());
            if before.get(name).map(summary) != Some(summary(resource)) {
                log::info!("{name}: {healthy} of {all} healthy");
                for problem in resource.problems() {
                    log::warn!("{name}: {problem}");
                }
            }
        }
        for name in before.keys().filter(|name| !now.contains_key(name)) {
            log::info!("{name} is no longer offered");
            for health in ["healthy", "unhealthy"] {
                counts.remove(&series(name, health));
            }
        }
    }

    async fn publish(&mut self, agent: &Agent, failures: &mut Failures) {
        let resources = agent.shared.resources();
        let holders = agent.shared.holders();
        let Some(uses_dra) = self.uses_dra(agent) else {
            return;
        };
        self.sockets
            .retain(|name, socket| resources.contains_key(name) || socket.withdraw());
        for (name, resource) in resources.iter() {
            let socket = self
                .sockets
                .entry(name.clone())
                .or_insert_with(|| self.server.socket(name.clone()));
            let offered = beside_dra(name, resource, &holders, uses_dra);
            failures.note(socket.offer(offered, &self.server).await);
            let held = holders
                .iter()
                .filter(|(_, holder)| holder.resource == name.as_str() && holder.claim.is_none());
            failures.note(socket.plugin.refresh_cdi_specs(held.map(|(id, _)| id)));
        }
    }
}

/// What the device plugin may offer of a resource. On a node that uses DRA it keeps only what its pods still have,
/// because the kubelet asks the plugin before it restarts their containers.
fn beside_dra(
    name: &ResourceName,
    resource: &Resource,
    holders: &Holders,
    uses_dra: bool,
) -> Resource {
    let mut offered = resource.clone();
    offered.devices.retain_mut(|device| {
        let holder = holders.get(&device.id);
        let is_claimed = holder.is_some_and(|holder| holder.claim.is_some());
        if uses_dra || is_claimed {
            device.unhealthy_reason = Some(UnhealthyReason::ServedByDra);
        }
        !uses_dra || holder.is_some_and(|holder| !is_claimed && holder.resource == name.as_str())
    });
    offered
}

fn series(name: &ResourceName, health: &str) -> MetricLabels<2> {
    [
        ("resource", name.to_string()),
        ("health", health.to_owned()),
    ]
}

impl Task<Agent> for DevicePluginTask {
    const NAME: &str = "device-plugin";
    // Pods are refused between the kubelet's restart and the next run.
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        if *agent.shared.is_preparing.borrow() {
            return Ok(());
        }
        let mut failures = Failures::default();
        failures.note(self.source.reload());
        let found = self.find(agent, &mut failures).await;
        if let Some(found) = failures.note(found) {
            Self::report(agent, &found);
            agent.shared.resources.send_replace(Some(Arc::new(found)));
        }
        // Even if the node could not be read, a new kubelet must learn of what was last found.
        self.publish(agent, &mut failures).await;
        failures.finish()
    }

    async fn finish(&mut self) {
        self.server.finish_allocations().await;
    }
}
