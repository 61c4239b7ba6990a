//! A stand-in for Multus, which no package has.
//!
//! As in thick Multus, the runtime calls a shim, and a server does the work: `eth0` by upstream's `ptp`, then each
//! network of the pod's annotation, with the device that the kubelet's pod-resources socket names.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Mutex, Once};
use std::thread;

use kube::Client;
use kubelet::Method;
use serde_json::{Value, json};
use support::{Invocation, Reply, lab};

const SHIM: &str = r#"#!/bin/bash
exec 3<>/dev/tcp/127.0.0.1/PORT
echo "$CNI_COMMAND $CNI_CONTAINERID $CNI_NETNS $CNI_ARGS" >&3
read -r status answer <&3
echo "$answer"
exit "$status"
"#;

/// The calls of each network, by container ID. Like Multus, it keeps them from ADD for DEL.
static ATTACHED: Mutex<BTreeMap<String, Vec<Vec<Invocation>>>> = Mutex::new(BTreeMap::new());

/// Makes it the node's network.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let (listener, shim) = (TcpListener::bind("127.0.0.1:0").unwrap(), "/opt/cni/bin/multus-stand-in");
        fs::write(shim, SHIM.replace("PORT", &listener.local_addr().unwrap().port().to_string())).unwrap();
        fs::set_permissions(shim, fs::Permissions::from_mode(0o755)).unwrap();
        fs::copy(lab::upstream("loopback"), "/opt/cni/bin/loopback").unwrap();
        let network = json!({"cniVersion": "1.0.0", "name": "multus", "plugins": [{"type": "multus-stand-in"}]});
        fs::write("/etc/cni/net.d/00-multus.conflist", network.to_string()).unwrap();
        thread::spawn(move || listener.incoming().for_each(|call| _ = thread::spawn(|| answer(&call.unwrap()))));
    });
}

fn answer(mut call: &TcpStream) {
    let line = BufReader::new(call).lines().next().unwrap().unwrap();
    let [verb, container, netns, arguments] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
    let outcome = match verb {
        "ADD" => {
            let networks = networks(container, netns, arguments);
            ATTACHED.lock().unwrap().insert(container.into(), networks.clone());
            networks.iter().map(|chain| add(chain)).collect::<Result<Vec<_>, _>>().map(|mut all| all.remove(0))
        }
        _ => {
            let networks = ATTACHED.lock().unwrap().remove(container).unwrap_or_default();
            let replies: Vec<Reply> = networks.iter().flatten().rev().map(Invocation::del).collect();
            replies.into_iter().find(|reply| !reply.succeeded).map_or(Ok(json!({})), |reply| Err(reply.body))
        }
    };
    let status = u8::from(outcome.is_err());
    writeln!(call, "{status} {}", outcome.unwrap_or_else(|error| error)).unwrap();
}

fn add(chain: &[Invocation]) -> Result<Value, Value> {
    chain.iter().try_fold(Value::Null, |result, plugin| {
        let Reply { succeeded, body, .. } = plugin.clone().with("prevResult", result).add();
        if succeeded { Ok(body) } else { Err(body) }
    })
}

fn networks(container: &str, netns: &str, arguments: &str) -> Vec<Vec<Invocation>> {
    let argument = |key: &str| arguments.split(';').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')).unwrap();
    let runtime = support::runtime();
    let extra = runtime.block_on(selected_networks(argument("K8S_POD_NAMESPACE"), argument("K8S_POD_NAME")));
    let ipam = json!({"type": "host-local", "subnet": "10.244.0.0/24", "dataDir": "/run/pod-network"});
    let pod_network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
    let path = format!("/opt/cni/bin:{}", lab::cni_path());
    let chain = |(place, network): (usize, Value)| {
        let call = |plugin: &Value| {
            let mut places = path.split(':').map(|folder| Path::new(folder).join(plugin["type"].as_str().unwrap()));
            Invocation::of(places.find(|program| program.exists()).unwrap(), plugin)
                .with("name", network["name"].clone())
                .with("cniVersion", network["cniVersion"].clone())
                .env("CNI_PATH", &path)
                .env("CNI_CONTAINERID", container)
                .env("CNI_NETNS", netns)
                .env("CNI_ARGS", arguments)
                .ifname(&if place == 0 { "eth0".into() } else { format!("net{place}") })
        };
        network["plugins"].as_array().unwrap().iter().map(call).collect()
    };
    [pod_network].into_iter().chain(extra).enumerate().map(chain).collect()
}

/// The conflists of the pod's annotation, each with the pod's next device of its NAD's resource.
async fn selected_networks(namespace: &str, name: &str) -> Vec<Value> {
    let cluster = Client::try_default().await.unwrap();
    let get =
        async |path: String| cluster.request::<Value>(http::Request::get(path).body(vec![]).unwrap()).await.unwrap();
    let pod = get(format!("/api/v1/namespaces/{namespace}/pods/{name}")).await;
    let kubelet = kubelet::Client::connect(&Path::new(kubelet::FOLDER).join(kubelet::POD_RESOURCES)).await.unwrap();
    let pods = kubelet.call(Method::LIST_POD_RESOURCES, ()).await.unwrap().items;
    let own = pods.iter().filter(|pod| pod.namespace == namespace && pod.name == name);
    let mut devices: Vec<(&str, &str)> = own.flat_map(|pod| pod.devices()).collect();
    devices.sort_unstable();
    let mut networks = Vec::new();
    let selection = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"].as_str().unwrap_or_default();
    for nad in selection.split(',').map(str::trim).filter(|nad| !nad.is_empty()) {
        let nad =
            get(format!("/apis/k8s.cni.cncf.io/v1/namespaces/{namespace}/network-attachment-definitions/{nad}")).await;
        let resource = &nad["metadata"]["annotations"]["k8s.v1.cni.cncf.io/resourceName"];
        let (_, device) = devices.remove(devices.iter().position(|(own, _)| resource == own).unwrap());
        let mut network: Value = serde_json::from_str(nad["spec"]["config"].as_str().unwrap()).unwrap();
        for plugin in network["plugins"].as_array_mut().unwrap() {
            (plugin["deviceID"], plugin["pciBusID"]) = (json!(device), json!(device));
        }
        networks.push(network);
    }
    networks
}
