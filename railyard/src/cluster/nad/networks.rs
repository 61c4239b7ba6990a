//! The networks that take their addresses from Leases, or from whereabouts, by their NetworkAttachmentDefinitions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use addresses::config::{Addressing, CompatMode, IpamSection, IpamSettings, RangeSource, Reserve};
use addresses::lease::AddressKey;
use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use model::Config;
use serde::Deserialize;
use serde_json::Value;

use super::object::{self, Nad};

const IPAMS: [&str; 2] = ["ipam-whereabouts-rs", "whereabouts"];
/// No other IPAM has this key, so the key reveals a config whose `ipam` or `type` is misspelt.
const TORS: &str = "\"tors\"";

/// The networks of a NAD that is meant for Railyard's IPAM or whereabouts. Any other NAD that names a resource has none.
#[derive(Clone, Debug)]
pub struct NadNetworks {
    /// `namespace/name`.
    pub definition: String,
    pub reference: ObjectReference,
    /// The device plugin's resource from which the NAD's pods get their devices.
    pub resource: Option<String>,
    /// The config's `name`.
    pub name: String,
    is_of_claims: bool,
    pub networks: Vec<Network>,
    /// Why the NAD's config cannot be read.
    pub mistake: Option<String>,
}

impl NadNetworks {
    pub fn from_nad(nad: &Nad) -> Option<Self> {
        let is_meant = |text: &&str| IPAMS.iter().chain(&[TORS]).any(|word| text.contains(word));
        let parsed = match nad.config_text().filter(is_meant) {
            Some(text) => Network::parse(nad, text),
            None => nad.resource.as_ref().map(|_| Ok(Vec::new()))?,
        };
        let mistake = parsed.as_ref().err().map(|error| format!("{error:#}"));
        Some(Self {
            definition: nad.full_name(),
            reference: nad.reference(),
            resource: nad.resource.clone(),
            name: nad.network_name(),
            is_of_claims: nad.is_of_claims(),
            networks: parsed.unwrap_or_default(),
            mistake,
        })
    }

    /// The resource whose devices are attached to this network. A network of claims gives only the name after the slash.
    pub fn default_for(&self) -> Option<&str> {
        self.resource
            .as_deref()
            .or(self.is_of_claims.then_some(&self.name))
    }

    pub fn is_for(&self, resource: &str) -> bool {
        [Some(resource), resource.rsplit('/').next()].contains(&self.default_for())
    }

    /// Whether a mistake in the config hides all of the NAD's ranges.
    pub fn is_unread(&self) -> bool {
        self.mistake.is_some() && self.networks.is_empty()
    }
}

/// One `ipam` section.
#[derive(Clone, Debug)]
pub struct Network {
    /// The NAD of the network, as `namespace/name`.
    pub definition: String,
    /// When the NAD was created.
    pub created: Option<String>,
    /// The config's `name`, which is part of every attachment's identity.
    pub name: String,
    /// Follows from the name under which the config calls its IPAM.
    pub compat_mode: CompatMode,
    /// Shared between equal sections.
    pub addressing: Arc<Addressing>,
    /// The node's link that a plugin such as macvlan attaches to.
    pub master: Option<String>,
    /// Whether the config sets a VLAN, with any value but 0.
    pub has_vlan: bool,
    /// How the config may lead to a kubeconfig that is not Railyard's.
    pub foreign_kubeconfig: Option<String>,
    /// Where the Leases and records are. Kept only for a network that reserves for devices.
    pub settings: Option<Box<IpamSettings>>,
}

impl Network {
    fn parse(nad: &Nad, text: &str) -> Result<Vec<Self>> {
        let whole = Config::parse(text.as_bytes(), "spec.config")?;
        let ConfigKeys { plugins, .. } = whole.decode()?;
        let name = nad.network_name();
        let plugins = plugins
            .iter()
            .map(|plugin| Config::parse(plugin.to_string().as_bytes(), "a plugin"));
        let mut networks = Vec::new();
        let mut has_ipam = false;
        for config in plugins.chain([Ok(whole)]) {
            let config = config?;
            let ConfigKeys { master, ipam, .. } = config.decode()?;
            if !IPAMS.contains(&ipam.r#type.as_str()) {
                continue;
            }
            has_ipam = true;
            if !ipam.datastore.eq_ignore_ascii_case("file") {
                let compat_mode = CompatMode::from_plugin_name(&ipam.r#type);
                let section = IpamSection::read(&config, compat_mode)?;
                // The node's name plays no part in where they are.
                let settings = match section.reserve() {
                    Reserve::Device => Some(Box::new(section.settings(Some("any".into()))?)),
                    Reserve::Pod => None,
                };
                networks.push(Self {
                    settings,
                    definition: nad.full_name(),
                    created: nad.created.clone(),
                    name: name.clone(),
                    compat_mode,
                    has_vlan: config
                        .get("vlan")
                        .is_some_and(|vlan| vlan.as_f64() != Some(0.0)),
                    foreign_kubeconfig: section.foreign_kubeconfig(),
                    master: Some(master).filter(|master| !master.is_empty()),
                    addressing: shared_addressing(config.get("ipam").unwrap_or_default(), section)?,
                });
            }
        }
        ensure!(
            has_ipam || !text.contains(TORS),
            "it has tors, and no ipam.type is {:?}: correct that key",
            IPAMS[0]
        );
        Ok(networks)
    }

    /// Whether the address is in one of the network's ranges, or may be, if the ranges depend on the PFs.
    pub fn may_give(&self, address_key: &AddressKey) -> bool {
        let follows_pfs = matches!(self.addressing.source, RangeSource::PfSubnets(_));
        self.addressing.space == address_key.space
            && (follows_pfs || self.addressing.is_in_a_range(address_key.address))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigKeys {
    plugins: Vec<Value>,
    master: String,
    ipam: IpamKeys,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpamKeys {
    r#type: String,
    datastore: String,
}

/// The cluster's NADs that are meant for Railyard's IPAM or whereabouts.
pub async fn list_by_nad(client: &Client) -> Result<Vec<NadNetworks>> {
    object::list(client, |nad| NadNetworks::from_nad(&nad)).await
}

/// All of a cluster's networks. Anyone with a namespace can write a bad NAD, so a bad NAD is only a warning.
pub async fn list(client: &Client) -> Result<Vec<Network>> {
    let nads = list_by_nad(client).await?;
    for nad in &nads {
        if let Some(mistake) = &nad.mistake {
            log::warn!("left out the ranges of NAD {}: {mistake}", nad.definition);
        }
    }
    Ok(nads.into_iter().flat_map(|nad| nad.networks).collect())
}

/// The networks by their sections, in the order of each group's first network.
pub fn grouped<'a>(networks: impl IntoIterator<Item = &'a Network>) -> Vec<Vec<&'a Network>> {
    let mut indexes = HashMap::new();
    let mut groups = Vec::new();
    for network in networks {
        let key = (Arc::as_ptr(&network.addressing), &network.master);
        let index = *indexes.entry(key).or_insert(groups.len());
        if index == groups.len() {
            groups.push(Vec::new());
        }
        groups[index].push(network);
    }
    groups
}

/// The first of each group.
pub fn distinct<'a>(networks: impl IntoIterator<Item = &'a Network>) -> Vec<&'a Network> {
    grouped(networks)
        .into_iter()
        .map(|copies| copies[0])
        .collect()
}

/// Each distinct pair of a config's name and its section.
pub fn named(networks: &[Network]) -> Vec<(&str, &Addressing)> {
    let mut seen = HashSet::new();
    let distinct = networks
        .iter()
        .filter(|&network| seen.insert((&network.name, Arc::as_ptr(&network.addressing))));
    distinct
        .map(|network| (network.name.as_str(), &*network.addressing))
        .collect()
}

/// Users copy one config into many namespaces, so equal sections share their memory.
fn shared_addressing(ipam: &Value, section: IpamSection) -> Result<Arc<Addressing>> {
    static KNOWN: Mutex<BTreeMap<u128, Weak<Addressing>>> = Mutex::new(BTreeMap::new());
    let key = sandbox::digest(&[&ipam.to_string()]);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(addressing) = known.get(&key).and_then(Weak::upgrade) {
        return Ok(addressing);
    }
    let addressing = Arc::new(section.addressing()?);
    known.retain(|_, other| other.strong_count() > 0);
    known.insert(key, Arc::downgrade(&addressing));
    Ok(addressing)
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn networks_of_nad(name: &str, config: &str) -> Vec<Network> {
        let nad =
            json!({"metadata": {"namespace": "default", "name": name}, "spec": {"config": config}});
        NadNetworks::from_nad(&Nad::from_json(&nad))
            .map(|nad| nad.networks)
            .unwrap_or_default()
    }

    #[test]
    fn copies_of_a_section_are_kept_once_whatever_their_networks_names() {
        let config = |name, range| {
            json!({"name": name, "ipam": {"type": "whereabouts", "range": range}}).to_string()
        };
        let networks = [
            ("a", "10.9.0.0/24"),
            ("b", "10.9.1.0/24"),
            ("c", "10.9.0.0/24"),
        ]
        .map(|(name, range)| networks_of_nad(name, &config(name, range)).remove(0));
        let names = |copies: Vec<&Network>| {
            copies
                .iter()
                .map(|network| network.name.as_str())
                .collect::<String>()
        };
        assert_eq!(
            Vec::from_iter(grouped(&networks).into_iter().map(names)),
            ["ac", "b"]
        );
    }

    #[test]
    fn a_nad_counts_in_any_spelling_and_only_for_this_ipam_on_a_cluster() {
        let ipam = r#""IPAM": {"Type": "whereabouts", "Range": "10.0.0.0/24", "gateway": null}"#;
        let names = |config: &str| {
            networks_of_nad("nad", config)
                .into_iter()
                .map(|network| network.name)
                .collect::<Vec<_>>()
        };
        assert_eq!(names(&format!("{{\r\n{ipam}}}")), ["nad"]);
        assert_eq!(
            names(&format!(
                r#"{{"Name": "rail", "Plugins": [{{{ipam}}}, {{"type": "sbr"}}]}}"#
            )),
            ["rail"]
        );
        for other in [
            "",
            "whereabouts",
            r#"{"name": "whereabouts", "ipam": {"type": "host-local"}}"#,
            r#"{"ipam": {"type": "whereabouts", "range": "10.0.0.0/33"}}"#,
            r#"{"ipam": {"type": "ipam-whereabouts-rs", "range": "10.0.0.0/24", "datastore": "file"}}"#,
        ] {
            assert!(names(other).is_empty(), "{other}");
        }
    }
}
