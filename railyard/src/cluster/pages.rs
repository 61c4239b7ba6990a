//! Listing any kind of object.

use addresses::store::list_in_pages;
use anyhow::{Context, Result};
use kube::Client;
use kube::api::ListParams;
use kube::core::Request;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::backoff::Throttling;
use crate::report::progress;

/// What `keep` makes of the objects under an API path, as they all were at one moment.
pub async fn list<T: DeserializeOwned, Kept: IntoIterator>(
    client: &Client,
    path: &str,
    selection: ListParams,
    mut keep: impl FnMut(T) -> Kept,
) -> Result<Vec<Kept::Item>> {
    let plural = path.rsplit('/').next().unwrap_or(path);
    let progress = progress(format!("reading {plural}"), None);
    let mut throttling = Throttling::new();
    let fetch = async |parameters: &ListParams| loop {
        let page = client.request(Request::new(path).list(parameters)?).await;
        if let Err(kube::Error::Api(answer)) = &page
            && let Some(pause) = throttling.pause_after(answer)
        {
            sleep(pause).await;
            continue;
        }
        return page.with_context(|| format!("cannot list {plural}"));
    };
    let count_and_keep = |object| {
        progress.inc(1);
        keep(object)
    };
    list_in_pages(selection, fetch, count_and_keep).await
}

/// Whether the cluster has the custom resources of an API group.
pub async fn is_served(client: &Client, group: &str) -> Result<bool> {
    let served = client
        .list_api_groups()
        .await
        .context("cannot ask the API server what it serves")?;
    Ok(served.groups.iter().any(|served| served.name == group))
}
