//! `CNI_ARGS`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use model::Pod;

/// The pairs of `CNI_ARGS`. Of a repeated key the last counts, and keys that no plugin reads are ignored.
#[derive(Clone, Debug, Default)]
pub struct Arguments(BTreeMap<String, String>);

impl Arguments {
    /// Reads `KEY=VALUE;KEY=VALUE`. A value may hold `=`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut pairs = BTreeMap::new();
        for pair in text.split(';').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').with_context(|| {
                format!("CNI_ARGS holds {pair:?}: write KEY=VALUE pairs with ';' between them")
            })?;
            pairs.insert(key.trim().to_owned(), value.trim().to_owned());
        }
        Ok(Self(pairs))
    }

    /// The value of a key, unless it is absent or empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0
            .get(key)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    /// The pod, if the runtime is a Kubernetes one.
    pub fn pod(&self) -> Option<Pod> {
        Some(Pod {
            name: self.get("K8S_POD_NAME")?.to_owned(),
            namespace: self.get("K8S_POD_NAMESPACE").unwrap_or_default().to_owned(),
            uid: self.get("K8S_POD_UID").map(str::to_owned),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_a_repeated_key_counts() {
        let arguments = Arguments::parse(
            "K8S_POD_NAME=a;K8S_POD_UID=;X=k=v;K8S_POD_NAME=b;K8S_POD_NAMESPACE=n;",
        )
        .unwrap();
        assert_eq!(
            arguments.pod(),
            Some(Pod {
                namespace: "n".into(),
                name: "b".into(),
                uid: None
            })
        );
        assert_eq!(arguments.get("X"), Some("k=v"));
    }

    #[test]
    fn a_pair_without_a_value_is_named() {
        assert!(
            Arguments::parse("A=1;oops")
                .unwrap_err()
                .to_string()
                .contains("\"oops\"")
        );
    }
}
