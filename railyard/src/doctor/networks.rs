//! Finding the networks that a node serves: the cluster's NADs, and the node's CNI configs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sandbox::record;
use tokio::time::timeout;

use crate::check::addressing::TIMEOUT;
use crate::check::review::Review;
use crate::cluster;
use crate::cluster::nad::{self, Nad};
use crate::report::finding::Topic;

const NAME_NETWORKS: &str =
    "pass --config FILE, or pipe `kubectl get net-attach-def -A -o yaml` into `--config -`";

/// The configs in a node's directory.
pub fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    Ok([
        record::list(directory, "conflist")?,
        record::list(directory, "conf")?,
    ]
    .concat())
}

/// The networks in `files` and `nads`. Only their warnings and faults are kept.
pub fn review(files: &[PathBuf], nads: &Result<Vec<Nad>>) -> Result<Review> {
    let mut review = Review::from_files(files)?;
    for nad in nads.iter().flatten() {
        review.add_nad(nad);
    }
    review.keep_only_problems();
    let topic = Topic::new("node", "networks");
    match nads {
        Err(error) => review.findings.push(topic.note(
            format!("the cluster's NADs are not read: {error:#}"),
            NAME_NETWORKS,
        )),
        Ok(_) if review.ipams.is_empty() => review
            .findings
            .push(topic.note("none uses Railyard's IPAM", NAME_NETWORKS)),
        Ok(_) => {}
    }
    Ok(review)
}

pub async fn list_nads(cluster: &cluster::Options) -> Result<Vec<Nad>> {
    let client = cluster
        .client()
        .await
        .ok()
        .context("KUBECONFIG leads to no cluster")?;
    timeout(TIMEOUT, nad::list(&client, Some))
        .await
        .context("the API server does not answer")?
}
