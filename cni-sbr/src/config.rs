//! The plugin's keys, and what they default to under each of its names.

use std::net::IpAddr;

use anyhow::{Error, Result, ensure};
use cni::Call;
use ipnetwork::IpNetwork;
use model::{ErrorKind, WithKind, text};
use schemars::JsonSchema;
use serde::Deserialize;

/// The most entries in any list of a config or of `prevResult`.
const MAX_LIST: usize = 1024;
/// Unspecified, and the kernel's `compat`, `default`, `main` and `local`.
pub const RESERVED_TABLES: [u32; 5] = [0, 252, 253, 254, 255];

const KEYS: [&str; 7] = [
    "table",
    "gateways",
    "addSourceHints",
    "unbound",
    "remotePrefixes",
    "sysctls",
    "podGateways",
];

/// Whose layout of tables to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompatMode {
    /// A table for each subnet, which ends in `unreachable`.
    Railyard,
    /// A table for each address, which falls through to `main`.
    Upstream,
}

/// The way to a rail's destinations for a sender that names neither an address nor a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unbound {
    Rail,
    Eth0,
}

/// A config, with its defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub compat_mode: CompatMode,
    /// A table that someone else fills.
    pub table: Option<u32>,
    pub gateways: Vec<IpAddr>,
    pub adds_source_hints: bool,
    pub unbound: Unbound,
    pub remote_prefixes: Vec<IpNetwork>,
    pub sets_sysctls: bool,
    /// `eth0`'s routers, for a pod whose default route is gone.
    pub pod_gateways: Vec<IpAddr>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Keys {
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

impl Config {
    pub fn parse(call: &Call) -> Result<Self> {
        let compat_mode = if call.is_invoked_as("sbr") {
            CompatMode::Upstream
        } else {
            CompatMode::Railyard
        };
        if compat_mode == CompatMode::Railyard {
            call.config.refuse_mistaken_keys(&KEYS, &[])?;
        }
        Self::new(call.config.decode()?, compat_mode).with_kind(ErrorKind::InvalidConfig)
    }

    fn new(keys: Keys, compat_mode: CompatMode) -> Result<Self> {
        ensure_short("gateways", keys.gateways.len())?;
        ensure_short("remotePrefixes", keys.remote_prefixes.len())?;
        ensure_short("podGateways", keys.pod_gateways.len())?;
        let is_railyard = compat_mode == CompatMode::Railyard;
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
        let config = Self {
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
            sets_sysctls: keys.sysctls.unwrap_or(is_railyard),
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

    /// Whether `eth0`'s addresses get a rule of their own. Upstream gives them none.
    pub fn guards_pod_network(&self) -> bool {
        self.compat_mode == CompatMode::Railyard || self.unbound == Unbound::Rail
    }
}

pub fn ensure_short(key: &str, length: usize) -> Result<()> {
    ensure!(
        length <= MAX_LIST,
        "{key} has {length} entries: use at most {MAX_LIST}"
    );
    Ok(())
}

/// The same prefix without its host bits.
pub fn subnet_of(address: IpNetwork) -> IpNetwork {
    IpNetwork::new(address.network(), address.prefix()).unwrap_or(address)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_list_of_keys_is_the_schemas() {
        let schema = crate::schema();
        let keys = schema.get("properties").unwrap().as_object().unwrap();
        assert!(
            keys.len() == super::KEYS.len()
                && super::KEYS.iter().all(|key| keys.contains_key(*key)),
            "{keys:?}"
        );
    }
}
