//! A long list from the API server, a page at a time.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::ListParams;
use serde::Deserialize;

const PAGE_SIZE: u32 = 500;

/// One answer to a list request.
#[derive(Deserialize)]
pub struct Page<T> {
    #[serde(default)]
    metadata: ListMeta,
    /// Go encodes an empty list as null. An answer without the key is not a list, and is refused.
    #[serde(
        deserialize_with = "Option::deserialize",
        bound = "T: Deserialize<'de>"
    )]
    items: Option<Vec<T>>,
}

/// What `keep` makes of the selected objects, as they all were at one moment. Only one page is in memory at a time.
pub async fn list_in_pages<T, Kept: IntoIterator, E>(
    selection: ListParams,
    mut fetch: impl AsyncFnMut(&ListParams) -> Result<Page<T>, E>,
    mut keep: impl FnMut(T) -> Kept,
) -> Result<Vec<Kept::Item>, E> {
    let mut parameters = selection.limit(PAGE_SIZE);
    let mut kept = Vec::new();
    loop {
        let Page { metadata, items } = fetch(&parameters).await?;
        kept.extend(items.into_iter().flatten().flat_map(&mut keep));
        parameters.continue_token = metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_may_have_null_items_and_no_metadata_but_needs_the_items_key() {
        assert!(serde_json::from_str::<Page<u8>>(r#"{"items": null}"#).is_ok());
        assert!(serde_json::from_str::<Page<u8>>(r#"{"metadata": {}}"#).is_err());
    }
}
