//! A long list from the API server, a page at a time.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::ListParams;
use serde::Deserialize;

const PAGE_SIZE: u32 = 500;

/// One answer to a list request.
#[derive(Deserialize)]
pub struct Page<T> {
    metadata: ListMeta,
    items: Vec<T>,
}

/// What `keep` makes of the selected objects, as they all were at one moment. Only one page is in memory at a time.
pub async fn list_in_pages<T, Kept: IntoIterator, E>(
    selection: ListParams,
    mut fetch: impl AsyncFnMut(&ListParams) -> Result<Page<T>, E>,
    mut keep: impl FnMut(T) -> Kept,
) -> Result<Vec<Kept::Item>, E> {
    let (mut parameters, mut kept) = (selection.limit(PAGE_SIZE), Vec::new());
    loop {
        let Page { metadata, items } = fetch(&parameters).await?;
        kept.extend(items.into_iter().flat_map(&mut keep));
        parameters.continue_token = metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(kept);
        }
    }
}
