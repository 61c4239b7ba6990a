//! The networks that take their addresses from Leases, or from whereabouts, by their NetworkAttachmentDefinitions.

use addresses::config::{Addressing, Dialect, Section, Source};
use addresses::lease::Slot;
use anyhow::Result;
use cni::Config;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde_json::Value;

use super::pages;

pub const GROUP: &str = "k8s.cni.cncf.io";
const IPAMS: [&str; 2] = ["ipam-whereabouts-rs", "whereabouts"];

/// One `ipam` section.
#[derive(Clone, Debug)]
pub struct Network {
    /// Its NAD, as `namespace/name`.
    pub definition: String,
    /// When that was made.
    pub created: Option<Time>,
    /// The config's `name`, which is part of every attachment's identity.
    pub name: String,
    pub addressing: Addressing,
    /// How its config may lead to a kubeconfig that is not Railyard's.
    pub foreign_kubeconfig: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigKeys {
    name: String,
    plugins: Vec<Value>,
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
    let kind = GroupVersionKind::gvk(GROUP, "v1", "NetworkAttachmentDefinition");
    Api::all_with(client.clone(), &ApiResource::from_gvk_with_plural(&kind, "network-attachment-definitions"))
}

/// All of a cluster's; none if it has no Multus.
pub async fn list(client: &Client) -> Result<Vec<Network>> {
    if !pages::is_served(client, GROUP).await? {
        return Ok(Vec::new());
    }
    pages::list(client, api(client).resource_url(), ListParams::default(), Network::all_in).await
}

impl Network {
    /// Those of one NAD. Anyone with a namespace can write a bad one, so that is only a warning.
    pub fn all_in(nad: DynamicObject) -> Vec<Self> {
        let definition = format!("{}/{}", nad.namespace().unwrap_or_default(), nad.name_any());
        let text = nad.data["spec"]["config"].as_str().filter(|text| IPAMS.iter().any(|ipam| text.contains(ipam)));
        let networks = text.map(|text| Self::parse(&definition, &nad, text)).transpose();
        let warn = |error: &anyhow::Error| log::warn!("left out the ranges of NAD {definition}: {error:#}");
        networks.inspect_err(warn).ok().flatten().unwrap_or_default()
    }

    fn parse(definition: &str, nad: &DynamicObject, text: &str) -> Result<Vec<Self>> {
        let whole = Config::parse(text.as_bytes(), "spec.config")?;
        let ConfigKeys { name, plugins, .. } = whole.decode()?;
        // Multus names a config that has no name after its NAD.
        let name = if name.is_empty() { nad.name_any() } else { name };
        let plugins = plugins.iter().map(|plugin| Config::parse(plugin.to_string().as_bytes(), "a plugin"));
        let mut networks = Vec::new();
        for config in plugins.chain([Ok(whole)]) {
            let config = config?;
            let IpamKeys { r#type, datastore } = config.decode::<ConfigKeys>()?.ipam;
            if IPAMS.contains(&r#type.as_str()) && !datastore.eq_ignore_ascii_case("file") {
                let section = Section::read(&config, Dialect::of(&r#type))?;
                networks.push(Self {
                    definition: definition.into(),
                    created: nad.creation_timestamp(),
                    name: name.clone(),
                    foreign_kubeconfig: section.foreign_kubeconfig(),
                    addressing: section.addressing()?,
                });
            }
        }
        Ok(networks)
    }

    /// Whether the address is in one of its ranges, or may be, since those depend on the PFs.
    pub fn may_give(&self, slot: &Slot) -> bool {
        let follows_pfs = matches!(self.addressing.source, Source::PfSubnets(_));
        self.addressing.space == slot.space && (follows_pfs || self.addressing.is_in_a_range(slot.address))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn of_nad(name: &str, config: &str) -> Vec<Network> {
        let nad = json!({"metadata": {"namespace": "default", "name": name}, "spec": {"config": config}});
        Network::all_in(serde_json::from_value(nad).unwrap())
    }

    #[test]
    fn a_nad_counts_in_any_spelling_and_only_for_this_ipam_on_a_cluster() {
        let ipam = r#""IPAM": {"Type": "whereabouts", "Range": "10.0.0.0/24", "gateway": null}"#;
        let names = |config: &str| of_nad("nad", config).into_iter().map(|network| network.name).collect::<Vec<_>>();
        assert_eq!(names(&format!("{{\r\n{ipam}}}")), ["nad"]);
        assert_eq!(names(&format!(r#"{{"Name": "rail", "Plugins": [{{{ipam}}}, {{"type": "sbr"}}]}}"#)), ["rail"]);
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
