//! ib-sriov-cni's keys.

use anyhow::{Context, Error, Result, ensure};
use model::{Config, ErrorKind, WithKind};
use netlink::Guid;
use schemars::JsonSchema;
use serde::Deserialize;
use topology::Partition;
use vf::VfRequest;

use super::{Args, CompatMode};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Keys {
    guid: Option<PortGuid>,
    /// The partition into which the subnet manager is to have put the VF, in hex.
    pkey: Option<String>,
    ib_kubernetes_enabled: bool,
    vfio_pci_mode: bool,
    runtime_config: RuntimeKeys,
    args: Args<PodKeys>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct RuntimeKeys {
    #[serde(rename = "infinibandGUID")]
    guid: Option<PortGuid>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct PodKeys {
    guid: Option<PortGuid>,
    /// ib-kubernetes sets this key once the subnet manager has put the GUID in the network's partition.
    #[serde(rename = "mellanox.infiniband.app")]
    handshake: Option<String>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "Guid")]
#[schemars(with = "String")]
struct PortGuid(Guid);

impl TryFrom<Guid> for PortGuid {
    type Error = Error;

    fn try_from(guid: Guid) -> Result<Self> {
        ensure!(
            !guid.is_blank(),
            "that GUID stands for none; use one like 02:40:00:ff:fe:00:00:01"
        );
        Ok(Self(guid))
    }
}

fn partition_of(pkey: &str) -> Result<Partition> {
    pkey.parse()
        .with_context(|| format!("pkey is {pkey:?}"))
        .with_kind(ErrorKind::InvalidConfig)
}

pub fn parse(
    compat_mode: CompatMode,
    config: &Config,
    request: &mut VfRequest,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let keys: Keys = config.decode()?;
    request.guid = keys
        .runtime_config
        .guid
        .or(keys.args.cni.guid)
        .or(keys.guid)
        .map(|guid| guid.0);
    match keys.pkey.as_deref().map(partition_of).transpose() {
        Ok(partition) => request.partition = partition,
        Err(error) if compat_mode == CompatMode::IbSriov => warnings.push(format!("{error:#}")),
        Err(error) => return Err(error),
    }
    request.needs_vfio = keys.vfio_pci_mode;

    if !keys.ib_kubernetes_enabled {
        return Ok(());
    }
    if keys.args.cni.handshake.as_deref() != Some("configured") {
        return Err(ErrorKind::TryLater.error(
            "ibKubernetesEnabled is true, and args.cni[\"mellanox.infiniband.app\"] is not \"configured\" yet: see that \
             ib-kubernetes is running, and try again",
        ));
    }
    if request.guid.is_none() {
        return Err(ErrorKind::InvalidConfig.error(
            "ibKubernetesEnabled is true, and the pod has no GUID: give the config \"capabilities\": \
             {\"infinibandGUID\": true}, and see the log of ib-kubernetes",
        ));
    }
    Ok(())
}
