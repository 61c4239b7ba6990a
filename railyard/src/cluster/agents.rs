//! Asking the nodes' agents, by running `railyard on-node` in their containers as `kubectl exec` would.
//!
//! So the API server decides who may ask, and an agent serves nothing more on its node's address.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, ListParams};
use kube::{Api, Client};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::pages;

/// How many agents a command asks at once.
pub const AT_ONCE: usize = 16;
pub const REMEDY: &str =
    "see that the node's agent runs this release, and that you may `kubectl exec` in its pod";
/// What an answer may take beyond the work itself.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ANSWER: u64 = 64 << 20;

/// The running agents' pods, by node.
pub struct Agents {
    pods: Api<Pod>,
    by_node: BTreeMap<String, String>,
}

impl Agents {
    pub async fn find(client: &Client) -> Result<Self> {
        let pods = Api::<Pod>::default_namespaced(client.clone());
        let running = ListParams::default()
            .labels("app.kubernetes.io/name=railyard")
            .fields("status.phase=Running");
        let on_node = |pod: Pod| pod.spec?.node_name.zip(pod.metadata.name);
        let by_node = pages::list(client, pods.resource_url(), running, on_node).await?;
        Ok(Self {
            pods,
            by_node: by_node.into_iter().collect(),
        })
    }

    /// `work` is how long the answer may take to find.
    pub async fn ask<A: DeserializeOwned>(
        &self,
        node: &str,
        question: &impl Serialize,
        work: Duration,
    ) -> Result<A> {
        let pod = self
            .by_node
            .get(node)
            .context("no agent runs on the node")?;
        let line = serde_json::to_string(question)? + "\n";
        let answer = timeout(work + TIMEOUT, self.run(pod, &line)).await;
        answer
            .unwrap_or(Err(anyhow!("no answer came in time")))
            .with_context(|| format!("cannot ask the agent {pod}"))
    }

    async fn run<A: DeserializeOwned>(&self, pod: &str, line: &str) -> Result<A> {
        let streams = AttachParams::default().container("agent").stdin(true);
        let mut process = self
            .pods
            .exec(pod, ["railyard", "on-node"], &streams)
            .await?;
        // Stdin stays open to the end, since with an older protocol closing it would close the other streams.
        let mut stdin = process.stdin().context("no stdin")?;
        let (_, stdout, stderr) = tokio::join!(
            stdin.write_all(line.as_bytes()),
            read(process.stdout()),
            read(process.stderr())
        );
        let complaint = String::from_utf8_lossy(&stderr?).into_owned();
        serde_json::from_slice(&stdout?).map_err(|_| {
            anyhow!(
                "{}",
                complaint.lines().next().unwrap_or("it gave no answer")
            )
        })
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream
        .context("no stream")?
        .take(MAX_ANSWER)
        .read_to_end(&mut bytes)
        .await?;
    Ok(bytes)
}
