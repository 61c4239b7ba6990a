//! The flat file of defaults.

use std::fs;

use addresses::config::CompatMode;
use cni::Call;
use serde_json::json;

use crate::configs::is_ipam;

/// The input is the flat file of a config that says nothing else.
pub fn check(input: &[u8]) -> bool {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("flat.conf");
    fs::write(&file, input).unwrap();
    let config =
        json!({"cniVersion": "1.0.0", "name": "rail", "ipam": {"configuration_path": file}});
    let call = Call::from_config("", config.to_string().into()).unwrap();
    // A file that is not a config stops a DEL too, since it may name the store.
    let is_config = crate::accepted(model::Config::parse(input, "the flat file")).is_some();
    is_config
        && [CompatMode::Railyard, CompatMode::Whereabouts]
            .map(|compat_mode| is_ipam(&call, compat_mode))
            .contains(&true)
}
