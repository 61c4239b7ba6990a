//! Railyard's two plugins that a config can name in `type`.

use anyhow::Result;

use model::COMMON_KEYS;
use schemars::Schema;
use serde_json::Value;

use super::chain::PluginConfig;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plugin {
    Device,
    Routes,
}

impl Plugin {
    pub const ALL: [Self; 2] = [Self::Device, Self::Routes];

    /// Its own name, then the upstream ones that it answers to.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::Device => &["cni-sriov-rdma", "sriov", "ib-sriov", "rdma"],
            Self::Routes => &["cni-sbr", "sbr"],
        }
    }

    pub fn all_names() -> impl Iterator<Item = &'static str> {
        Self::ALL.into_iter().flat_map(Self::names).copied()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|plugin| plugin.names().contains(&name))
    }

    /// Whether under this name it needs an earlier plugin's result.
    pub fn is_chained(name: &str) -> bool {
        name == "rdma" || Self::Routes.names().contains(&name)
    }

    /// Returns what ADD would warn of.
    pub fn validate(
        self,
        PluginConfig { plugin, config, .. }: &PluginConfig,
    ) -> Result<Vec<String>> {
        match self {
            Self::Device => cni_sriov_rdma::Settings::from_config(plugin, config)
                .map(|settings| settings.warnings),
            Self::Routes => cni_sbr::parse_config(plugin, config).map(|_| Vec::new()),
        }
    }

    pub fn schema(self) -> Schema {
        match self {
            Self::Device => cni_sriov_rdma::schema(),
            Self::Routes => cni_sbr::schema(),
        }
    }

    /// The top-level keys that mean something in its config.
    pub fn keys(self) -> Vec<String> {
        let schema = self.schema();
        let own = schema
            .get("properties")
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(|keys| keys.keys().cloned());
        own.chain(COMMON_KEYS.map(str::to_owned)).collect()
    }
}
