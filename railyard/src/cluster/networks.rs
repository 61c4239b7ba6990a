//! The networks that take their addresses from Leases, or from whereabouts, by their NetworkAttachmentDefinitions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use addresses::config::{Addressing, CompatMode, IpamSection, RangeSource};
use addresses::lease::AddressKey;
use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, Resource, ResourceExt};
use model::Config;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::pages;

pub const GROUP: &str = "k8s.cni.cncf.io";
const IPAMS: [&str; 2] = ["ipam-whereabouts-rs", "whereabouts"];
/// No other IPAM has this key, so it shows a config whose `ipam` or `type` is misspelt.
const TORS: &str = "\"tors\"";

/// A NAD that is meant for one of those IPAMs.
#[derive(Clone, Debug)]
pub struct Nad {
    /// `namespace/name`.
    pub definition: String,
    pub reference: ObjectReference,
    pub networks: Vec<Network>,
    /// Why its config cannot be read.
    pub mistake: Option<String>,
}

/// One `ipam` section.
#[derive(Clone, Debug)]
pub struct Network {
    /// Its NAD, as `namespace/name`.
    pub definition: String,
    /// When that was made.
    pub created: Option<Time>,
    /// The config's `name`, which is part of every attachment's identity.
    pub name: String,
    /// By the name under which the config calls its IPAM.
    pub compat_mode: CompatMode,
    /// Equal sections share one.
    pub addressing: Arc<Addressing>,
    /// The node's link that a plugin such as macvlan attaches to.
    pub master: Option<String>,
    /// How its config may lead to a kubeconfig that is not Railyard's.
    pub foreign_kubeconfig: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigKeys {
    name: String,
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

/// The NADs of every namespace.
pub fn api(client: &Client) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &resource())
}

fn resource() -> ApiResource {
    let kind = GroupVersionKind::gvk(GROUP, "v1", "NetworkAttachmentDefinition");
    ApiResource::from_gvk_with_plural(&kind, "network-attachment-definitions")
}

/// What `keep` makes of a cluster's NADs; nothing if it has no Multus.
pub async fn read<T: DeserializeOwned, Kept>(
    client: &Client,
    keep: fn(T) -> Option<Kept>,
) -> Result<Vec<Kept>> {
    if !pages::is_served(client, GROUP).await? {
        return Ok(Vec::new());
    }
    pages::list(
        client,
        api(client).resource_url(),
        ListParams::default(),
        keep,
    )
    .await
}

/// All of a cluster's. Anyone with a namespace can write a bad NAD, so that is only a warning.
pub async fn list(client: &Client) -> Result<Vec<Network>> {
    let nads = read(client, Nad::of).await?;
    for (nad, mistake) in nads
        .iter()
        .filter_map(|nad| Some((&nad.definition, nad.mistake.as_ref()?)))
    {
        log::warn!("left out the ranges of NAD {nad}: {mistake}");
    }
    Ok(nads.into_iter().flat_map(|nad| nad.networks).collect())
}

/// The networks by their sections, each group where its first was.
pub fn grouped<'a>(networks: impl IntoIterator<Item = &'a Network>) -> Vec<Vec<&'a Network>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<&Network>>::new());
    for network in networks {
        let place = *places
            .entry((Arc::as_ptr(&network.addressing), &network.master))
            .or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(network);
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
        .filter(|&it| seen.insert((&it.name, Arc::as_ptr(&it.addressing))));
    distinct
        .map(|network| (network.name.as_str(), &*network.addressing))
        .collect()
}

/// Tenants copy one config into many namespaces, and it is kept once.
fn shared_addressing(ipam: &Value, section: IpamSection) -> Result<Arc<Addressing>> {
    static KNOWN: Mutex<BTreeMap<u128, Weak<Addressing>>> = Mutex::new(BTreeMap::new());
    let (key, mut known) = (
        sandbox::digest(&[&ipam.to_string()]),
        KNOWN.lock().unwrap_or_else(PoisonError::into_inner),
    );
    if let Some(addressing) = known.get(&key).and_then(Weak::upgrade) {
        return Ok(addressing);
    }
    let addressing = Arc::new(section.addressing()?);
    known.retain(|_, other| other.strong_count() > 0);
    known.insert(key, Arc::downgrade(&addressing));
    Ok(addressing)
}

impl Nad {
    pub fn of(nad: DynamicObject) -> Option<Self> {
        let definition = format!("{}/{}", nad.namespace().unwrap_or_default(), nad.name_any());
        let is_meant = |text: &&str| IPAMS.iter().chain(&[TORS]).any(|word| text.contains(word));
        let parsed = Network::parse(
            &definition,
            &nad,
            nad.data["spec"]["config"].as_str().filter(is_meant)?,
        );
        let mistake = parsed.as_ref().err().map(|error| format!("{error:#}"));
        Some(Self {
            definition,
            reference: nad.object_ref(&resource()),
            networks: parsed.unwrap_or_default(),
            mistake,
        })
    }

    /// Whether nothing is known of its ranges, for a mistake.
    pub fn is_unread(&self) -> bool {
        self.mistake.is_some() && self.networks.is_empty()
    }
}

impl Network {
    fn parse(definition: &str, nad: &DynamicObject, text: &str) -> Result<Vec<Self>> {
        let whole = Config::parse(text.as_bytes(), "spec.config")?;
        let ConfigKeys { name, plugins, .. } = whole.decode()?;
        // Multus names a config that has no name after its NAD.
        let name = if name.is_empty() {
            nad.name_any()
        } else {
            name
        };
        let plugins = plugins
            .iter()
            .map(|plugin| Config::parse(plugin.to_string().as_bytes(), "a plugin"));
        let (mut networks, mut has_ipam) = (Vec::new(), false);
        for config in plugins.chain([Ok(whole)]) {
            let config = config?;
            let ConfigKeys {
                master,
                ipam: IpamKeys { r#type, datastore },
                ..
            } = config.decode()?;
            has_ipam |= IPAMS.contains(&r#type.as_str());
            if IPAMS.contains(&r#type.as_str()) && !datastore.eq_ignore_ascii_case("file") {
                let section = IpamSection::read(&config, CompatMode::from_plugin_name(&r#type))?;
                networks.push(Self {
                    definition: definition.into(),
                    created: nad.creation_timestamp(),
                    name: name.clone(),
                    compat_mode: CompatMode::from_plugin_name(&r#type),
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

    /// Whether the address is in one of its ranges, or may be, since those depend on the PFs.
    pub fn may_give(&self, address_key: &AddressKey) -> bool {
        let follows_pfs = matches!(self.addressing.source, RangeSource::PfSubnets(_));
        self.addressing.space == address_key.space
            && (follows_pfs || self.addressing.is_in_a_range(address_key.address))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn of_nad(name: &str, config: &str) -> Vec<Network> {
        let nad =
            json!({"metadata": {"namespace": "default", "name": name}, "spec": {"config": config}});
        Nad::of(serde_json::from_value(nad).unwrap())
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
        .map(|(name, range)| of_nad(name, &config(name, range)).remove(0));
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
            of_nad("nad", config)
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
