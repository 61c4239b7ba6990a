//! The config, under each of the plugin's four names.

mod ethernet;
mod infiniband;
mod rdma;
pub mod schema;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use cni::{Arguments, Call};
use log::LevelFilter;
use model::{AbsolutePath, Config, DEFAULT_DATA_DIR, ErrorKind, UnknownKeys, text};
use netlink::{VfLinkState, VfSetting};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use topology::DeviceId;
use vf::{JournalStore, RdmaName, Request, Role};

/// After its PF was down, an `igbvf` or `ixgbevf` VF may need a reset, which its driver allows only every 10 s.
const READY_TIMEOUT: Duration = Duration::from_secs(15);
const PROBE_TIMEOUT: Duration = Duration::from_millis(300);

/// Its top-level keys, but for those that every plugin has.
const KEYS: [&str; 21] = [
    "dataDir",
    "readyTimeoutMs",
    "mtu",
    "link_state",
    "vlan",
    "vlanQoS",
    "vlanProto",
    "mac",
    "min_tx_rate",
    "max_tx_rate",
    "spoofchk",
    "trust",
    "guid",
    "ibKubernetesEnabled",
    "vfioPciMode",
    "rdma",
    "rdmaQoS",
    "rdmaIsolation",
    "probe",
    "logLevel",
    "logFile",
];
/// The IPAM's keys that decide which address a pod gets, and where its traffic goes.
const IPAM_KEYS: [&str; 8] = [
    "range",
    "range_start",
    "range_end",
    "ipRanges",
    "tors",
    "exclude",
    "gateway",
    "routes",
];

/// The name that the plugin was started under, which decides the keys that it reads and their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompatMode {
    Railyard,
    Sriov,
    Rdma,
    IbSriov,
}

impl CompatMode {
    pub fn of(call: &Call) -> Self {
        let names = [
            ("sriov", Self::Sriov),
            ("rdma", Self::Rdma),
            ("ib-sriov", Self::IbSriov),
        ];
        names
            .into_iter()
            .find(|(name, _)| call.is_invoked_as(name))
            .map_or(Self::Railyard, |(_, compat_mode)| compat_mode)
    }

    pub fn role(self) -> Role {
        if self == Self::Rdma {
            Role::RdmaOnly
        } else {
            Role::Function
        }
    }

    /// Whether it reads the keys of the upstream plugin `other`. A pod's arguments reach every plugin of a chain.
    fn speaks_for(self, other: Self) -> bool {
        self == other || self == Self::Railyard
    }
}

/// Everything that ADD needs from a config.
#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    pub compat_mode: CompatMode,
    pub device: Option<DeviceId>,
    pub request: Request,
    pub readiness: Readiness,
    pub device_info: Option<PathBuf>,
    /// The mistakes that it lets pass, as upstream does.
    pub warnings: Vec<String>,
}

/// What ADD waits for, and what it asks the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Readiness {
    pub timeout: Duration,
    /// Upstream's plugins go ahead without carrier.
    pub is_required: bool,
    pub expects_carrier: bool,
    /// Whether a link that has addresses from an IPAM takes none from a router.
    pub ignores_advertisements: bool,
    pub address_probe: AddressProbe,
    pub probes_gateway: bool,
    pub probe_timeout: Duration,
}

/// How the wire is asked whether a new address is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressProbe {
    Off,
    /// For a few milliseconds, and only a host that has the address counts.
    Brief,
    /// For `probe.timeoutMs`, and any answer counts.
    Strict,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Keys {
    /// Never `runtimeConfig.deviceID`, which a pod's author can choose.
    #[serde(rename = "deviceID")]
    #[schemars(
        with = "Option<String>",
        description = "A VF's PCI address. Multus fills it in."
    )]
    device: Option<DeviceId>,
    #[serde(rename = "dataDir")]
    _data_dir: Option<AbsolutePath>,
    ready_timeout_ms: Option<Milliseconds>,
    #[serde(default)]
    runtime_config: RuntimeKeys,
}

#[derive(Default, Deserialize, JsonSchema)]
struct RuntimeKeys {
    #[serde(rename = "CNIDeviceInfoFile")]
    device_info: Option<AbsolutePath>,
}

#[derive(Deserialize, JsonSchema)]
struct LinkKeys {
    mtu: Option<Mtu>,
    link_state: Option<VfLinkState>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct ProbeKeys {
    address: Option<bool>,
    gateway: bool,
    timeout_ms: Option<Milliseconds>,
}

/// `args.cni`, which a pod's author controls.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(bound = "T: Deserialize<'de> + Default")]
#[schemars(bound = "T: JsonSchema + Default")]
struct Args<T> {
    #[serde(default)]
    cni: T,
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "u32", extend("minimum" = 1, "maximum" = 30_000))]
struct Milliseconds(Duration);

impl TryFrom<Value> for Milliseconds {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let count = text::parse_number(&value, 1..=30_000)
            .map_err(|error| anyhow!("{error} (milliseconds)"))?;
        Ok(Self(Duration::from_millis(count.into())))
    }
}

/// None for 0: Go's zero value, which tools write for "not set".
#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "u32", extend("maximum" = 65_535))]
struct Mtu(Option<u32>);

impl TryFrom<Value> for Mtu {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        Ok(Self(
            Some(text::parse_number(&value, 0..=65_535)?).filter(|mtu| *mtu != 0),
        ))
    }
}

impl Settings {
    pub fn of(call: &Call) -> Result<Self> {
        Self::parse(CompatMode::of(call), &call.config, &call.arguments)
    }

    fn parse(compat_mode: CompatMode, config: &Config, arguments: &Arguments) -> Result<Self> {
        if compat_mode == CompatMode::Railyard {
            config.refuse_mistaken_keys(&KEYS, &IPAM_KEYS)?;
        }
        let keys: Keys = config.decode()?;
        let mut request = Request {
            role: compat_mode.role(),
            rdma: rdma::parse(compat_mode, config)?,
            ..Request::default()
        };
        let mut warnings = Vec::new();
        if compat_mode.speaks_for(CompatMode::Sriov) {
            warnings = ethernet::parse(compat_mode, config, arguments, &mut request)?;
        }
        if compat_mode.speaks_for(CompatMode::IbSriov) {
            infiniband::parse(compat_mode, config, &mut request, &mut warnings)?;
        }
        if request.role == Role::Function {
            let LinkKeys { mtu, link_state } = config.decode()?;
            request.mtu = mtu.and_then(|mtu| mtu.0);
            request.is_mtu_optional = compat_mode != CompatMode::Railyard;
            request.inherits_mtu = compat_mode == CompatMode::Railyard;
            request
                .settings
                .extend(link_state.map(VfSetting::LinkState));
        }
        warnings.extend(request.rdma.name.as_ref().and_then(RdmaName::warning));
        let probe: ProbeKeys = config
            .section("probe", UnknownKeys::Refuse)?
            .unwrap_or_default();
        let readiness = Readiness {
            is_required: compat_mode == CompatMode::Railyard || keys.ready_timeout_ms.is_some(),
            timeout: keys.ready_timeout_ms.map_or(READY_TIMEOUT, |given| given.0),
            expects_carrier: request.link_state() != Some(VfLinkState::Disable),
            ignores_advertisements: compat_mode == CompatMode::Railyard,
            address_probe: match probe.address {
                None => AddressProbe::Brief,
                Some(true) => AddressProbe::Strict,
                Some(false) => AddressProbe::Off,
            },
            probes_gateway: probe.gateway,
            probe_timeout: probe.timeout_ms.map_or(PROBE_TIMEOUT, |given| given.0),
        };
        let device_info = keys.runtime_config.device_info.map(|path| path.0);
        Ok(Self {
            compat_mode,
            device: keys.device,
            request,
            readiness,
            device_info,
            warnings,
        })
    }
}

pub fn missing_device() -> Error {
    ErrorKind::InvalidConfig.error(
        "deviceID is missing: give the NAD the annotation k8s.v1.cni.cncf.io/resourceName, and have the pod request \
         one of that resource for each attachment; without Multus, write a VF's PCI address. If the pod is already running, \
         this is a hot-plug, for which Multus passes no device: a VF cannot be added to a running pod, so create the \
         pod again",
    )
}

/// A `dataDir` that ADD would refuse holds nothing, so no other verb fails over it.
pub fn data_dir(call: &Call) -> PathBuf {
    let given: Option<AbsolutePath> = call
        .config
        .section("dataDir", UnknownKeys::Ignore)
        .unwrap_or_default();
    given.map_or(DEFAULT_DATA_DIR.into(), |path| path.0)
}

pub fn journal_store(call: &Call) -> JournalStore {
    JournalStore::new(&data_dir(call), &call.environment)
}

/// Starts the log. As upstream, it takes a value that it does not know for `info`.
pub fn start_log(call: &Call) {
    let text = |key| {
        call.config
            .get(key)
            .and_then(Value::as_str)
            .filter(|text| !text.is_empty())
    };
    let is_debug = call
        .config
        .get("args")
        .is_some_and(|args| args["cni"]["debug"] == true);
    let level = match text("logLevel").unwrap_or_default().to_lowercase().as_str() {
        _ if is_debug => LevelFilter::Debug,
        "debug" => LevelFilter::Debug,
        "warning" | "warn" => LevelFilter::Warn,
        "error" => LevelFilter::Error,
        "panic" => LevelFilter::Off,
        _ => LevelFilter::Info,
    };
    cni::logging::start(level, text("logFile").map(Path::new));
}
