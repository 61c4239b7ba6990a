//! The watches of every node's agent, in a process of their own.
//!
//! In the benchmark's process, each start of a plugin would copy and close all of their sockets.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};

use futures_util::{StreamExt, stream};
use kube::Client;
use kube::api::{ListParams, WatchParams};
use kube::client::Body;
use kube::config::Kubeconfig;
use kube::core::Request;
use serde_json::Value;

use crate::{AT_ONCE, NODES};

/// The variable that makes the benchmark's executable hold the watches.
pub const KUBECONFIG: &str = "RAILYARD_WATCH_WITH";

/// Open watches, which end with this value.
pub struct Watches {
    process: Child,
    pub count: f64,
}

impl Watches {
    pub fn open(kubeconfig: &Path) -> Self {
        let mut process = Command::new(std::env::current_exe().unwrap())
            .env(KUBECONFIG, kubeconfig)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let count = lines.next().unwrap().unwrap().parse().unwrap();
        Self { process, count }
    }
}

impl Drop for Watches {
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}

/// Opens the watches, prints their number, and keeps them until stdin ends.
pub fn hold(kubeconfig: &Path) -> ExitCode {
    support::runtime().block_on(async {
        let client = Client::try_from(Kubeconfig::read_from(kubeconfig).unwrap()).unwrap();
        let watches = open_all(&client).await;
        println!("{}", watches.len());
        io::read_to_string(io::stdin()).unwrap();
    });
    ExitCode::SUCCESS
}

/// What every agent watches: its index, its Node and the NADs. Its port report is left out, since
/// 20,000 connections would pass the lab's limit of open files.
async fn open_all(client: &Client) -> Vec<http::Response<Body>> {
    let namespace = client.default_namespace();
    let nodes = Vec::from_iter((0..NODES).map(|number| format!("node-{number}")));
    let index = |node: &String| {
        format!(
            "metadata.name=railyard-leases-{}",
            sandbox::hex_digest(&[node])
        )
    };
    let kinds: [(String, Vec<String>); 3] = [
        (
            format!("/api/v1/namespaces/{namespace}/configmaps"),
            nodes.iter().map(index).collect(),
        ),
        (
            "/api/v1/nodes".into(),
            nodes
                .iter()
                .map(|node| format!("metadata.name={node}"))
                .collect(),
        ),
        (
            "/apis/k8s.cni.cncf.io/v1/network-attachment-definitions".into(),
            vec![String::new(); nodes.len()],
        ),
    ];
    let mut watches = Vec::new();
    for (path, selectors) in kinds {
        let first = Request::new(&path)
            .list(&ListParams::default().limit(1))
            .unwrap();
        let listed: Value = client.request(first).await.unwrap();
        let version = listed["metadata"]["resourceVersion"].as_str().unwrap();
        let watch = async |selector: String| {
            let own = WatchParams::default().fields(&selector);
            let request = Request::new(&path).watch(&own, version).unwrap();
            let response = client.send(request.map(Body::from)).await.unwrap();
            assert!(response.status().is_success(), "{}", response.status());
            response
        };
        watches.extend(
            stream::iter(selectors)
                .map(watch)
                .buffer_unordered(AT_ONCE)
                .collect::<Vec<_>>()
                .await,
        );
    }
    watches
}
