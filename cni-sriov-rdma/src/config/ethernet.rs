//! sriov-cni's keys.

use anyhow::{Context, Error, Result, ensure};
use cni::Arguments;
use model::{Config, ErrorKind, WithKind, text};
use netlink::{Mac, VfSetting, VlanProtocol};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use vf::VfRequest;

use super::DeviceCompatMode;

#[derive(Deserialize, JsonSchema)]
pub struct EthernetKeys {
    vlan: Option<UpTo<4094>>,
    #[serde(rename = "vlanQoS")]
    qos: Option<UpTo<7>>,
    #[serde(rename = "vlanProto")]
    protocol: Option<VlanProtocol>,
    mac: Option<LinkMac>,
    min_tx_rate: Option<u32>,
    max_tx_rate: Option<u32>,
    spoofchk: Option<String>,
    trust: Option<String>,
    #[serde(default, rename = "runtimeConfig")]
    runtime: RuntimeMac,
}

impl EthernetKeys {
    fn vlan(&self) -> Result<Option<VfSetting>> {
        let qos = self.qos.map_or(0, |qos| qos.0).try_into()?;
        let protocol = self.protocol.unwrap_or_default();
        let needs_a_tag = |key: &str| {
            Err(ErrorKind::InvalidConfig.error(format_args!(
                "{key}, which needs a VLAN tag: set vlan to 1 to 4094"
            )))
        };
        match self.vlan.map(|id| id.0) {
            None | Some(0) if qos != 0 => needs_a_tag(&format!("vlanQoS is {qos}")),
            None | Some(0) if protocol == VlanProtocol::Dot1Ad => {
                needs_a_tag("vlanProto is \"802.1ad\"")
            }
            id => Ok(id.map(|id| VfSetting::Vlan { id, qos, protocol })),
        }
    }

    /// The kernel takes both rates at once, so giving one zeroes the other.
    fn rate(&self) -> Result<Option<VfSetting>> {
        let (min, max) = (self.min_tx_rate.unwrap_or(0), self.max_tx_rate.unwrap_or(0));
        if max != 0 && min > max {
            let message =
                format!("min_tx_rate is {min}, above max_tx_rate, which is {max}: lower it");
            return Err(ErrorKind::InvalidConfig.error(message));
        }
        Ok(self
            .min_tx_rate
            .or(self.max_tx_rate)
            .map(|_| VfSetting::Rate { min, max }))
    }
}

#[derive(Default, Deserialize, JsonSchema)]
struct RuntimeMac {
    mac: Option<LinkMac>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "i64", extend("minimum" = 0, "maximum" = MAX))]
struct UpTo<const MAX: u16>(u16);

impl<const MAX: u16> TryFrom<Value> for UpTo<MAX> {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let number = text::parse_number(&value, 0..=MAX.into());
        ensure!(
            number.is_ok() || !value.is_i64(),
            "use 1 to {MAX}, or 0 for none"
        );
        Ok(Self(number?.try_into()?))
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "Mac")]
#[schemars(with = "String")]
struct LinkMac(Mac);

impl TryFrom<Mac> for LinkMac {
    type Error = Error;

    fn try_from(mac: Mac) -> Result<Self> {
        ensure!(
            mac.is_assignable(),
            "a link cannot have a zero or multicast address; use one like 02:40:00:00:00:01"
        );
        Ok(Self(mac))
    }
}

/// Adds a warning for each mistake that is tolerated, as sriov-cni tolerates it.
pub fn parse(
    config: &Config,
    arguments: &Arguments,
    request: &mut VfRequest,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let keys: EthernetKeys = config.decode()?;
    let mut switch = |key, text: &str| match text.to_lowercase().as_str() {
        "on" => Ok(true),
        "off" => Ok(false),
        _ if request.compat_mode == DeviceCompatMode::Sriov => {
            warnings.push(format!(
                "{key} is {text:?}, which sriov takes for \"off\": write on or off"
            ));
            Ok(false)
        }
        _ => Err(ErrorKind::InvalidConfig.error(format!("{key} is {text:?}: use one of on, off"))),
    };
    let settings = &mut request.settings;
    settings.extend(keys.vlan()?);
    settings.extend(keys.rate()?);
    if let Some(text) = &keys.spoofchk {
        settings.push(VfSetting::SpoofCheck(switch("spoofchk", text)?));
    }
    if let Some(text) = &keys.trust {
        settings.push(VfSetting::Trust(switch("trust", text)?));
    }
    let mut mac = keys.runtime.mac;
    if let (None, Some(text)) = (mac, arguments.get("MAC")) {
        let parsed = text.parse::<Mac>().and_then(LinkMac::try_from);
        mac = Some(
            parsed
                .with_context(|| format!("MAC in CNI_ARGS is {text:?}"))
                .with_kind(ErrorKind::BadEnvironment)?,
        );
    }
    request.mac = mac.or(keys.mac).map(|mac| mac.0);
    Ok(())
}
