//! The variables through which a runtime says what to do.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use model::{Attachment, ErrorKind, InterfaceName, Version, WithKind};

/// A process's name and variables. Tests make their own.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// The file name under which the executable was started.
    pub invoked_as: String,
    /// The variables, which a delegate receives too.
    pub variables: BTreeMap<OsString, OsString>,
}

impl Environment {
    /// The environment of this process.
    pub fn current() -> Self {
        let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        let invoked_as = program
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        Self {
            invoked_as,
            variables: std::env::vars_os().collect(),
        }
    }

    /// A variable's value, unless it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&OsString> {
        self.variables
            .get(&OsString::from(name))
            .filter(|value| !value.is_empty())
    }

    /// A variable's value as text; empty if the variable is unset.
    pub(crate) fn text(&self, name: &str) -> Cow<'_, str> {
        self.get(name)
            .map(|value| value.to_string_lossy())
            .unwrap_or_default()
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }

    /// Names all missing variables at once, so that a caller needs one more try and not three.
    pub(crate) fn require(&self, names: &[&str]) -> Result<()> {
        let missing: Vec<&str> = names
            .iter()
            .copied()
            .filter(|name| self.get(name).is_none())
            .collect();
        if missing.is_empty() {
            return Ok(());
        }
        Err(ErrorKind::BadEnvironment.error(format_args!(
            "required variables are empty: set {}",
            missing.join(", ")
        )))
    }

    pub(crate) fn parse<T: FromStr<Err = Error>>(&self, name: &str) -> Result<T> {
        let text = self.text(name);
        text.parse()
            .with_context(|| format!("{name} is {text:?}"))
            .with_kind(ErrorKind::BadEnvironment)
    }

    pub(crate) fn attachment(&self) -> Result<Attachment> {
        self.require(&["CNI_CONTAINERID", "CNI_IFNAME"])?;
        Ok(Attachment {
            container_id: self.parse("CNI_CONTAINERID")?,
            ifname: self.parse("CNI_IFNAME")?,
        })
    }

    pub(crate) fn has_unusable_ifname(&self) -> bool {
        self.get("CNI_IFNAME").is_some() && self.parse::<InterfaceName>("CNI_IFNAME").is_err()
    }

    /// `CNI_NETNS`, unless it is the plugin's own namespace, where a pod's settings would break the node.
    pub(crate) fn pod_namespace(&self) -> Option<&Path> {
        let path = Path::new(self.get("CNI_NETNS")?);
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let is_own =
            identity(path).is_some_and(|pod| Some(pod) == identity(Path::new("/proc/self/ns/net")));
        let overridden = self
            .get("CNI_NETNS_OVERRIDE")
            .is_some_and(|flag| flag == "1" || flag.eq_ignore_ascii_case("true"));
        (!is_own || overridden).then_some(path)
    }
}

/// A value of `CNI_COMMAND` that comes with a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Add,
    Del,
    Check,
    Gc,
    Status,
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Add => "ADD",
            Self::Del => "DEL",
            Self::Check => "CHECK",
            Self::Gc => "GC",
            Self::Status => "STATUS",
        }
    }

    pub fn since(self) -> Version {
        match self {
            Self::Add | Self::Del => Version::V0_1_0,
            Self::Check => Version::V0_4_0,
            Self::Gc | Self::Status => Version::V1_1_0,
        }
    }
}

impl FromStr for Verb {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let verbs = [Self::Add, Self::Del, Self::Check, Self::Gc, Self::Status];
        verbs
            .into_iter()
            .find(|verb| verb.as_str() == text)
            .context("use ADD, DEL, CHECK, GC, STATUS or VERSION")
    }
}
