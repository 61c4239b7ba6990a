//! Where the node's container runtime looks for CNI plugins, by the config of its running process.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use toml::{Table, Value};

use super::node::is_same_file;
use super::processes::Process;
use crate::report::finding::listed;

const USUAL_DIRECTORY: &str = "/opt/cni/bin";

/// The config files of one runtime, and the root under which its paths hold.
struct Runtime {
    root: PathBuf,
    configs: Vec<Table>,
    /// Its folders of plugins, unless a config names others.
    usual: &'static [&'static str],
}

/// Fails if a runtime is in sight and none would find a plugin in `bin_dir`. In doubt, one would.
pub fn ensure_uses(bin_dir: &Path) -> Result<()> {
    if ["multus", "multus-shim"]
        .iter()
        .any(|name| bin_dir.join(name).symlink_metadata().is_ok())
    {
        return Ok(());
    }
    let mut others = Vec::new();
    for runtime in Process::all().filter_map(|process| Runtime::of(&process)) {
        for directory in runtime.plugin_directories() {
            let on_host = runtime.path(&directory);
            // An absolute link leads into this container, so where it leads on the host cannot be told.
            let may_be_linked = on_host
                .ancestors()
                .take_while(|up| *up != runtime.root)
                .any(Path::is_symlink);
            if is_same_file(&on_host, bin_dir)
                || may_be_linked
                || on_host.join("cni-sbr").is_symlink()
            {
                return Ok(());
            }
            others.push(directory);
        }
    }
    if others.is_empty() {
        return Ok(());
    }
    bail!(
        "the container runtime looks for plugins in {}, not in {bin_dir:?}: set the chart's binDir",
        listed(others)
    )
}

impl Runtime {
    /// None for another program, and for a runtime inside a pod or with no CRI, as Docker's is.
    fn of(process: &Process) -> Option<Self> {
        let usual: &[&str] = match process.name.as_str() {
            "containerd" => &[USUAL_DIRECTORY],
            "crio" => &[USUAL_DIRECTORY, "/usr/libexec/cni"],
            _ => return None,
        };
        if !is_same_file(&process.path("ns/net"), Path::new("/proc/self/ns/net")) {
            return None;
        }
        let mut runtime = Self {
            root: process.path("root"),
            configs: Vec::new(),
            usual,
        };
        for file in config_files(process)? {
            runtime.load(&file);
        }
        for import in runtime.values_of(&["imports"]) {
            runtime.load(&import);
        }
        let has_cri = !runtime
            .values_of(&["disabled_plugins"])
            .iter()
            .any(|plugin| plugin.ends_with("cri"));
        has_cri.then_some(runtime)
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    /// The files of a folder; of a pattern's folder; or the file itself.
    fn files(&self, place: &str) -> Vec<PathBuf> {
        let place = if place.contains('*') {
            self.path(place).with_file_name("")
        } else {
            self.path(place)
        };
        fs::read_dir(&place).map_or(vec![place], |files| {
            files.flatten().map(|file| file.path()).collect()
        })
    }

    fn load(&mut self, place: &str) {
        let parsed = self
            .files(place)
            .into_iter()
            .filter_map(|file| fs::read_to_string(file).ok()?.parse().ok());
        self.configs.extend(parsed.collect::<Vec<Table>>());
    }

    /// The texts under these keys at any depth, since each version of a config has them in another table.
    fn values_of(&self, keys: &[&str]) -> Vec<String> {
        let (mut tables, mut texts): (Vec<&Table>, Vec<&Value>) =
            (self.configs.iter().collect(), Vec::new());
        while let Some(table) = tables.pop() {
            for (key, value) in table {
                match value {
                    Value::Table(inner) => tables.push(inner),
                    Value::Array(list) if keys.contains(&key.as_str()) => texts.extend(list),
                    other => texts.extend(keys.contains(&key.as_str()).then_some(other)),
                }
            }
        }
        texts
            .into_iter()
            .filter_map(Value::as_str)
            .filter(|text| !text.is_empty())
            .map(str::to_owned)
            .collect()
    }

    /// Its own, and the one that thin Multus adds.
    fn plugin_directories(&self) -> Vec<String> {
        let or_usual = |named: Vec<String>, usual: &[&str]| {
            if named.is_empty() {
                usual.iter().map(ToString::to_string).collect()
            } else {
                named
            }
        };
        let networks = or_usual(
            self.values_of(&["conf_dir", "network_dir"]),
            &["/etc/cni/net.d"],
        );
        let networks = networks.iter().flat_map(|directory| self.files(directory));
        let networks = networks.filter_map(|file| {
            serde_json::from_slice::<serde_json::Value>(&fs::read(file).ok()?).ok()
        });
        let of_multus = networks.filter_map(|network| {
            let multus = [&network, &network["plugins"][0]]
                .into_iter()
                .find(|plugin| plugin["type"] == "multus")?;
            Some(
                multus["binDir"]
                    .as_str()
                    .unwrap_or(USUAL_DIRECTORY)
                    .to_owned(),
            )
        });
        or_usual(
            self.values_of(&["bin_dir", "bin_dirs", "plugin_dirs"]),
            self.usual,
        )
        .into_iter()
        .chain(of_multus)
        .collect()
    }
}

/// None where the arguments may name the folders themselves.
fn config_files(process: &Process) -> Option<Vec<String>> {
    let line = String::from_utf8_lossy(&fs::read(process.path("cmdline")).ok()?).replace('=', "\0");
    let arguments: Vec<&str> = line.split('\0').collect();
    let named = arguments
        .windows(2)
        .find(|pair| ["-c", "--config"].contains(&pair[0]))
        .map(|pair| pair[1]);
    // k3s and RKE2 hide their containerd's arguments.
    let executable = fs::read_link(process.path("exe"))
        .ok()?
        .to_string_lossy()
        .into_owned();
    let of_rancher = executable
        .split_once("/data/")
        .filter(|(home, _)| home.contains("/rancher/"));
    Some(match (process.name.as_str(), named, of_rancher) {
        ("crio", ..) if arguments.contains(&"--cni-plugin-dir") => return None,
        ("crio", named, _) => vec![
            named.unwrap_or("/etc/crio/crio.conf").into(),
            "/etc/crio/crio.conf.d".into(),
        ],
        (_, Some(file), _) => vec![
            fs::read_link(process.path("cwd"))
                .ok()?
                .join(file)
                .to_string_lossy()
                .into_owned(),
        ],
        (_, None, Some((home, _))) => vec![format!("{home}/agent/etc/containerd/config.toml")],
        (_, None, None) => vec!["/etc/containerd/config.toml".into()],
    })
}
