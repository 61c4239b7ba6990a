//! The `ipam` section and what else a call says about addresses, as types that cannot hold a bad value.

mod files;
pub(crate) mod keys;
mod namespace;
mod ranges;
mod request;
pub(crate) mod syntax;

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use log::LevelFilter;
use model::{Config, ErrorKind, WithKind};
use serde_json::Value;

use crate::node::{Identity, LocalNode};
use crate::store::Location;
pub use files::{FLAT_FILE, KUBECONFIG};
use keys::Keys;
pub use keys::{List, MAX_ADDRESSES};
pub use ranges::{Addressing, PfSubnet, Range, RangeSource, Tor};
pub use request::{AddressRequest, PfSelector, RequestedAddress};
pub use syntax::{parse_address, parse_cidr};

/// The variable by which a sweep tells the IPAM that it may run in a container, where kubeconfigs only look removed.
pub const IN_SWEEP: &str = "RAILYARD_IN_SWEEP";
/// The environment variable that overrides the node's name.
pub const NODE_NAME: &str = "NODENAME";
const TIMEOUT: Duration = Duration::from_secs(20);

/// Whose habits a config is read with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompatMode {
    /// Unknown keys and bad bounds are refused.
    Railyard,
    /// They are ignored, as whereabouts ignores them.
    Whereabouts,
}

impl CompatMode {
    /// The dialect of the executable with this file name.
    pub fn from_plugin_name(plugin_name: &str) -> Self {
        if plugin_name == "whereabouts" {
            Self::Whereabouts
        } else {
            Self::Railyard
        }
    }
}

/// What becomes of a config's mistakes: they are refused, or noted and let pass as whereabouts would.
#[derive(Debug)]
struct Leniency {
    compat_mode: CompatMode,
    ignored: RefCell<Vec<String>>,
}

impl Leniency {
    fn new(compat_mode: CompatMode) -> Self {
        Self {
            compat_mode,
            ignored: RefCell::default(),
        }
    }

    fn tolerate<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match (outcome, self.compat_mode) {
            (Err(error), CompatMode::Whereabouts) => {
                self.ignored.borrow_mut().push(format!("{error:#}"));
                Ok(None)
            }
            (outcome, _) => outcome.map(Some),
        }
    }

    fn decode(&self, object: &Value, path: &str) -> Result<Keys> {
        if self.compat_mode == CompatMode::Railyard {
            return model::decode_strictly(object, path);
        }
        let (keys, unknown) = model::decode_with_ignored_keys(object, path)?;
        self.ignored
            .borrow_mut()
            .extend(unknown.iter().map(ToString::to_string));
        Ok(keys)
    }
}

/// What every verb needs: where the Leases and records are, and who this node is.
#[derive(Clone, Debug)]
pub struct IpamSettings {
    /// The store.
    pub store: Location,
    /// The kubeconfig, which node labels need even with the file store.
    pub kubeconfig: PathBuf,
    /// `kubernetes.namespace`.
    namespace: Option<String>,
    /// `dataDir`.
    pub data_dir: PathBuf,
    /// The node's name.
    pub node_name: String,
    /// How long one verb may take.
    pub timeout: Duration,
    /// `log_level`.
    pub log_level: LevelFilter,
    /// `log_file`.
    pub log_file: Option<PathBuf>,
}

/// The `ipam` section with the flat file's defaults, before its ranges are made sense of.
#[derive(Debug)]
pub struct IpamSection {
    keys: Keys,
    leniency: Leniency,
    flat_files: Vec<PathBuf>,
}

impl IpamSection {
    /// Reads the section of one plugin's config.
    pub fn read(config: &Config, compat_mode: CompatMode) -> Result<Self> {
        let Some(object) = config.get("ipam") else {
            return Err(
                ErrorKind::InvalidConfig.error("ipam is missing: add it, with a type and a range")
            );
        };
        let leniency = Leniency::new(compat_mode);
        let keys = leniency.decode(object, "ipam")?;
        let flat_files = files::flat_files(keys.configuration_path.as_deref());
        let flat = files::flat_keys(&flat_files, compat_mode, |flat| {
            leniency.decode(flat.as_json(), "")
        })?;
        Ok(Self {
            keys: keys.or(flat),
            leniency,
            flat_files,
        })
    }

    /// Reads what can be read of it, for a DEL. A flat file that is not JSON is an error: it may name the store.
    pub fn salvage(config: &Config, compat_mode: CompatMode) -> Result<Self> {
        if let Ok(section) = Self::read(config, compat_mode) {
            return Ok(Self {
                leniency: Leniency::new(CompatMode::Whereabouts),
                ..section
            });
        }
        let keys = Keys::salvaged_from(config.get("ipam"));
        let flat_files = files::flat_files(keys.configuration_path.as_deref());
        let flat = files::flat_keys(&flat_files, compat_mode, |flat| {
            Ok(Keys::salvaged_from(Some(flat.as_json())))
        })?;
        Ok(Self {
            keys: keys.or(flat),
            leniency: Leniency::new(CompatMode::Whereabouts),
            flat_files,
        })
    }

    /// The settings. `node_name` is the value of [`NODE_NAME`]; without it, the name comes from the node's files.
    pub fn settings(&self, node_name: Option<OsString>) -> Result<IpamSettings> {
        let keys = &self.keys;
        let kubeconfig = keys
            .kubernetes
            .kubeconfig
            .clone()
            .unwrap_or(KUBECONFIG.into());
        let data_dir = keys
            .data_dir
            .as_ref()
            .map_or(model::DEFAULT_DATA_DIR.into(), |directory| {
                directory.0.clone()
            });
        let is_on_files = self
            .leniency
            .tolerate(is_file_store(keys.datastore.as_deref()))
            .with_kind(ErrorKind::InvalidConfig)?;
        let store = match is_on_files {
            Some(true) => Location::Directory(data_dir.join("leases")),
            _ => Location::Kubeconfig(kubeconfig.clone()),
        };
        let level = self
            .leniency
            .tolerate(keys.log_level.as_deref().map(log_level).transpose());
        let usual_level = if keys.log_file.is_some() {
            LevelFilter::Info
        } else {
            LevelFilter::Warn
        };
        let node_name = match node_name.filter(|name| !name.is_empty()) {
            Some(name) => name.to_string_lossy().trim().to_owned(),
            None => {
                files::node_name(&[keys.configuration_path.as_slice(), &self.flat_files].concat())?
            }
        };
        Ok(IpamSettings {
            store,
            kubeconfig,
            namespace: keys.kubernetes.namespace.clone(),
            data_dir,
            node_name,
            timeout: keys.timeout.map_or(TIMEOUT, |timeout| timeout.0),
            log_level: level
                .with_kind(ErrorKind::InvalidConfig)?
                .flatten()
                .unwrap_or(usual_level),
            log_file: keys.log_file.clone(),
        })
    }

    /// The ranges, and all else that goes into a result.
    pub fn addressing(self) -> Result<Addressing> {
        Addressing::from_keys(self.keys, self.leniency).with_kind(ErrorKind::InvalidConfig)
    }
}

impl IpamSettings {
    /// This node, with its records.
    pub fn node(&self) -> Result<LocalNode> {
        let identity = Identity::for_this_machine(self.node_name.clone())?;
        Ok(LocalNode::new(
            identity,
            &self.data_dir,
            self.store.clone(),
            self.timeout / 2,
        ))
    }
}

/// Refuses a flat file as every ADD under whereabouts' name would, or returns the keys that only that name ignores.
pub fn validate_flat_file(object: &Value) -> Result<Vec<String>> {
    let leniency = Leniency::new(CompatMode::Whereabouts);
    leniency.decode(object, "")?;
    Ok(leniency.ignored.into_inner())
}

/// The JSON Schema of the `ipam` section.
pub fn schema() -> schemars::Schema {
    model::schema::for_type::<Keys>()
}

fn is_file_store(datastore: Option<&str>) -> Result<bool> {
    match datastore.map(str::to_ascii_lowercase).as_deref() {
        None | Some("kubernetes") => Ok(false),
        Some("file") => Ok(true),
        Some(_) => bail!(
            "ipam.datastore is {:?}: use kubernetes or file",
            datastore.unwrap_or_default()
        ),
    }
}

fn log_level(name: &str) -> Result<LevelFilter> {
    Ok(match name.to_ascii_lowercase().as_str() {
        "debug" => LevelFilter::Debug,
        "verbose" | "info" => LevelFilter::Info,
        "warn" | "warning" => LevelFilter::Warn,
        "error" => LevelFilter::Error,
        "panic" => LevelFilter::Off,
        _ => bail!("ipam.log_level is {name:?}: use debug, verbose, info, warning, error or panic"),
    })
}
