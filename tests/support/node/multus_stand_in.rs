//! A stand-in for Multus, which no package has.
//!
//! The stand-in sends plugins what thin Multus 4.3 sends. `tests/cluster/multus-calls.txt` records those calls, and a test
//! compares both with that file. The stand-in reads only the annotation's short form, and publishes no `network-status`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use kube::Client;
use serde_json::{Value, json};

use super::{BIN_DIR, install_pod_network};
use crate::{Invocation, Reply};

const SHIM: &str = r#"#!/bin/bash
exec 3<>/dev/tcp/127.0.0.1/PORT
echo "$CNI_COMMAND $CNI_CONTAINERID $CNI_NETNS $CNI_ARGS" >&3
read -r status answer <&3
echo "$answer"
exit "$status"
"#;
const DEVICE_INFO: &str = "/var/run/k8s.cni.cncf.io/devinfo";
const POD_ARGUMENTS: [&str; 4] = [
    "K8S_POD_NAMESPACE",
    "K8S_POD_NAME",
    "K8S_POD_INFRA_CONTAINER_ID",
    "K8S_POD_UID",
];

struct Multus {
    pod_network: Value,
    cni_path: String,
    /// Each sandbox's networks, from its ADD until its first DEL.
    saved: Mutex<BTreeMap<String, Vec<Network>>>,
    /// Each attachment's result, by container ID and interface, until a DEL of it succeeds.
    results: Mutex<BTreeMap<(String, String), Value>>,
}

/// A call from the runtime.
struct Sandbox<'a> {
    container_id: &'a str,
    netns: &'a str,
    arguments: &'a str,
}

#[derive(Clone)]
struct Network {
    ifname: String,
    /// Each plugin's stdin, but for `prevResult`.
    plugins: Vec<Value>,
    /// The device plugin's device-info file, and the attachment's copy of it.
    device_info: Option<(String, String)>,
}

/// Makes it the node's network. Like Multus, it looks for plugins in its `bin_dir` before the runtime's.
pub fn start(bin_dir: &str) {
    let (listener, shim) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        format!("{BIN_DIR}/multus-stand-in"),
    );
    fs::write(
        &shim,
        SHIM.replace("PORT", &listener.local_addr().unwrap().port().to_string()),
    )
    .unwrap();
    fs::set_permissions(shim, fs::Permissions::from_mode(0o755)).unwrap();
    let network =
        json!({"cniVersion": "0.3.1", "name": "multus", "plugins": [{"type": "multus-stand-in"}]});
    fs::write("/etc/cni/net.d/00-multus.conflist", network.to_string()).unwrap();
    let (pod_network, cni_path) = (install_pod_network(), format!("{bin_dir}:{BIN_DIR}"));
    let multus = Arc::new(Multus {
        pod_network,
        cni_path,
        saved: Mutex::default(),
        results: Mutex::default(),
    });
    thread::spawn(move || {
        for call in listener.incoming() {
            let multus = multus.clone();
            thread::spawn(move || multus.answer(&call.unwrap()));
        }
    });
}

impl Multus {
    fn answer(&self, mut call: &TcpStream) {
        let line = BufReader::new(call).lines().next().unwrap().unwrap();
        let [verb, container_id, netns, arguments] = line.splitn(4, ' ').collect::<Vec<_>>()[..]
        else {
            panic!("{line}")
        };
        let sandbox = Sandbox {
            container_id,
            netns,
            arguments,
        };
        let outcome = if verb == "ADD" {
            self.add(&sandbox)
        } else {
            self.del(&sandbox)
        };
        let status = u8::from(outcome.is_err());
        writeln!(call, "{status} {}", outcome.unwrap_or_else(|error| error)).unwrap();
    }

    fn add(&self, sandbox: &Sandbox) -> Result<Value, Value> {
        let networks = self.networks(sandbox);
        self.saved
            .lock()
            .unwrap()
            .insert(sandbox.container_id.into(), networks.clone());
        let mut results = Vec::new();
        for (position, network) in networks.iter().enumerate() {
            let result = self.add_network(sandbox, network);
            results.push(
                result.inspect_err(|_| _ = self.del_networks(sandbox, &networks[..=position]))?,
            );
        }
        results
            .into_iter()
            .next()
            .ok_or(json!({"code": 999, "msg": "the pod is gone"}))
    }

    fn del(&self, sandbox: &Sandbox) -> Result<Value, Value> {
        let saved = self.saved.lock().unwrap().remove(sandbox.container_id);
        self.del_networks(sandbox, &saved.unwrap_or_else(|| self.networks(sandbox)))
            .map(|()| json!({}))
    }

    fn add_network(&self, sandbox: &Sandbox, network: &Network) -> Result<Value, Value> {
        if let Some((source, copy)) = &network.device_info {
            fs::create_dir_all(format!("{DEVICE_INFO}/cni")).unwrap();
            // A device plugin need not write one.
            _ = fs::copy(source, copy);
        }
        let next = |previous, plugin: &Value| {
            let mut result = outcome(self.call(sandbox, network, plugin, previous).add())?;
            // libcni gives a result that has no version the config's.
            result
                .as_object_mut()
                .unwrap()
                .entry("cniVersion")
                .or_insert(plugin["cniVersion"].clone());
            Ok::<_, Value>(Some(result))
        };
        let result = network.plugins.iter().try_fold(None, next)?.unwrap();
        self.results
            .lock()
            .unwrap()
            .insert(sandbox.key(network), result.clone());
        Ok(result)
    }

    /// Goes on past a network that fails.
    fn del_networks(&self, sandbox: &Sandbox, networks: &[Network]) -> Result<(), Value> {
        let outcomes: Vec<_> = networks
            .iter()
            .rev()
            .map(|network| self.del_network(sandbox, network))
            .collect();
        outcomes.into_iter().collect()
    }

    /// Stops at a plugin that fails.
    fn del_network(&self, sandbox: &Sandbox, network: &Network) -> Result<(), Value> {
        let has_result_at_del = network.plugins[0]["cniVersion"].as_str() >= Some("0.4.0");
        let result = self
            .results
            .lock()
            .unwrap()
            .get(&sandbox.key(network))
            .cloned()
            .filter(|_| has_result_at_del);
        let del =
            |plugin| outcome(self.call(sandbox, network, plugin, result.clone()).del()).map(drop);
        let deleted = network.plugins.iter().rev().try_for_each(del);
        if let Some((_, copy)) = &network.device_info {
            _ = fs::remove_file(copy);
        }
        deleted.inspect(|()| _ = self.results.lock().unwrap().remove(&sandbox.key(network)))
    }

    fn call(
        &self,
        sandbox: &Sandbox,
        network: &Network,
        plugin: &Value,
        previous: Option<Value>,
    ) -> Invocation {
        let name = plugin["type"].as_str().unwrap();
        let program = self
            .cni_path
            .split(':')
            .map(|directory| Path::new(directory).join(name))
            .find(|path| path.exists());
        let own_arguments = POD_ARGUMENTS
            .map(|key| format!("{key}={}", sandbox.argument(key)))
            .join(";");
        let call = Invocation::for_program(
            program.unwrap_or_else(|| panic!("{name} is not in {}", self.cni_path)),
            plugin,
        )
        .env("CNI_PATH", &self.cni_path)
        .env("CNI_CONTAINERID", sandbox.container_id)
        .env("CNI_NETNS", sandbox.netns)
        .env(
            "CNI_ARGS",
            format!("IgnoreUnknown=true;{own_arguments};{}", sandbox.arguments),
        )
        .ifname(&network.ifname);
        previous
            .into_iter()
            .fold(call, |call, previous| call.with("prevResult", previous))
    }

    /// `eth0`, then the networks of the pod's annotation as they are now. None if the pod is gone.
    fn networks(&self, sandbox: &Sandbox) -> Vec<Network> {
        let Some(selected) = crate::runtime().block_on(selected_networks(sandbox)) else {
            return Vec::new();
        };
        let eth0 = Network {
            ifname: "eth0".into(),
            plugins: plugins_of(&self.pod_network),
            device_info: None,
        };
        [eth0].into_iter().chain(selected).collect()
    }
}

impl Sandbox<'_> {
    fn argument(&self, key: &str) -> &str {
        self.arguments
            .split(';')
            .find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
            .unwrap()
    }

    fn key(&self, network: &Network) -> (String, String) {
        (self.container_id.into(), network.ifname.clone())
    }
}

fn outcome(
    Reply {
        succeeded, body, ..
    }: Reply,
) -> Result<Value, Value> {
    if succeeded { Ok(body) } else { Err(body) }
}

fn plugins_of(config: &Value) -> Vec<Value> {
    let mut plugins = config["plugins"]
        .as_array()
        .cloned()
        .unwrap_or_else(|| vec![config.clone()]);
    for plugin in &mut plugins {
        (plugin["name"], plugin["cniVersion"]) =
            (config["name"].clone(), config["cniVersion"].clone());
    }
    plugins
}

async fn selected_networks(sandbox: &Sandbox<'_>) -> Option<Vec<Network>> {
    let (namespace, name) = (
        sandbox.argument("K8S_POD_NAMESPACE"),
        sandbox.argument("K8S_POD_NAME"),
    );
    let cluster = Client::try_default().await.unwrap();
    let get = async |path: String| {
        cluster
            .request::<Value>(http::Request::get(path).body(vec![]).unwrap())
            .await
    };
    let pod = get(format!("/api/v1/namespaces/{namespace}/pods/{name}"))
        .await
        .ok()?;
    let mut devices = devices_of(namespace, name).await;
    let mut networks = Vec::new();
    let selection = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"]
        .as_str()
        .unwrap_or_default();
    for name in selection
        .split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
    {
        let path = format!(
            "/apis/k8s.cni.cncf.io/v1/namespaces/{namespace}/network-attachment-definitions/{name}"
        );
        let nad = get(path).await.unwrap();
        let mut config: Value =
            serde_json::from_str(nad["spec"]["config"].as_str().unwrap()).unwrap();
        config
            .as_object_mut()
            .unwrap()
            .entry("name")
            .or_insert(json!(name));
        let ifname = format!("net{}", networks.len() + 1);
        let mut network = Network {
            ifname,
            plugins: plugins_of(&config),
            device_info: None,
        };
        let wanted = &nad["metadata"]["annotations"]["k8s.v1.cni.cncf.io/resourceName"];
        if let Some(position) = devices.iter().position(|(resource, _)| wanted == resource) {
            let (resource, device) = devices.remove(position);
            let source = format!(
                "{DEVICE_INFO}/dp/{}-{device}-device.json",
                resource.replace('/', "-")
            );
            let copy = format!(
                "{DEVICE_INFO}/cni/{namespace}-{name}-{}_{}",
                sandbox.container_id, network.ifname
            );
            network
                .plugins
                .iter_mut()
                .for_each(|plugin| name_device(plugin, &device, &copy));
            network.device_info = Some((source, copy));
        }
        networks.push(network);
    }
    Some(networks)
}

fn name_device(plugin: &mut Value, device: &str, device_info: &str) {
    (plugin["deviceID"], plugin["pciBusID"]) = (json!(device), json!(device));
    for (capability, value) in [("deviceID", device), ("CNIDeviceInfoFile", device_info)] {
        if plugin
            .get("capabilities")
            .is_some_and(|declared| declared[capability] == true)
        {
            plugin["runtimeConfig"][capability] = json!(value);
        }
    }
}

/// A pod's resources and devices, sorted, as the kubelet has them.
async fn devices_of(namespace: &str, name: &str) -> Vec<(String, String)> {
    let kubelet =
        kubelet::Client::connect(&Path::new(kubelet::DIRECTORY).join(kubelet::POD_RESOURCES))
            .await
            .unwrap();
    let pods = kubelet.pod_resources().await.unwrap();
    let own = pods
        .iter()
        .filter(|pod| pod.namespace == namespace && pod.name == name);
    let mut devices: Vec<(String, String)> = own
        .flat_map(|pod| pod.devices())
        .map(|(resource, device)| (resource.into(), device.into()))
        .collect();
    devices.sort_unstable();
    devices
}
