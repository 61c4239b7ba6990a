//! The device config: Railyard's own keys, sriov-network-device-plugin's `resourceList`, and
//! k8s-rdma-shared-dev-plugin's `configList`.

mod names;
pub mod selectors;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cni::UnknownKeys;
use serde::Deserialize;
use serde_json::{Value, json};

pub use names::{Name, Prefix, ResourceName};
pub use selectors::{HcaSelector, PciId, Selector};

/// What a ConfigMap can hold.
const LONGEST_FILE: u64 = 1 << 20;
/// Each is a socket, a connection and a line in the Node.
const MOST_RESOURCES: usize = 256;
const MOST_USERS: u32 = 1000;
const OWN_PREFIX: &str = "railyard.cni";
const LISTED_PREFIX: &str = "intel.com";
const SHARED_PREFIX: &str = "rdma";

/// Which resources a node offers.
#[derive(Debug)]
pub struct Config {
    /// How VFs that no listed resource takes are grouped, if they are offered.
    pub name_by: Option<(Prefix, NameBy)>,
    pub listed: Vec<(ResourceName, Listed)>,
    pub shared: Vec<Shared>,
    pub cdi: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NameBy {
    Pf,
    Tor,
    Gpu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeviceType {
    #[default]
    NetDevice,
    AuxNetDevice,
    Accelerator,
}

/// An entry of `resourceList`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    resource_name: Name,
    resource_prefix: Option<Prefix>,
    #[serde(default)]
    pub device_type: DeviceType,
    #[serde(default)]
    pub exclude_topology: bool,
    /// By a device's ID, or `*`.
    #[serde(default)]
    pub additional_info: BTreeMap<String, BTreeMap<String, String>>,
    pub selectors: Vec<Selector>,
}

/// An entry of `configList`.
#[derive(Debug)]
pub struct Shared {
    pub name: ResourceName,
    pub users: u32,
    pub selector: HcaSelector,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SharedKeys {
    resource_name: Name,
    resource_prefix: Option<Prefix>,
    rdma_hca_max: u32,
    #[serde(default)]
    selectors: HcaSelector,
    #[serde(default)]
    devices: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Keys {
    resource_prefix: Option<Prefix>,
    name_by: Option<NameBy>,
    cdi: bool,
    resource_list: Option<Vec<Listed>>,
    config_list: Option<Vec<SharedKeys>>,
    /// Upstream's pause between its searches. The agent never stops looking.
    #[serde(rename = "periodicUpdateInterval")]
    _interval: Option<u64>,
}

/// The text of a config's file.
pub fn read(path: &Path) -> Result<String> {
    let text = || {
        let file = fs::metadata(path)?;
        ensure!(file.is_file() && file.len() <= LONGEST_FILE, "it is not a file of at most 1 MiB");
        Ok(fs::read_to_string(path)?)
    };
    text().with_context(|| format!("cannot read {path:?} (name a JSON file in --device-config)"))
}

impl Default for Config {
    fn default() -> Self {
        Self { name_by: Some((Prefix::of(OWN_PREFIX), NameBy::Pf)), listed: Vec::new(), shared: Vec::new(), cdi: false }
    }
}

impl Config {
    /// Unknown keys are refused, as upstream does not: a selector with a misspelt key would match every device.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let decode = || {
            let mut json = cni::Config::parse(text.as_bytes(), "it")?.as_json().clone();
            list_lone_selectors(&mut json);
            Self::of(cni::Config::parse(json.to_string().as_bytes(), "it")?.decode_with(UnknownKeys::Refuse)?)
        };
        decode().with_context(|| format!("in {path:?}"))
    }

    fn of(keys: Keys) -> Result<Self> {
        let prefix = |own: Option<&Prefix>, usual| own.or(keys.resource_prefix.as_ref()).cloned().unwrap_or(usual);
        let has_list = keys.resource_list.is_some() || keys.config_list.is_some();
        let name_by = keys.name_by.or((!has_list).then_some(NameBy::Pf));
        let name_by = name_by.map(|by| (prefix(None, Prefix::of(OWN_PREFIX)), by));
        let mut config = Self { name_by, cdi: keys.cdi, ..Self::default() };
        for (place, listed) in keys.resource_list.into_iter().flatten().enumerate() {
            let key = format!("resourceList[{place}].selectors");
            ensure!(!listed.selectors.is_empty(), "{key} is []: add an object that says which devices it takes");
            for (place, selector) in listed.selectors.iter().enumerate() {
                selector.validate(&format!("{key}[{place}]"))?;
            }
            let prefix = prefix(listed.resource_prefix.as_ref(), Prefix::of(LISTED_PREFIX));
            config.listed.push((ResourceName::new(&prefix, &listed.resource_name), listed));
        }
        for (place, shared) in keys.config_list.into_iter().flatten().enumerate() {
            let prefix = prefix(shared.resource_prefix.as_ref(), Prefix::of(SHARED_PREFIX));
            config.shared.push(shared.complete(&prefix, &format!("configList[{place}]"))?);
        }
        config.ensure_names_differ()?;
        Ok(config)
    }

    fn ensure_names_differ(&self) -> Result<()> {
        let count = self.listed.len() + self.shared.len();
        ensure!(count <= MOST_RESOURCES, "resourceList and configList have {count} entries: keep {MOST_RESOURCES}");
        let mut seen = BTreeSet::new();
        let mut names = self.listed.iter().map(|(name, _)| name).chain(self.shared.iter().map(|shared| &shared.name));
        match names.find(|name| !seen.insert(*name)) {
            Some(name) => bail!("resourceName gives \"{name}\" twice: rename one, or join their selectors in a list"),
            None => Ok(()),
        }
    }

    /// Whether a device's resource can depend on its ToR.
    pub fn needs_tors(&self) -> bool {
        let mut selectors = self.listed.iter().flat_map(|(_, listed)| &listed.selectors);
        matches!(self.name_by, Some((_, NameBy::Tor))) || selectors.any(|selector| !selector.tors.is_empty())
    }
}

impl SharedKeys {
    fn complete(self, prefix: &Prefix, key: &str) -> Result<Shared> {
        let users = self.rdma_hca_max;
        ensure!((1..=MOST_USERS).contains(&users), "{key}.rdmaHcaMax is {users}: write 1 to {MOST_USERS}");
        let selector = match (self.selectors == HcaSelector::default(), self.devices.is_empty()) {
            (true, true) => bail!("{key}.selectors is empty: say which HCAs, such as {{\"ifNames\": [\"ib0\"]}}"),
            (false, false) => bail!("{key} has both devices and selectors: move devices to selectors.ifNames"),
            (true, false) => HcaSelector { if_names: self.devices, ..self.selectors },
            (false, true) => self.selectors,
        };
        Ok(Shared { name: ResourceName::new(prefix, &self.resource_name), users, selector })
    }
}

/// `selectors` is an object or a list of them.
fn list_lone_selectors(config: &mut Value) {
    fn values_of<'a>(object: &'a mut Value, key: &'a str) -> impl Iterator<Item = &'a mut Value> {
        let entries = object.as_object_mut().into_iter().flatten();
        entries.filter(move |(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
    }
    let entries = values_of(config, "resourceList").filter_map(Value::as_array_mut).flatten();
    for selector in entries.flat_map(|entry| values_of(entry, "selectors")).filter(|value| value.is_object()) {
        *selector = json!([selector.take()]);
    }
}
