//! The variables by which NCCL, UCX and Open MPI find a pod's rails.

use std::collections::BTreeMap;
use std::env;
use std::net::IpAddr;

use serde::Serialize;
use vf::RdmaName;

use crate::report::finding::listed;

const GID_INDEX: &str = "NCCL_IB_GID_INDEX";
const TRAFFIC_CLASS: &str = "NCCL_IB_TC";

/// What a job needs to know of one rail.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    /// The pod's, or the node's for a shared HCA on which the pod has none.
    pub interface: String,
    pub device: String,
    pub port: u32,
    pub address: Option<IpAddr>,
    /// On InfiniBand, 0. None if RoCE has no GID to use.
    pub gid_index: Option<u32>,
    /// The network's `rdma.tos`.
    pub tos: Option<u8>,
    #[serde(skip)]
    pub is_soft: bool,
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// None for a variable that must not be set.
    pub variables: BTreeMap<&'static str, Option<String>>,
    rails: Vec<Published>,
    pub problems: Vec<String>,
}

impl Report {
    pub fn of(rails: Vec<Published>) -> Self {
        let each =
            |text: fn(&Published) -> String| rails.iter().map(text).collect::<Vec<_>>().join(",");
        let ports = each(|rail| format!("{}:{}", rail.device, rail.port));
        let shared = rails
            .iter()
            .map(|rail| rail.gid_index)
            .reduce(|one, next| one.filter(|_| one == next))
            .flatten();
        let mut variables = BTreeMap::from([
            // Without the `=`, NCCL would take mlx5_1 to mean mlx5_10 too.
            ("NCCL_IB_HCA", Some(format!("={ports}"))),
            (GID_INDEX, shared.map(|index| index.to_string())),
            ("UCX_NET_DEVICES", Some(ports)),
            ("UCX_IB_GID_INDEX", shared.map(|index| index.to_string())),
            (
                "RAILYARD_INTERFACES",
                Some(each(|rail| rail.interface.clone())),
            ),
            (
                "RAILYARD_GID_INDEXES",
                Some(each(|rail| {
                    rail.gid_index
                        .map(|index| index.to_string())
                        .unwrap_or_default()
                })),
            ),
        ]);
        let tos = rails
            .iter()
            .map(|rail| rail.tos)
            .reduce(|one, next| one.filter(|_| one == next))
            .flatten();
        variables.extend(defaults(&rails, tos).map(|(name, value)| (name, Some(value))));
        let mut problems: Vec<String> = rails.iter().filter_map(Published::problem).collect();
        if problems.is_empty() && shared.is_none() {
            let indexes = rails
                .iter()
                .filter_map(|rail| Some(format!("{} has {}", rail.interface, rail.gid_index?)));
            problems.push(format!(
                "the GID indexes differ ({}), so {GID_INDEX} is unset: NCCL 2.21 and later then choose one for each \
                 device, as UCX does, which prefers IPv4; for other programs use RAILYARD_GID_INDEXES",
                listed(indexes)
            ));
        }
        if tos.is_none()
            && rails.iter().any(|rail| rail.tos.is_some())
            && env::var_os(TRAFFIC_CLASS).is_none()
        {
            let of = |rail: &Published| rail.tos.map_or("none".into(), |tos| tos.to_string());
            problems.push(format!(
                "the rails' rdma.tos differ ({}), and a job has one {TRAFFIC_CLASS}: give their networks the same, or \
                 set that variable",
                listed(rails.iter().map(|rail| format!("{} has {}", rail.interface, of(rail))))
            ));
        }
        let most = RdmaName::MAX_FOR_UCX;
        problems.extend(rails.iter().filter(|rail| rail.device.len() > most).map(|rail| {
            format!(
                "UCX cannot open {}, whose name has over {most} characters: set rdma.name in the network",
                rail.device
            )
        }));
        Self {
            variables,
            rails,
            problems,
        }
    }

    pub fn as_shell(&self) -> String {
        let line = |(name, value): (&&str, &Option<String>)| match value {
            Some(value) => format!("export {name}='{}'", value.replace('\'', r"'\''")),
            None => format!("unset {name}"),
        };
        self.variables
            .iter()
            .map(line)
            .collect::<Vec<_>>()
            .join("\n")
    }
}

/// The settings that a job may make otherwise.
fn defaults(rails: &[Published], tos: Option<u8>) -> impl Iterator<Item = (&'static str, String)> {
    let is_ipv6 = rails
        .iter()
        .all(|rail| rail.address.is_some_and(|address| address.is_ipv6()));
    let wanted = [
        // Left to itself, Open MPI takes UCX only for an mlx driver, and falls back to TCP in silence.
        Some(("OMPI_MCA_pml", "ucx")),
        Some(("OMPI_MCA_pml_ucx_devices", "any")),
        is_ipv6.then_some(("NCCL_IB_ADDR_FAMILY", "AF_INET6")),
        // With this check, UCX 1.13 drops every datagram that Soft-RoCE delivers.
        rails
            .iter()
            .any(|rail| rail.is_soft)
            .then_some(("UCX_UD_VERBS_ETH_DGID_CHECK", "n")),
    ];
    // NCCL and UCX connect by plain verbs, which rdma_cm's default does not reach.
    let classes = tos.into_iter().flat_map(|tos| {
        [TRAFFIC_CLASS, "UCX_IB_TRAFFIC_CLASS"].map(|name| (name, tos.to_string()))
    });
    let all = wanted
        .into_iter()
        .flatten()
        .map(|(name, value)| (name, value.to_owned()))
        .chain(classes);
    all.filter(|(name, value)| env::var_os(name).is_none_or(|own| own == value.as_str()))
}

impl Published {
    fn problem(&self) -> Option<String> {
        let Self {
            interface,
            device,
            address,
            gid_index: None,
            ..
        } = self
        else {
            return None;
        };
        let cause = address.map_or(format!("{interface} has no address to use"), |address| {
            format!("{device} has no RoCE v2 GID for {address} of {interface}")
        });
        Some(format!(
            "{cause}, so {GID_INDEX} is unset: run `railyard doctor NAMESPACE/POD` on the node"
        ))
    }
}
