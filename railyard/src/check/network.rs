//! Judging one network with the plugins' own parsers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use model::{ErrorKind, NetworkResult, Version};
use serde_json::Value;

use super::addressing::{IPAM, IpamConfig, UPSTREAM_IPAM, ipam_type};
use super::chain::{self, ChainEntry, PluginConfig};
use super::file::{self, Document};
use super::node_file;
use super::plugin::Plugin;
use crate::cluster::nad::{Nad, RESOURCE_ANNOTATION};
use crate::cluster::range_usage::TakenAddresses;
use crate::report::finding::{Finding, Topic, listed};

const CORRECT_IT: &str = "correct the config: as it is, no pod can attach to this network";
/// The edits that a slip of the fingers makes.
const SLIP: usize = 2;

/// What was made of some networks.
#[derive(Default)]
pub struct Review {
    pub findings: Vec<Finding>,
    /// The sections of Railyard's IPAM that are right.
    pub ipams: Vec<IpamConfig>,
    /// Whether a `type` that is nearly one of Railyard's is a fault, as where a pod of that network does not start.
    pub is_strict: bool,
}

impl Review {
    pub fn add_file(&mut self, name: &str, bytes: &[u8]) {
        if let Some(findings) =
            file::lone_object(bytes).and_then(|object| node_file::check(name, &object))
        {
            return self.findings.extend(findings);
        }
        let topic = Topic::new(name, "syntax");
        match file::parse(bytes) {
            Ok(documents) if documents.is_empty() => self.findings.push(topic.fault(
                "it holds no network",
                "name a conflist, a single config or a NetworkAttachmentDefinition",
            )),
            Ok(documents) => {
                for document in documents {
                    match document {
                        Document::Nad(nad) => self.add_nad(&nad),
                        Document::Config(config) => {
                            let label = config["name"].as_str().unwrap_or("(no name)").to_owned();
                            self.add_config(label, &config, None);
                        }
                    }
                }
            }
            Err(error) => self
                .findings
                .push(topic.fault(error, "correct it, and save it as plain UTF-8")),
        }
    }

    pub fn add_nad(&mut self, nad: &Nad) {
        let topic = Topic::new(nad.full_name(), "config");
        match nad.config() {
            Ok(Some(config)) => self.add_config(nad.full_name(), &config, Some(nad)),
            Ok(None) => self.findings.push(topic.warning(
                "spec.config is empty, so Multus looks for a file of that network on each node",
                "add spec.config, or check that file",
            )),
            Err(error) => self.findings.push(topic.fault(error, CORRECT_IT)),
        }
    }

    fn add_config(&mut self, label: String, config: &Value, nad: Option<&Nad>) {
        let topic = Topic::new(&label, "config");
        let entries = match chain::entries(config, nad) {
            Ok(entries) => entries,
            Err(error) => return self.findings.push(topic.fault(error, CORRECT_IT)),
        };
        let lacks_resource = nad.is_some_and(|nad| nad.resource.is_none());
        let mut network = Network {
            topic,
            label,
            lacks_resource,
            results: Vec::new(),
            review: self,
        };
        for (position, entry) in entries.iter().enumerate() {
            if let Err(error) = network.check(position, entry) {
                network.review.findings.push(
                    network
                        .topic
                        .fault(format!("{}{error:#}", entry.place), CORRECT_IT),
                );
            }
        }
    }
}

struct Network<'a> {
    topic: Topic,
    label: String,
    lacks_resource: bool,
    /// What the chain so far would return, under each ToR; none if that cannot be told.
    results: Vec<NetworkResult>,
    review: &'a mut Review,
}

impl Network<'_> {
    fn warn(&mut self, entry: &ChainEntry, message: String, remedy: impl std::fmt::Display) {
        self.review.findings.push(
            self.topic
                .warning(format!("{}{message}", entry.place), remedy),
        );
    }

    /// For a parser's message, which ends in its remedy.
    fn warn_of(&mut self, entry: &ChainEntry, mistake: &str) {
        let (message, remedy) = mistake.rsplit_once(": ").unwrap_or((mistake, "correct it"));
        self.warn(entry, message.to_owned(), remedy);
    }

    fn check(&mut self, position: usize, entry: &ChainEntry) -> Result<()> {
        let parsed = entry
            .parsed
            .as_ref()
            .map_err(|error| anyhow::anyhow!("{error:#}"))?;
        if position == 0 && parsed.version < Version::V0_3_0 {
            let message = format!(
                "cniVersion is {} or missing, whose results name no interface",
                parsed.version
            );
            self.review
                .findings
                .push(self.topic.warning(message, "use 0.3.1 or later"));
        }
        let name = &parsed.plugin;
        let mut checked = Vec::new();
        match Plugin::named(name) {
            Some(plugin) => {
                self.check_keys(plugin, entry);
                self.check_plugin(plugin, position, entry, parsed)?;
                checked.push(name.clone());
            }
            None => {
                // Only these two are known to leave the addresses and routes as they are.
                self.results
                    .retain(|_| ["tuning", "bandwidth"].contains(&name.as_str()));
                self.pass_over(entry, "type", name, Plugin::all_names());
            }
        }
        checked.extend(self.check_ipam(entry, parsed)?);
        if !checked.is_empty() {
            self.review.findings.push(self.topic.ok(format!(
                "{}accepted by {}",
                entry.place,
                listed(checked)
            )));
        }
        Ok(())
    }

    fn check_plugin(
        &mut self,
        plugin: Plugin,
        position: usize,
        entry: &ChainEntry,
        parsed: &PluginConfig,
    ) -> Result<()> {
        let name = &parsed.plugin;
        ensure!(
            position > 0 || !Plugin::is_chained(name),
            "{name} comes first: list it in a conflist's plugins, after the plugin that makes the interface"
        );
        // What a pod has yet to bring, such as ib-kubernetes's word, is no fault of the config.
        let is_to_come = |error: &anyhow::Error| ErrorKind::from_error(error).is_transient();
        for warning in plugin.validate(parsed).or_else(|error| {
            if is_to_come(&error) {
                Ok(Vec::new())
            } else {
                Err(error)
            }
        })? {
            self.warn_of(entry, &warning);
        }
        if plugin == Plugin::Routes {
            let config = cni_sbr::parse_config(name, &parsed.config)?;
            for result in &self.results {
                routing::dry_run(config.clone(), result)?;
            }
        }
        ensure!(
            Plugin::is_chained(name)
                || !self.lacks_resource
                || parsed.config.get("deviceID").is_some_and(|id| id != ""),
            "{name} would get no deviceID: give the NAD the annotation {RESOURCE_ANNOTATION}"
        );
        if plugin == Plugin::Device && !Plugin::is_chained(name) {
            let ipam = cni::read_ipam_type(&parsed.config)?;
            let is_dhcp = ipam.as_deref() == Some("dhcp");
            ensure!(
                name != "ib-sriov" || !is_dhcp,
                "ipam.type is \"dhcp\", which does not work over IPoIB: use {IPAM}"
            );
            self.results = Vec::from_iter(ipam.is_none().then(NetworkResult::default));
        } else if parsed
            .config
            .get("ipam")
            .is_some_and(|ipam| ipam.as_object().is_none_or(|keys| !keys.is_empty()))
        {
            self.warn(
                entry,
                format!("{name} calls no IPAM"),
                "move ipam to the plugin that makes the interface",
            );
        }
        Ok(())
    }

    /// Runtimes add keys, so a plugin refuses only one that was surely meant for it. Only here are the others seen.
    fn check_keys(&mut self, plugin: Plugin, entry: &ChainEntry) {
        let known = plugin.keys();
        for key in entry
            .keys
            .iter()
            .filter(|key| !known.iter().any(|known| known.eq_ignore_ascii_case(key)))
        {
            let known: Vec<&str> = known.iter().map(String::as_str).collect();
            let remedy = match model::key_meant(key, &known)
                .or_else(|| nearest(key, known.iter().copied()))
            {
                _ if node_file::is_ipam_key(key) && plugin == Plugin::Device => {
                    "move it into ipam".into()
                }
                _ if key == "resourceName" => {
                    format!("move it to the NAD's annotation {RESOURCE_ANNOTATION}")
                }
                Some(meant) => format!("did you mean {meant}?"),
                None => "remove it".into(),
            };
            self.warn(
                entry,
                format!("{key:?} is not a key of this plugin, and has no effect"),
                remedy,
            );
        }
    }

    fn pass_over<'n>(
        &mut self,
        entry: &ChainEntry,
        key: &str,
        name: &str,
        ours: impl IntoIterator<Item = &'n str>,
    ) {
        let message = format!(
            "{}{key} is {name:?}, which is not Railyard's, so its keys are not checked",
            entry.place
        );
        self.review.findings.push(
            match nearest(name, ours.into_iter().filter(|ours| ours.len() > 2 * SLIP)) {
                Some(meant) if self.review.is_strict => {
                    self.topic.fault(message, format!("did you mean {meant}?"))
                }
                Some(meant) => self
                    .topic
                    .warning(message, format!("did you mean {meant}?")),
                None => self.topic.note(
                    message,
                    "see that plugin's manual, and that every node has it",
                ),
            },
        );
    }

    /// Returns the IPAM's name, if it is Railyard's.
    fn check_ipam(&mut self, entry: &ChainEntry, parsed: &PluginConfig) -> Result<Option<String>> {
        let Some(name) = ipam_type(&parsed.config)? else {
            return Ok(None);
        };
        let Some(ipam) = IpamConfig::from_config(&self.label, &parsed.config)? else {
            self.pass_over(entry, "ipam.type", &name, [IPAM, UPSTREAM_IPAM]);
            return Ok(None);
        };
        for mistake in &ipam.addressing.ignored {
            self.warn(
                entry,
                mistake.clone(),
                format!("correct it: under the name {name} it is ignored"),
            );
        }
        ipam.settings.ensure_expected_namespace()?;
        if let Some(foreign) = &ipam.foreign_kubeconfig {
            self.warn_of(entry, foreign);
        }
        for pool in TakenAddresses::from_iter([]).pools(&ipam.addressing) {
            ensure!(
                !pool.usable.is_empty(),
                "the bounds and exclusions of {pool} leave no address: widen it"
            );
        }
        let results = ipam.sample_results()?;
        for (message, remedy) in results
            .iter()
            .flat_map(|(ranges, result)| misfits(ranges, result))
            .collect::<BTreeSet<_>>()
        {
            self.warn(entry, message, remedy);
        }
        if !Plugin::is_chained(&parsed.plugin) {
            // Later plugins would only repeat those warnings.
            let fitting = results
                .into_iter()
                .filter(|(ranges, result)| misfits(ranges, result).is_empty());
            self.results = fitting.map(|(_, result)| result).collect();
        }
        self.review.ipams.push(ipam);
        Ok(Some(name))
    }
}

/// What the kernel would refuse of a result's gateways and routes, each with its remedy.
fn misfits(ranges: &str, result: &NetworkResult) -> Vec<(String, &'static str)> {
    const NO_ROUTER: &str =
        "name the router in that subnet: unless a route leads to this one, ADD fails";
    let is_outside = |gateway: &IpAddr| {
        let is_link_local = matches!(gateway, IpAddr::V6(ip) if ip.is_unicast_link_local());
        !gateway.is_unspecified()
            && !is_link_local
            && result.ips.iter().all(|ip| !ip.address.contains(*gateway))
    };
    let gateways = result
        .ips
        .iter()
        .filter_map(|ip| ip.gateway)
        .chain(result.routes.iter().filter_map(|route| route.gw));
    let outside = gateways.filter(is_outside).map(|gateway| {
        (
            format!("the gateway {gateway} is outside {ranges}"),
            NO_ROUTER,
        )
    });
    let with_host_bits = result
        .routes
        .iter()
        .filter(|route| route.dst.is_ipv4() && route.dst.ip() != route.dst.network());
    let to_hosts = with_host_bits.map(|route| {
        (
            format!("the route to {} has host bits", route.dst),
            "clear them, or ADD fails",
        )
    });
    outside.chain(to_hosts).collect()
}

fn nearest<'a>(written: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distance =
        |known: &&str| strsim::osa_distance(&written.to_lowercase(), &known.to_lowercase());
    known
        .min_by_key(distance)
        .filter(|known| distance(known) <= SLIP)
}
