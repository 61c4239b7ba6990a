//! Bad input is named, changes nothing, and does not keep a pod from going.

use std::fs;

use serde_json::{Value, json};
use support::Pod;
use support::rig::merged;

use crate::rig::Rig;

fn range() -> Value {
    json!({"range": "10.40.0.0/24"})
}

#[test]
fn a_bad_key_is_refused_with_its_value_and_the_remedy() {
    let tor = |keys: Value| json!({"range": null, "tors": [merged(range(), &keys)]});
    let offsets = |keys: Value| json!({"range": null, "pf_subnet": {"ipv4": keys}});
    let cases: [(Value, &[&str]); 25] = [
        (json!({"range": null}), &["ipam.range is missing", "tors"]),
        (
            json!({"range": "10.40.0.0/33"}),
            &["ipam.range", "10.40.0.0/33", "prefix length"],
        ),
        (
            json!({"range": "10.40.0.0"}),
            &["ipam.range", "prefix length"],
        ),
        (
            json!({"range": "10.41.0.5-10.40.0.9/24"}),
            &["ipam.range", "10.40.0.0/24"],
        ),
        (
            json!({"range": "10.40.0.9-10.40.0.5/24"}),
            &["ipam.range", "10.40.0.5", "from 10.40.0.9 to"],
        ),
        (
            json!({"range_end": "fd00::1"}),
            &["ipam.range_end", "fd00::1", "10.40.0.0/24"],
        ),
        (
            json!({"exclude": ["10.40.0.1", "10.40.0.300"]}),
            &["ipam.exclude[1]", "10.40.0.300"],
        ),
        (json!({"exclude": "10.40.0.1"}), &["ipam.exclude", "list"]),
        (
            json!({"exclude": vec!["10.40.0.1"; 65_537]}),
            &["ipam.exclude", "at most 65536"],
        ),
        (
            json!({"exclued": []}),
            &["ipam.exclued", "did you mean exclude?"],
        ),
        (
            json!({"rangeStart": "10.40.0.5"}),
            &["did you mean range_start?"],
        ),
        (
            json!({"kubernetes": {"kubeconfg": "/k"}}),
            &["ipam.kubernetes.kubeconfg", "did you mean kubeconfig?"],
        ),
        (
            json!({"ipRanges": [{"range_start": "10.40.0.5"}]}),
            &["ipam.ipRanges[0].range is missing"],
        ),
        (
            json!({"routes": [{"dst": "10.1.0.0"}]}),
            &["ipam.routes[0].dst", "10.1.0.0"],
        ),
        (
            json!({"datastore": "files"}),
            &["ipam.datastore", "files", "kubernetes or file"],
        ),
        (
            json!({"dataDir": "state"}),
            &["ipam.dataDir", "state", "starts with /"],
        ),
        (json!({"timeout": 40}), &["ipam.timeout", "40", "35"]),
        (json!({"tors": [range()]}), &["more than one", "keep one"]),
        (
            tor(json!({"gatway": "10.40.0.1"})),
            &["ipam.tors[0].gatway", "did you mean gateway?"],
        ),
        (
            tor(json!({"switches": [" "]})),
            &["ipam.tors[0].switches", "empty"],
        ),
        (
            tor(json!({"range": null})),
            &["ipam.tors[0].range is missing"],
        ),
        (
            tor(json!({"gateway": "fd00::1"})),
            &["ipam.tors[0].gateway", "family"],
        ),
        (
            offsets(json!({"range_start": "10.40.0.5"})),
            &["ipam.pf_subnet.ipv4.range_start", "offset"],
        ),
        (
            offsets(json!({"vf_prefix": 33})),
            &["ipam.pf_subnet.ipv4.vf_prefix", "33"],
        ),
        (
            json!({"range": null, "pf_subnet": {}}),
            &["ipam.pf_subnet", "ipv4"],
        ),
    ];
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    for (keys, parts) in cases {
        let call = rig.call(&merged(range(), &keys), &pod);
        call.add().refused(7, parts);
        call.del().ok();
    }
    rig.assert_empty();
}

#[test]
fn an_unknown_device_and_a_missing_namespace_are_refused() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let call = rig.call(&json!({"tors": [range()]}), &pod);
    call.clone()
        .with("deviceID", json!("ffff:ff:1f.7"))
        .add()
        .refused(7, &["deviceID", "ffff:ff:1f.7", "no such"]);
    call.with("deviceID", json!("../x"))
        .add()
        .refused(7, &["deviceID", "../x"]);
    pod.netns.unmount();
    rig.call(&range(), &pod).add().refused(8, &["CNI_NETNS"]);
    rig.call(&range(), &pod)
        .env("CNI_NETNS", "/none")
        .add()
        .refused(8, &["/none"]);
    rig.assert_empty();
}

#[test]
fn a_bad_kubeconfig_is_named_and_its_token_is_not() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let good = fs::read_to_string(rig.kubeconfig()).unwrap();
    let token = &good.split_once("token: ").unwrap().1[..32];
    let call = rig.call(&range(), &pod);
    for (content, part) in [
        (String::new(), "context"),
        (good[..good.len() - 3].to_owned(), "not a kubeconfig"),
        (
            good.replace(token, &format!("\"{token}\\n{token}\"")),
            "one word",
        ),
        (
            good.replace("token: ", "tokenFile: /none/")
                .replace(token, "t"),
            "/none/t",
        ),
        (
            good.replace(&rig.cluster().namespace, "absent"),
            "namespace exists",
        ),
    ] {
        fs::write(rig.kubeconfig(), content).unwrap();
        let reply = call.add();
        assert!(!format!("{reply:?}").contains(token));
        reply.refused(7, &[rig.kubeconfig().to_str().unwrap(), part]);
        call.del().ok();
    }
    fs::remove_file(rig.kubeconfig()).unwrap();
    call.add().refused(
        7,
        &["ipam.kubernetes.kubeconfig", "no such file", "datastore"],
    );
    call.run("STATUS").refused(50, &["kubeconfig"]);
    call.del().ok();
    rig.assert_empty();
}
