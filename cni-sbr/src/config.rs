//! The plugin's keys, and their defaults under each of the plugin's names.

use std::net::IpAddr;

use anyhow::{Error, Result, ensure};
use ipnetwork::IpNetwork;
use model::{Config, ErrorKind, WithKind, subnet_of, text};
use routing::{RESERVED_TABLES, RoutingCompatMode, RoutingConfig, Sysctls, Unbound, ensure_short};
use schemars::JsonSchema;
use serde::Deserialize;

const KEYS: [&str; 7] = [
    "table",
    "gateways",
    "addSourceHints",
    "unbound",
    "remotePrefixes",
    "sysctls",
    "podGateways",
];

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SbrKeys {
    table: Option<Table>,
    gateways: Vec<Gateway>,
    add_source_hints: bool,
    unbound: Option<Unbound>,
    remote_prefixes: Vec<Prefix>,
    sysctls: Option<bool>,
    pod_gateways: Vec<Gateway>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "u32")]
#[schemars(extend("not" = {"enum": RESERVED_TABLES}))]
struct Table(u32);

impl TryFrom<u32> for Table {
    type Error = Error;

    fn try_from(number: u32) -> Result<Self> {
        ensure!(
            !RESERVED_TABLES.contains(&number),
            "the kernel reserves 0 and 252 to 255; use another, such as 5000"
        );
        Ok(Self(number))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", extend("pattern" = model::schema::ADDRESS))]
struct Gateway(IpAddr);

impl TryFrom<String> for Gateway {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text::parse_ip(&text).map(|ip| Self(ip.to_canonical()))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", extend("pattern" = model::schema::CIDR))]
struct Prefix(IpNetwork);

impl TryFrom<String> for Prefix {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let prefix = text::parse_cidr(&text)?;
        ensure!(
            prefix.prefix() > 0,
            "that would take the pod's default route; list the rail's own prefixes"
        );
        Ok(Self(subnet_of(prefix)))
    }
}

/// Parses the config of the plugin that is installed as `plugin_name`. As `sbr`, the defaults are upstream's.
pub fn parse_config(plugin_name: &str, config: &Config) -> Result<RoutingConfig> {
    let compat_mode = if plugin_name == "sbr" {
        RoutingCompatMode::Upstream
    } else {
        config.refuse_mistaken_keys(&KEYS, &[])?;
        RoutingCompatMode::Railyard
    };
    resolve(config.decode()?, compat_mode).with_kind(ErrorKind::InvalidConfig)
}

/// Refuses keys that contradict each other, and fills in the defaults.
fn resolve(keys: SbrKeys, compat_mode: RoutingCompatMode) -> Result<RoutingConfig> {
    ensure_short("gateways", keys.gateways.len())?;
    ensure_short("remotePrefixes", keys.remote_prefixes.len())?;
    ensure_short("podGateways", keys.pod_gateways.len())?;
    let is_railyard = compat_mode == RoutingCompatMode::Railyard;
    let has_prefixes = !keys.remote_prefixes.is_empty();
    if let Some(Table(table)) = keys.table {
        ensure!(
            keys.unbound.is_none() && !has_prefixes,
            "table is {table}, which leaves the routes to you: remove it, or remove unbound and remotePrefixes"
        );
    }
    ensure!(
        !keys.add_source_hints || keys.unbound != Some(Unbound::Eth0),
        "addSourceHints is true, which sends unbound traffic by the rail, but unbound is \"eth0\": remove one"
    );
    let addresses = |gateways: Vec<Gateway>| {
        gateways
            .into_iter()
            .map(|Gateway(gateway)| gateway)
            .collect()
    };
    let config = RoutingConfig {
        compat_mode,
        table: keys.table.map(|Table(table)| table),
        gateways: addresses(keys.gateways),
        pod_gateways: addresses(keys.pod_gateways),
        adds_source_hints: keys.add_source_hints,
        unbound: keys.unbound.unwrap_or(if is_railyard || has_prefixes {
            Unbound::Rail
        } else {
            Unbound::Eth0
        }),
        remote_prefixes: keys
            .remote_prefixes
            .into_iter()
            .map(|Prefix(prefix)| prefix)
            .collect(),
        sysctls: if keys.sysctls.unwrap_or(is_railyard) {
            Sysctls::Managed
        } else {
            Sysctls::Untouched
        },
    };
    let ipv4 = config
        .gateways
        .iter()
        .filter(|gateway| gateway.is_ipv4())
        .count();
    ensure!(
        is_railyard || config.table.is_some() || ipv4.max(config.gateways.len() - ipv4) <= 1,
        "gateways is {:?}, but sbr takes one per address family: remove the others, or use cni-sbr",
        config.gateways
    );
    Ok(config)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_list_of_keys_matches_the_schema() {
        let schema = crate::schema();
        let keys = schema.get("properties").unwrap().as_object().unwrap();
        assert!(
            keys.len() == super::KEYS.len()
                && super::KEYS.iter().all(|key| keys.contains_key(*key)),
            "{keys:?}"
        );
    }
}
