//! ib-sriov-cni's keys.

use anyhow::{Context, Error, Result, ensure};
use model::{Config, ErrorKind, WithKind};
use netlink::Guid;
use schemars::JsonSchema;
use serde::Deserialize;

use vf::VfRequest;

use super::{DeviceCompatMode, PodArgs};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InfinibandKeys {
    guid: Option<PortGuid>,
    /// The partition into which the subnet manager is to have put the VF, in hex.
    pkey: Option<String>,
    ib_kubernetes_enabled: bool,
    vfio_pci_mode: bool,
    runtime_config: RuntimeGuid,
    args: PodArgs<PodInfinibandKeys>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct RuntimeGuid {
    #[serde(rename = "infinibandGUID")]
    guid: Option<PortGuid>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct PodInfinibandKeys {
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

pub fn parse(config: &Config, request: &mut VfRequest, warnings: &mut Vec<String>) -> Result<()> {
    let keys: InfinibandKeys = config.decode()?;
    request.guid = keys
        .runtime_config
        .guid
        .or(keys.args.cni.guid)
        .or(keys.guid)
        .map(|guid| guid.0);
    if let Some(pkey) = keys.pkey {
        match pkey.parse().with_context(|| format!("pkey is {pkey:?}")) {
            Err(error) if request.compat_mode == DeviceCompatMode::IbSriov => {
                warnings.push(format!("{error:#}"))
            }
            parsed => request.partition = Some(parsed.with_kind(ErrorKind::InvalidConfig)?),
        }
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
