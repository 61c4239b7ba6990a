//! The `ipam` section and what else a call says about addresses, as types that cannot hold a bad value.

mod files;
pub(crate) mod keys;

mod ranges;
mod request;
mod settings;
pub(crate) mod syntax;

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use log::LevelFilter;
use model::{Config, ErrorKind, WithKind};
use serde_json::Value;

use crate::store::Location;
pub use files::{FLAT_FILE, KUBECONFIG};
use files::{WHEREABOUTS_KUBECONFIG, is_installed};
use keys::Keys;
pub use keys::{List, MAX_ADDRESSES, Reserve};
pub(crate) use ranges::in_family;
pub use ranges::{Addressing, PfSubnet, Range, RangeSource, Tor};
pub use request::{AddressRequest, PfSelector, RequestedAddress};
pub use settings::IpamSettings;
use settings::NAMESPACE_REMEDY;
pub use syntax::{parse_address, parse_cidr};

/// The variable by which a sweep tells the IPAM that it may run in a container, where kubeconfigs only look removed.
pub const IN_SWEEP: &str = "RAILYARD_IN_SWEEP";
/// The environment variable that overrides the node's name.
pub const NODE_NAME: &str = "NODENAME";
const TIMEOUT: Duration = Duration::from_secs(20);

/// Whether a config is read by Railyard's rules or by whereabouts'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompatMode {
    /// Unknown keys and bad bounds are refused.
    Railyard,
    /// Unknown keys and bad bounds are ignored, as whereabouts ignores them.
    Whereabouts,
}

impl CompatMode {
    /// The mode of the executable with this file name.
    pub fn from_plugin_name(plugin_name: &str) -> Self {
        if plugin_name == "whereabouts" {
            Self::Whereabouts
        } else {
            Self::Railyard
        }
    }
}

/// Refuses a config's mistakes, or notes and ignores them as whereabouts would.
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

/// The `ipam` section with the flat file's defaults, before the ranges are validated.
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

    /// Reads the valid keys of the section, for a DEL. A flat file that is not JSON is an error, as it may name the store.
    pub fn salvage(config: &Config, compat_mode: CompatMode) -> Result<Self> {
        let leniency = Leniency::new(CompatMode::Whereabouts);
        if let Ok(section) = Self::read(config, compat_mode) {
            return Ok(Self {
                leniency,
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
            leniency,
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

    /// `reserve`.
    pub fn reserve(&self) -> Reserve {
        self.keys.reserve.unwrap_or_default()
    }

    /// The ranges, and all else that goes into a result.
    pub fn addressing(self) -> Result<Addressing> {
        // No agent would give such an address back once its device or its range is gone.
        if self.reserve() == Reserve::Device
            && is_file_store(self.keys.datastore.as_deref()).unwrap_or_default()
        {
            return Err(ErrorKind::InvalidConfig.error(
                "ipam.reserve is \"device\", which needs a cluster, and ipam.datastore is \"file\": remove one of them",
            ));
        }
        Addressing::from_keys(self.keys, self.leniency).with_kind(ErrorKind::InvalidConfig)
    }

    /// Says how the config may lead to another namespace on a node, as far as can be told without access to the node.
    pub fn foreign_kubeconfig(&self) -> Option<String> {
        let keys = &self.keys;
        if keys.kubernetes.namespace.is_some()
            || is_file_store(keys.datastore.as_deref()).unwrap_or_default()
        {
            return None;
        }
        let is_linked = |path: &Path| {
            self.leniency.compat_mode == CompatMode::Whereabouts && path == WHEREABOUTS_KUBECONFIG
        };
        let is_usual =
            |path: &Path| path.with_file_name("") == Path::new(KUBECONFIG).with_file_name("");
        let cause = match (&keys.kubernetes.kubeconfig, &keys.configuration_path) {
            (Some(path), _) if !is_installed(path) && !is_linked(path) => {
                format!(
                    "ipam.kubernetes.kubeconfig is {path:?}, which is not the one that Railyard installs"
                )
            }
            (_, Some(path))
                if !path.exists()
                    && !is_usual(path)
                    && !is_linked(&path.with_extension("kubeconfig")) =>
            {
                format!(
                    "ipam.configuration_path is {path:?}, a flat file that may name another kubeconfig"
                )
            }
            _ => return None,
        };
        Some(format!(
            "{cause}, and ADD refuses one of another namespace: {NAMESPACE_REMEDY}"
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
