//! Long lists from the API server, a page at a time, and showing the progress of long work.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::Client;
use kube::api::ListParams;
use kube::core::Request;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::backoff::Throttling;

const PAGE: u32 = 500;

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    items: Vec<T>,
}

/// What `keep` makes of the objects under an API path, as they all were at one moment.
pub async fn list<T: DeserializeOwned, Kept: IntoIterator>(
    client: &Client,
    path: &str,
    selection: ListParams,
    mut keep: impl FnMut(T) -> Kept,
) -> Result<Vec<Kept::Item>> {
    let plural = path.rsplit('/').next().unwrap_or(path);
    let progress = progress(format!("reading {plural}"), None);
    let (mut parameters, mut kept) = (selection.limit(PAGE), Vec::new());
    let mut throttling = Throttling::new();
 loop {
        let page = client
            .request::<Page<T>>(Request::new(path).list(&parameters)?)
            .await;
        if let Err(kube::Error::Api(answer)) = &page && let Some(pause) = throttling.pause_after(answer) {
            sleep(pause).await;
            continue;
        }
        let Page { metadata, items } = page.with_context(|| format!("cannot list {plural}"))?;
        progress.inc(items.len() as u64);
        kept.extend(items.into_iter().flat_map(&mut keep));
        parameters.continue_token = metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// Whether the cluster has the custom resources of an API group.
pub async fn is_served(client: &Client, group: &str) -> Result<bool> {
    let served = client
        .list_api_groups()
        .await
        .context("cannot ask the API server what it serves")?;
    Ok(served.groups.iter().any(|served| served.name == group))
}

/// A line on stderr, if that is a terminal, which goes with its value.
pub fn progress(work: String, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {pos}/{len}"),
        None => (ProgressBar::new_spinner(), "{spinner} {msg}: {pos}"),
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style)
        .with_message(work)
        .with_finish(ProgressFinish::AndClear)
}
