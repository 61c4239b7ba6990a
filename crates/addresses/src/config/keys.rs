//! The keys under `ipam`, each checked on its own.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, iter};

use anyhow::{Context, Error, Result, bail};
use model::{AbsolutePath, Config, Dns, Route};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::{Value, json};

use super::syntax::{AddressText, Cidr, Excluded, Offset, Offsets, PfGateway, RangeText};
use crate::node::Labels;

/// A list with a stated limit, far above real use.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(extend("maxItems" = MAX))]
pub struct List<T, const MAX: usize>(pub Vec<T>);

impl<T, const MAX: usize> Default for List<T, MAX> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>, const MAX: usize> Deserialize<'de> for List<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de, T: Deserialize<'de>, const MAX: usize> Visitor<'de> for List<T, MAX> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list")
    }

    /// Entries past the limit are only counted, since a decoded entry can be far larger than its text.
    fn visit_seq<A: SeqAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while self.0.len() < MAX {
            let Some(entry) = entries.next_element()? else {
                return Ok(self);
            };
            self.0.push(entry);
        }
        match iter::from_fn(|| entries.next_element::<IgnoredAny>().ok()?).count() {
            0 => Ok(self),
            more => Err(de::Error::custom(format_args!(
                "list at most {MAX} entries, not {}",
                MAX + more
            ))),
        }
    }
}

/// Any value.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub struct Ignored(#[schemars(with = "Value")] IgnoredAny);

/// The most addresses that one interface may ask for, from each source.
pub const MAX_ADDRESSES: usize = 64;
type Exclusions<T> = List<T, 65_536>;
type Routes = List<Route, 1024>;

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "f64", extend("minimum" = 0.1, "maximum" = 35))]
pub struct Timeout(pub Duration);

impl TryFrom<Value> for Timeout {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let seconds = value
            .as_f64()
            .filter(|seconds| (0.1..=35.0).contains(seconds));
        Ok(Self(Duration::from_secs_f64(seconds.context(
            "write a number of seconds from 0.1 to 35, without quotes",
        )?)))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "u8", extend("minimum" = 1, "maximum" = 128))]
pub struct PrefixLength(pub u8);

impl TryFrom<Value> for PrefixLength {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        Ok(Self(
            model::text::parse_number(&value, 1..=128)?.try_into()?,
        ))
    }
}

/// What an address stays with.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, JsonSchema,
)]
#[serde(try_from = "String")]
#[schemars(with = "String", extend("examples" = ["pod", "device"]))]
pub enum Reserve {
    /// The pod's interface, until its DEL.
    #[default]
    Pod,
    /// The device, from one pod to the next.
    Device,
}

impl TryFrom<String> for Reserve {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "pod" => Ok(Self::Pod),
            "device" => Ok(Self::Device),
            _ => bail!("use pod or device"),
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Keys {
    pub range: Option<RangeText>,
    // Text, because under whereabouts' name a bound that is not an address is ignored.
    pub range_start: Option<String>,
    pub range_end: Option<String>,
    #[serde(rename = "ipRanges")]
    pub ip_ranges: List<RangeKeys, MAX_ADDRESSES>,
    pub tors: List<TorKeys, 8192>,
    pub pf_subnet: Option<PfSubnetKeys>,
    pub exclude: Exclusions<Excluded>,
    pub gateway: Option<AddressText>,
    pub routes: Routes,
    pub dns: Dns,
    pub addresses: List<StaticKeys, MAX_ADDRESSES>,
    pub allow_unmanaged_ips: Option<bool>,
    pub network_name: Option<String>,
    pub reserve: Option<Reserve>,
    pub datastore: Option<String>,
    pub kubernetes: KubernetesKeys,
    #[serde(rename = "dataDir")]
    pub data_dir: Option<AbsolutePath>,
    pub configuration_path: Option<PathBuf>,
    pub timeout: Option<Timeout>,
    pub log_file: Option<PathBuf>,
    pub log_level: Option<String>,
    // The rest are accepted and have no effect.
    r#type: Ignored,
    name: Ignored,
    enable_overlapping_ranges: Ignored,
    node_slice_size: Ignored,
    leader_lease_duration: Ignored,
    leader_renew_deadline: Ignored,
    leader_retry_period: Ignored,
    sleep_for_race: Ignored,
    reconciler_cron_expression: Ignored,
    etcd_host: Ignored,
    etcd_username: Ignored,
    etcd_password: Ignored,
    etcd_key_file: Ignored,
    etcd_cert_file: Ignored,
    etcd_ca_cert_file: Ignored,
}

impl Keys {
    /// The keys of an object that can be decoded: teardown must not wait for an edited config to be right.
    pub fn salvaged_from(object: Option<&Value>) -> Self {
        let decode =
            |object: Value| Config::parse(object.to_string().as_bytes(), "ipam")?.decode::<Self>();
        let entries = object.and_then(Value::as_object).into_iter().flatten();
        let each = entries.filter_map(|(key, value)| decode(json!({key: value})).ok());
        each.fold(Self::default(), |earlier, later| later.or(earlier))
    }

    /// These keys, with the flat file's in place of those that are absent or empty.
    pub fn or(self, mut flat: Self) -> Self {
        fn list<T, const MAX: usize>(own: List<T, MAX>, flat: List<T, MAX>) -> List<T, MAX> {
            if own.0.is_empty() { flat } else { own }
        }
        // A config that chooses its ranges in one way takes none of another way from the flat file.
        let by_pf = !self.tors.0.is_empty() || self.pf_subnet.is_some();
        let has_ranges = by_pf || self.range.is_some() || !self.ip_ranges.0.is_empty();
        if by_pf {
            flat.range = None;
            flat.range_start = None;
            flat.range_end = None;
            flat.ip_ranges = List::default();
        }
        Self {
            range: self.range.or(flat.range),
            range_start: self.range_start.or(flat.range_start),
            range_end: self.range_end.or(flat.range_end),
            ip_ranges: list(self.ip_ranges, flat.ip_ranges),
            tors: if has_ranges { self.tors } else { flat.tors },
            pf_subnet: if has_ranges {
                self.pf_subnet
            } else {
                flat.pf_subnet
            },
            exclude: list(self.exclude, flat.exclude),
            gateway: self.gateway.or(flat.gateway),
            routes: list(self.routes, flat.routes),
            dns: if self.dns == Dns::default() {
                flat.dns
            } else {
                self.dns
            },
            addresses: list(self.addresses, flat.addresses),
            allow_unmanaged_ips: self.allow_unmanaged_ips.or(flat.allow_unmanaged_ips),
            network_name: self.network_name.or(flat.network_name),
            reserve: self.reserve.or(flat.reserve),
            datastore: self.datastore.or(flat.datastore),
            kubernetes: KubernetesKeys {
                kubeconfig: self.kubernetes.kubeconfig.or(flat.kubernetes.kubeconfig),
                namespace: self.kubernetes.namespace.or(flat.kubernetes.namespace),
                k8s_api_root: self.kubernetes.k8s_api_root,
            },
            data_dir: self.data_dir.or(flat.data_dir),
            configuration_path: self.configuration_path.or(flat.configuration_path),
            timeout: self.timeout.or(flat.timeout),
            log_file: self.log_file.or(flat.log_file),
            log_level: self.log_level.or(flat.log_level),
            // Each is named, so that a new key does not compile until it is merged.
            r#type: self.r#type,
            name: self.name,
            enable_overlapping_ranges: self.enable_overlapping_ranges,
            node_slice_size: self.node_slice_size,
            leader_lease_duration: self.leader_lease_duration,
            leader_renew_deadline: self.leader_renew_deadline,
            leader_retry_period: self.leader_retry_period,
            sleep_for_race: self.sleep_for_race,
            reconciler_cron_expression: self.reconciler_cron_expression,
            etcd_host: self.etcd_host,
            etcd_username: self.etcd_username,
            etcd_password: self.etcd_password,
            etcd_key_file: self.etcd_key_file,
            etcd_cert_file: self.etcd_cert_file,
            etcd_ca_cert_file: self.etcd_ca_cert_file,
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KubernetesKeys {
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's namespace, where that is meant to differ from the one that Railyard is installed in.
    pub namespace: Option<String>,
    k8s_api_root: Ignored,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct StaticKeys {
    pub address: Cidr,
    pub gateway: Option<AddressText>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct RangeKeys {
    pub range: RangeText,
    pub range_start: Option<AddressText>,
    pub range_end: Option<AddressText>,
    #[serde(default)]
    pub exclude: Exclusions<Excluded>,
    pub gateway: Option<AddressText>,
    #[serde(default)]
    pub routes: Routes,
}

impl RangeKeys {
    /// A range with only its bounds.
    pub fn bare(
        range: RangeText,
        range_start: Option<AddressText>,
        range_end: Option<AddressText>,
    ) -> Self {
        Self {
            range,
            range_start,
            range_end,
            exclude: List::default(),
            gateway: None,
            routes: List::default(),
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TorKeys {
    pub name: Option<String>,
    pub rail: Option<String>,
    pub range: Option<RangeText>,
    pub range_start: Option<AddressText>,
    pub range_end: Option<AddressText>,
    #[serde(rename = "ipRanges")]
    pub ip_ranges: List<RangeKeys, MAX_ADDRESSES>,
    pub exclude: Exclusions<Excluded>,
    pub gateway: Option<AddressText>,
    pub routes: Routes,
    pub pf_addresses: Vec<Excluded>,
    pub pfs: Vec<String>,
    pub switches: Vec<String>,
    pub nodes: Vec<String>,
    pub node_labels: Labels,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct PfSubnetKeys {
    pub ipv4: Option<OffsetKeys>,
    pub ipv6: Option<OffsetKeys>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OffsetKeys {
    pub within: Option<Cidr>,
    pub vf_prefix: Option<PrefixLength>,
    pub first_block: u32,
    pub rail_prefix: Option<PrefixLength>,
    pub range_start: Option<Offset>,
    pub range_end: Option<Offset>,
    pub exclude: Exclusions<Offsets>,
    pub gateway: Option<PfGateway>,
    pub routes: Routes,
}
