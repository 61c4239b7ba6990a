//! How an interface is to be routed. `cni-sbr` parses this from a network's config.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use schemars::JsonSchema;
use serde::Deserialize;

/// Unspecified, and the kernel's `compat`, `default`, `main` and `local`.
pub const RESERVED_TABLES: [u32; 5] = [0, 252, 253, 254, 255];

/// Whose layout of tables to follow: Railyard's, or that of the upstream `sbr` plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoutingCompatMode {
    /// A table for each subnet, which ends in `unreachable`.
    Railyard,
    /// A table for each address, which falls through to `main`.
    Upstream,
}

/// The way to a rail's destinations for a sender that names neither an address nor a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(
    missing_docs,
    reason = "a documented variant would turn the schema's enum into a oneOf"
)]
pub enum Unbound {
    Rail,
    Eth0,
}

/// Whether Railyard looks after the link's ARP and reverse-path sysctls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sysctls {
    /// The sysctls are set, verified and restored.
    Managed,
    /// The sysctls are neither read nor written.
    Untouched,
}

/// The routing settings of a network, with their defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutingConfig {
    /// The layout of the tables.
    pub compat_mode: RoutingCompatMode,
    /// A table that someone else fills. If this is set, only rules are added.
    pub table: Option<u32>,
    /// Routers that override those of the result.
    pub gateways: Vec<IpAddr>,
    /// Whether each subnet's route in `main` names a source address.
    pub adds_source_hints: bool,
    /// The link by which unbound senders reach the rail's destinations.
    pub unbound: Unbound,
    /// Prefixes beyond the rail's router that unbound senders reach by the rail.
    pub remote_prefixes: Vec<IpNetwork>,
    /// Whether to set the link's sysctls.
    pub sysctls: Sysctls,
    /// `eth0`'s routers, for a pod whose default route is gone.
    pub pod_gateways: Vec<IpAddr>,
}

impl RoutingConfig {
    /// Whether `eth0`'s addresses get a rule of their own. Upstream gives them none.
    pub(crate) fn guards_pod_network(&self) -> bool {
        self.compat_mode == RoutingCompatMode::Railyard || self.unbound == Unbound::Rail
    }
}
