//! Suggests the key that a user probably meant: first by meaning, then by spelling.

use std::fmt::{self, Display};

/// Keys of other plugins, of `ip`, or of another part of a config, each with the key that says the same here.
const MEANINGS: [(&[&str], &str); 21] = [
    (&["subnet", "cidr", "pool", "network", "prefix"], "range"),
    (&["ranges", "subnets", "pools"], "ipRanges"),
    (&["start", "first"], "range_start"),
    (&["end", "last"], "range_end"),
    (&["gw", "router", "via"], "gateway"),
    (&["gateway", "gw", "router"], "gateways"),
    (&["gateway", "via", "nexthop", "router"], "gw"),
    (&["destination", "dest", "to", "subnet"], "dst"),
    (&["metric"], "priority"),
    (&["resolvConf", "nameservers"], "dns"),
    (&["kubeconfig"], "kubernetes.kubeconfig"),
    (&["namespace"], "kubernetes.namespace"),
    (&["vlanId", "vlan_id", "vid"], "vlan"),
    (&["spoofCheck", "spoof_check"], "spoofchk"),
    (&["trusted"], "trust"),
    (&["tc"], "trafficClass"),
    (&["dscp"], "tos (DSCP times 4)"),
    (&["ifNames"], "pfNames"),
    (&["pfNames"], "ifNames"),
    (&["deviceIDs"], "devices"),
    (&["devices"], "deviceIDs"),
];

/// A key that the type being decoded does not have.
#[derive(Clone, Debug)]
pub struct IgnoredKey {
    /// The key as the user wrote it.
    pub name: String,
    /// The key's full path.
    pub path: String,
    /// The suggested correction.
    pub advice: String,
}

impl Display for IgnoredKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} is not a known key: {}",
            self.path, self.advice
        )
    }
}

/// The key among `known` that means what `written` means elsewhere.
pub fn key_meant(written: &str, known: &[&str]) -> Option<&'static str> {
    let is_here = |meant: &str| {
        meant
            .split(['.', ' '])
            .next()
            .is_some_and(|key| known.contains(&key))
    };
    let same = MEANINGS.iter().filter(|(others, _)| {
        others
            .iter()
            .any(|other| other.eq_ignore_ascii_case(written))
    });
    same.map(|(_, meant)| *meant).find(|meant| is_here(meant))
}

pub(super) fn for_unknown_key(key: &str, known: &[&'static str]) -> String {
    match key_meant(key, known).or_else(|| nearest(key, known)) {
        Some(meant) => format!("did you mean {meant}?"),
        None => format!("remove it, or use one of {}", known.join(", ")),
    }
}

fn nearest(key: &str, known: &[&'static str]) -> Option<&'static str> {
    const CLOSE_ENOUGH: f64 = 0.75;
    let key = key.to_lowercase();
    let score = |name: &str| strsim::jaro_winkler(&key, &name.to_lowercase());
    let close = known
        .iter()
        .copied()
        .filter(|name| score(name) >= CLOSE_ENOUGH);
    close.max_by(|a, b| score(a).total_cmp(&score(b)))
}

/// The parser's message for some text, or a clearer message if the parser stopped at a comment.
pub fn syntax_error(text: &[u8], error: &serde_json::Error) -> String {
    let line = text
        .split(|byte| *byte == b'\n')
        .nth(error.line().saturating_sub(1))
        .unwrap_or_default();
    match line.get(error.column().saturating_sub(1)..) {
        Some([b'#', ..] | [b'/', b'/' | b'*', ..]) => {
            format!(
                "line {} has a comment, and JSON has no comments",
                error.line()
            )
        }
        _ => error.to_string(),
    }
}
