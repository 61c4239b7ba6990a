//! Kubeconfigs that hold secrets in every place, for the tests that none is ever shown.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

/// A secret that opens nothing, and must stay hidden all the same.
pub const WRONG: &str = "Wr0ngSecretThatNoServerKnows";

fn helper(script: &str) -> Value {
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": ["-c", script]}})
}

/// A kubeconfig's user, and whether the server lets it in.
fn users(token: &str, token_file: &Path) -> Vec<(Value, bool)> {
    let printing = |status: Value| {
        helper(&format!(
            "echo '{}'",
            json!({"kind": "ExecCredential", "status": status})
        ))
    };
    // The helper is run for the certificate, for the token, and again for each request once that has expired.
    let breaking_after = |runs: u8| {
        let expired =
            json!({"status": {"token": token, "expirationTimestamp": "2001-01-01T00:00:00Z"}});
        let counter_file = token_file.with_extension(runs.to_string());
        helper(&format!(
            "echo >>{counter_file:?}; [ $(wc -l <{counter_file:?}) -le {runs} ] && echo '{expired}' || echo '\"{token}\"'"
        ))
    };
    vec![
        (json!({"token": token}), true),
        (json!({"tokenFile": token_file}), true),
        (printing(json!({"token": token})), true),
        (
            printing(json!({"token": token, "expirationTimestamp": "2001-01-01T00:00:00Z"})),
            true,
        ),
        (json!({"token": WRONG}), false),
        (json!({"token": format!("{WRONG}\n{token}")}), false),
        (json!({"token": [token]}), false),
        (json!(token), false),
        (json!({"username": "admin", "password": WRONG}), false),
        (
            json!({"client-certificate-data": WRONG, "client-key-data": token}),
            false,
        ),
        (
            json!({"auth-provider": {"name": "oidc", "config": {"id-token": WRONG}}}),
            false,
        ),
        (printing(json!({"token": format!("{WRONG}\u{7f}")})), false),
        (
            printing(json!({"token": token, "expirationTimestamp": token})),
            false,
        ),
        (helper(&format!("echo '\"{token}\"'")), false),
        (helper(&format!("echo {token}; exit 1")), false),
        (breaking_after(1), false),
        (breaking_after(2), false),
    ]
}

/// The token of a `good` kubeconfig of the lab's, and variants of that, each with whether it works.
pub fn kubeconfigs<'a>(good: &'a str, token_file: &Path) -> (&'a str, Vec<(String, bool)>) {
    let (start, rest) = good.split_once("{token: ").unwrap();
    let token = &rest[..32];
    fs::write(token_file, format!("{token}\n")).unwrap();
    let with_users = users(token, token_file)
        .into_iter()
        .map(|(user, works)| (format!("{start}{user}}}]"), works));
    let broken = [
        (good[..good.len() - 3].to_owned(), false),
        (
            good.replace(
                "https://127.0.0.1:6443",
                &format!("https://admin:{WRONG}@127.0.0.1:9"),
            ),
            false,
        ),
    ];
    (token, with_users.chain(broken).collect())
}

/// What leads up to the token or to [`WRONG`], if the text has one.
pub fn leak_in<'a>(text: &'a str, token: &str) -> Option<&'a str> {
    let at = [token, WRONG]
        .into_iter()
        .find_map(|secret| text.find(secret))?;
    Some(&text[text.floor_char_boundary(at.saturating_sub(300))..at])
}
