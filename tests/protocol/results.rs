//! Each version's result, against what upstream's `host-local` prints for the same address.

use serde_json::{Value, json};
use support::{Invocation, Pod, lab};

fn without_empty_dns(mut result: Value) -> Value {
    result
        .as_object_mut()
        .unwrap()
        .retain(|key, value| key != "dns" || *value != json!({}));
    result
}

#[test]
fn every_version_is_answered_in_upstreams_shape() {
    for version in ["", "0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0"] {
        let (pod, directory) = (Pod::create(), tempfile::tempdir().unwrap());
        let routes = json!([{"dst": "10.9.0.0/16", "gw": "10.1.0.1"}]);
        let config = |ipam: Value| json!({"cniVersion": version, "name": "rail0", "ipam": ipam});
        let ours = config(json!({
            "type": "ipam-whereabouts-rs", "datastore": "file", "dataDir": directory.path(),
            "range": "10.1.0.7-10.1.0.7/24", "gateway": "10.1.0.1", "routes": routes
        }));
        let theirs = config(json!({
            "type": "host-local", "dataDir": directory.path().join("upstream"),
            "subnet": "10.1.0.0/24", "rangeStart": "10.1.0.7", "gateway": "10.1.0.1", "routes": routes
        }));
        assert_eq!(
            without_empty_dns(
                Invocation::new("ipam-whereabouts-rs", &ours)
                    .pod(&pod)
                    .add()
                    .ok()
            ),
            without_empty_dns(
                Invocation::for_program(lab::upstream("host-local"), &theirs)
                    .pod(&pod)
                    .add()
                    .ok()
            ),
            "at version {version:?}"
        );
    }
}

#[test]
fn a_config_as_people_type_it_gives_the_clean_result() {
    let (pod, directory) = (Pod::create(), tempfile::tempdir().unwrap());
    let typed = format!(
        "{{\r\n\"CNIVersion\": \"1.1.0\", \"Name\": \"rail0\", \"prevResult\": null,\r\n\"IPAM\": {{\
         \"Type\": \"ipam-whereabouts-rs\", \"DataStore\": \"File\", \"datadir\": {:?}, \"gateway\": \"\",\r\n\
         \"Range\": \"10.1.0.0/24\", \"RANGE_START\": \"10.1.0.7\", \"range_end\": \"10.1.0.7\", \"exclude\": null}}}}\r\n",
        directory.path()
    );
    let repeated = format!("{0};IgnoreUnknown=1;{0};NOTE=a=b", pod.arguments());
    let call = Invocation::new("ipam-whereabouts-rs", &Value::Null)
        .pod(&pod)
        .env("CNI_ARGS", repeated)
        .stdin(typed);
    assert_eq!(
        call.add().ok(),
        json!({"cniVersion": "1.1.0", "ips": [{"address": "10.1.0.7/24"}]})
    );
}
