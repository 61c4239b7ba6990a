//! The device config: Railyard's own keys, sriov-network-device-plugin's `resourceList`, and
//! k8s-rdma-shared-dev-plugin's `configList`.

mod names;
pub mod selectors;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use model::{IgnoredKey, decode_with_ignored_keys};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use names::{Name, ResourceName, ResourcePrefix};
pub use selectors::{HcaSelector, Selector};

/// What a ConfigMap can hold.
const MAX_FILE: u64 = 1 << 20;
/// Each resource is a socket, a connection and a line in the Node.
const MAX_RESOURCES: usize = 256;
/// Each user of a shared resource is a device in every message to the kubelet, and no node runs as many pods.
pub const MAX_USERS: u32 = 10_000;
const OWN_PREFIX: &str = "railyard.cni";
const LISTED_PREFIX: &str = "intel.com";
const SHARED_PREFIX: &str = "rdma";

/// Which resources a node offers.
#[derive(Debug)]
pub struct DeviceConfig {
    /// How VFs that no listed resource takes are grouped, if they are offered.
    pub name_by: Option<(ResourcePrefix, NameBy)>,
    pub listed: Vec<(ResourceName, Listed)>,
    pub shared: Vec<Shared>,
    pub cdi: bool,
    /// The keys that have no effect, each with its remedy.
    pub ignored: Vec<String>,
    /// The entries that are not offered.
    pub refused: Vec<Refused>,
}

impl Default for DeviceConfig {
    fn default() -> Self {
        let name_by = Some((ResourcePrefix::from_static(OWN_PREFIX), NameBy::Pf));
        Self {
            name_by,
            listed: Vec::new(),
            shared: Vec::new(),
            cdi: false,
            ignored: Vec::new(),
            refused: Vec::new(),
        }
    }
}

impl DeviceConfig {
    /// A mistake in one entry costs only that entry. A config of which nothing sound is left is an error.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let decode = || {
            let mut json = model::Config::parse(text.as_bytes(), "it")?
                .as_json()
                .clone();
            list_lone_selectors(&mut json);
            let (keys, ignored) = decode_with_ignored_keys(&json, "")?;
            Self::from_keys(keys, &ignored)
        };
        decode().with_context(|| format!("in {path:?}"))
    }

    fn from_keys(keys: DeviceConfigKeys, ignored: &[IgnoredKey]) -> Result<Self> {
        let has_list = keys.resource_list.is_some() || keys.config_list.is_some();
        // Behind a misspelt list, the default would offer the VFs under other names.
        if !has_list
            && keys.name_by.is_none()
            && let Some(key) = ignored.first()
        {
            bail!("{key}");
        }
        let prefix_or = |usual| {
            keys.resource_prefix
                .clone()
                .unwrap_or(ResourcePrefix::from_static(usual))
        };
        let name_by = if has_list {
            keys.name_by
        } else {
            keys.name_by.or(Some(NameBy::Pf))
        };
        let mut config = Self {
            name_by: name_by.map(|name_by| (prefix_or(OWN_PREFIX), name_by)),
            cdi: keys.cdi,
            ignored: ignored.iter().map(ToString::to_string).collect(),
            ..Self::default()
        };
        let listed = keys.resource_list.unwrap_or_default();
        let shared = keys.config_list.unwrap_or_default();
        let count = listed.len() + shared.len();
        ensure!(
            count <= MAX_RESOURCES,
            "resourceList and configList have {count} entries: keep {MAX_RESOURCES}"
        );
        config.add_each(
            "resourceList",
            &listed,
            &prefix_or(LISTED_PREFIX),
            Self::add_listed,
        );
        config.add_each(
            "configList",
            &shared,
            &prefix_or(SHARED_PREFIX),
            Self::add_shared,
        );
        match config.refused.first() {
            Some(first) if config.refused.len() == count => bail!("{}", first.why),
            _ => Ok(config),
        }
    }

    /// `add` gets each entry, its key for messages, and the prefix for an entry that names none.
    fn add_each(
        &mut self,
        list: &'static str,
        entries: &[Value],
        prefix: &ResourcePrefix,
        add: fn(&mut Self, &Value, &str, &ResourcePrefix) -> Result<()>,
    ) {
        for (index, entry) in entries.iter().enumerate() {
            if let Err(error) = add(self, entry, &format!("{list}[{index}]"), prefix) {
                self.refused.push(Refused {
                    list,
                    index,
                    why: format!("{error:#}"),
                });
            }
        }
    }

    fn add_listed(&mut self, entry: &Value, key: &str, prefix: &ResourcePrefix) -> Result<()> {
        let listed: Listed = self.decode::<_, Selector>(entry, key)?;
        ensure!(
            !listed.selectors.is_empty(),
            "{key}.selectors is []: add an object that says which devices it takes"
        );
        for (index, selector) in listed.selectors.iter().enumerate() {
            selector.validate(&format!("{key}.selectors[{index}]"))?;
        }
        let name = self.new_name(
            listed.resource_prefix.as_ref().unwrap_or(prefix),
            &listed.resource_name,
            key,
        )?;
        self.listed.push((name, listed));
        Ok(())
    }

    fn add_shared(&mut self, entry: &Value, key: &str, prefix: &ResourcePrefix) -> Result<()> {
        let keys: SharedKeys = self.decode::<_, HcaSelector>(entry, key)?;
        let max_users = keys.rdma_hca_max;
        let users = match model::text::parse_number(&max_users, 1..=MAX_USERS) {
            Err(_) if max_users.as_u64().is_some_and(|users| users > 0) => {
                self.ignored.push(format!(
                    "{key}.rdmaHcaMax is {max_users}, of which {MAX_USERS} are offered: lower it"
                ));
                MAX_USERS
            }
            users => users.with_context(|| format!("{key}.rdmaHcaMax is {max_users}"))?,
        };
        let mut selector = keys.selectors;
        if selector == HcaSelector::default() {
            ensure!(
                !keys.devices.is_empty(),
                "{key}.selectors is empty: say which HCAs, such as {{\"ifNames\": [\"ib0\"]}}"
            );
            selector.if_names = keys.devices;
        } else {
            ensure!(
                keys.devices.is_empty(),
                "{key} has both devices and selectors: move devices to selectors.ifNames"
            );
        }
        let name = self.new_name(
            keys.resource_prefix.as_ref().unwrap_or(prefix),
            &keys.resource_name,
            key,
        )?;
        self.shared.push(Shared {
            name,
            users,
            selector,
        });
        Ok(())
    }

    /// Decodes an entry whose `selectors` are of type `S`, and notes the keys that mean nothing where they stand.
    fn decode<T: DeserializeOwned, S: DeserializeOwned>(
        &mut self,
        entry: &Value,
        key: &str,
    ) -> Result<T> {
        let (decoded, ignored) = decode_with_ignored_keys(entry, key)?;
        for mut key in ignored {
            if decode_with_ignored_keys::<S>(&json!({&key.name: entry[&key.name]}), "").is_ok() {
                key.advice = "move it into selectors".into();
            }
            self.ignored.push(key.to_string());
        }
        Ok(decoded)
    }

    fn new_name(&self, prefix: &ResourcePrefix, name: &Name, key: &str) -> Result<ResourceName> {
        let name = ResourceName::new(prefix, name);
        let mut earlier = self
            .listed
            .iter()
            .map(|(name, _)| name)
            .chain(self.shared.iter().map(|shared| &shared.name));
        ensure!(
            earlier.all(|earlier| *earlier != name),
            "{key}.resourceName gives \"{name}\" twice: rename one, or join their selectors in a list"
        );
        Ok(name)
    }

    /// The config's mistakes, each with its remedy.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let refused = self
            .refused
            .iter()
            .map(|Refused { list, index, why }| format!("{list}[{index}] is left out: {why}"));
        refused.chain(
            self.ignored
                .iter()
                .map(|mistake| format!("ignored: {mistake}")),
        )
    }

    /// Whether a device's resource can depend on its ToR.
    pub fn needs_tors(&self) -> bool {
        let mut selectors = self.listed.iter().flat_map(|(_, listed)| &listed.selectors);
        matches!(self.name_by, Some((_, NameBy::Tor))) || selectors.any(Selector::needs_tors)
    }
}

/// An entry that has a mistake.
#[derive(Debug)]
pub struct Refused {
    pub list: &'static str,
    pub index: usize,
    pub why: String,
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
    resource_prefix: Option<ResourcePrefix>,
    #[serde(default)]
    pub device_type: DeviceType,
    #[serde(default)]
    pub exclude_topology: bool,
    /// Extra information for containers, by a device's ID, or `*`.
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
    resource_prefix: Option<ResourcePrefix>,
    rdma_hca_max: Value,
    #[serde(default)]
    selectors: HcaSelector,
    #[serde(default)]
    devices: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeviceConfigKeys {
    resource_prefix: Option<ResourcePrefix>,
    name_by: Option<NameBy>,
    cdi: bool,
    resource_list: Option<Vec<Value>>,
    config_list: Option<Vec<Value>>,
    /// Upstream's pause between its searches. The agent has its own, so the key is ignored.
    #[serde(rename = "periodicUpdateInterval")]
    _interval: Option<Value>,
}

/// The text of a config's file.
pub fn read(path: &Path) -> Result<String> {
    let text = || {
        let file = fs::metadata(path)?;
        ensure!(
            file.is_file() && file.len() <= MAX_FILE,
            "it is not a file of at most 1 MiB"
        );
        Ok(fs::read_to_string(path)?)
    };
    text().with_context(|| format!("cannot read {path:?} (name a JSON file in --device-config)"))
}

/// The values of a key in any letter case.
pub fn values_of<'a>(object: &'a mut Value, key: &'a str) -> impl Iterator<Item = &'a mut Value> {
    let entries = object.as_object_mut().into_iter().flatten();
    entries
        .filter(move |(name, _)| name.eq_ignore_ascii_case(key))
        .map(|(_, value)| value)
}

/// `selectors` is an object or a list of them.
fn list_lone_selectors(config: &mut Value) {
    let entries = values_of(config, "resourceList")
        .filter_map(Value::as_array_mut)
        .flatten();
    for selector in entries
        .flat_map(|entry| values_of(entry, "selectors"))
        .filter(|value| value.is_object())
    {
        *selector = json!([selector.take()]);
    }
}
