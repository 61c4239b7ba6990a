//! A whole chain, run by upstream's `cnitool`.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::invocation::with_bounded_load;
use crate::{Pod, lab};

/// One network for one interface.
#[derive(Debug)]
pub struct Cnitool {
    directory: TempDir,
    network: String,
    ifname: String,
}

impl Cnitool {
    /// The conflist as it is.
    pub fn new(conflist: &Value, ifname: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(
            directory.path().join("network.conflist"),
            conflist.to_string(),
        )
        .unwrap();
        Self {
            directory,
            network: conflist["name"].as_str().unwrap().to_owned(),
            ifname: ifname.to_owned(),
        }
    }

    /// The conflist with a device named in every plugin, as Multus passes it on.
    pub fn with_device(conflist: &Value, ifname: &str, device: &str) -> Self {
        let mut conflist = conflist.clone();
        for plugin in conflist["plugins"].as_array_mut().unwrap() {
            plugin["deviceID"] = device.into();
            plugin["pciBusID"] = device.into();
        }
        Self::new(&conflist, ifname)
    }

    /// Runs `add`, `check` or `del`, and returns the result or the error's text. `cnitool` makes its own container ID.
    pub fn run(&self, verb: &str, pod: &Pod) -> Result<Value, String> {
        let mut command = Command::new("cnitool");
        command.args([verb, &self.network]).arg(pod.netns.path());
        command
            .env("NETCONFPATH", self.directory.path())
            .env("CNI_PATH", lab::cni_path());
        command
            .env("CNI_IFNAME", &self.ifname)
            .env("CNI_ARGS", pod.arguments());
        let output = with_bounded_load(|| command.output())
            .expect("cnitool is missing: `tests/run SUITE` installs it");
        match (output.status.success(), output.stdout.is_empty()) {
            (true, true) => Ok(Value::Null),
            (true, false) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
            (false, _) => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
        }
    }
}
