//! From a network's config to the config that each of its plugins would get.

use anyhow::{Context, Result, ensure};
use model::{Config, Version};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::cluster::nad::Nad;

#[derive(Deserialize)]
struct PluginType {
    r#type: String,
}

/// A plugin's config, with the keys that every plugin reads before its own.
pub struct PluginConfig {
    /// The config's `type`.
    pub plugin: String,
    pub version: Version,
    pub config: Config,
}

impl PluginConfig {
    fn parse(json: &Value) -> Result<Self> {
        let text = Config::read_text(json.to_string().as_bytes(), "the config")?;
        let config = Config::parse(&text, "it")?;
        let PluginType { r#type: plugin } = config.decode()?;
        let version = cni::read_version(&config)?;
        cni::read_name(&config)?;
        Ok(Self {
            plugin,
            version,
            config,
        })
    }
}

/// One plugin of a chain.
pub struct ChainEntry {
    /// The plugin's position in the config, to go before each message.
    pub prefix: String,
    pub parsed: Result<PluginConfig>,
    /// The plugin's keys, as written.
    pub keys: Vec<String>,
}

/// Does what libcni and Multus do: each plugin gets the list's name and version, and a NAD's name is the default.
pub fn entries(config: &Value, nad: Option<&Nad>) -> Result<Vec<ChainEntry>> {
    let mut config = config.clone();
    ensure!(
        config.is_object(),
        "the config is not a JSON object: write one, in {{ }}"
    );
    if let Some(nad) = nad
        && (config["name"].is_null() || config["name"] == "")
    {
        config["name"] = nad.name.as_str().into();
    }
    // Unlike a plugin's keys, a list's own match only in this letter case.
    let Some(plugins) = config.get("plugins") else {
        return Ok(vec![entry(String::new(), &config)]);
    };
    let plugins = plugins.as_array().filter(|plugins| !plugins.is_empty());
    let plugins = plugins.context("plugins lists nothing: write one or more plugins, in [ ]")?;
    let version = version_of(&config);
    let each = plugins.iter().enumerate().map(|(index, plugin)| {
        let mut plugin = plugin.clone();
        if let Some(keys) = plugin.as_object_mut() {
            keys.retain(|key, _| {
                !key.eq_ignore_ascii_case("name") && !key.eq_ignore_ascii_case("cniVersion")
            });
            keys.insert("name".into(), config["name"].clone());
            keys.insert("cniVersion".into(), version.clone());
        }
        entry(format!("plugins[{index}]: "), &plugin)
    });
    Ok(each.collect())
}

/// The newest of `cniVersion` and `cniVersions` that is known.
fn version_of(list: &Value) -> Value {
    let offered = list["cniVersions"]
        .as_array()
        .into_iter()
        .flatten()
        .chain([&list["cniVersion"]]);
    let newest = offered
        .filter_map(|version| Version::parse(version.as_str()?).ok())
        .max();
    newest.map_or(list["cniVersion"].clone(), |version| {
        version.as_str().into()
    })
}

fn entry(prefix: String, plugin: &Value) -> ChainEntry {
    ChainEntry {
        prefix,
        parsed: PluginConfig::parse(plugin),
        keys: keys_of(plugin).cloned().collect(),
    }
}

/// The keys of a JSON object; none for any other value.
pub fn keys_of(value: &Value) -> impl Iterator<Item = &String> {
    value.as_object().into_iter().flat_map(Map::keys)
}
