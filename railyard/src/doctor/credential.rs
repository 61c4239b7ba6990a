//! Whether the plugins can use the API server, asked with their own kubeconfig and their own client.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use addresses::deadline::Deadline;
use addresses::store::{ApiServer, LeaseStore};
use kube::config::Kubeconfig;
use secrecy::ExposeSecret;

use crate::check::addressing::TIMEOUT;
use crate::cluster::credential::Validity;
use crate::report::finding::{Finding, Topic, listed};

const RENEW: &str = "see that this node's agent runs and is ready, or run `railyard install`";
/// The agent checks the token far more often than this.
const RENEWAL_GRACE: Duration = Duration::from_secs(120);

pub async fn check(kubeconfig: &Path) -> Vec<Finding> {
    let topic = Topic::new("node", "credential");
    let path = kubeconfig.display();
    let mode = match kubeconfig.metadata() {
        Ok(file) => file.permissions().mode() & 0o777,
        Err(error) => {
            return vec![topic.fault(
                format!("the plugins' kubeconfig {path} is missing: {error}"),
                RENEW,
            )];
        }
    };
    let store = LeaseStore::new(ApiServer::from_kubeconfig(kubeconfig));
    let mut findings = vec![
        match store.missing_rights(&Deadline::after(TIMEOUT)).await {
            Ok(missing) if missing.is_empty() => topic.ok(format!("{store} accepts it")),
            Ok(missing) => topic.fault(
                format!("{store} does not let it {} Leases", listed(missing)),
                "apply the chart's Role and RoleBinding again",
            ),
            Err(error) => topic.fault(error, RENEW),
        },
    ];
    if mode & 0o077 != 0 {
        findings.push(topic.warning(
            format!("{path} has mode {mode:o}"),
            format!("run `chmod 600 {path}`"),
        ));
    }
    findings.push(expiry(kubeconfig));
    findings
}

fn expiry(kubeconfig: &Path) -> Finding {
    let topic = Topic::new("node", "expiry");
    let path = kubeconfig.display();
    let Some(validity) = token_in(kubeconfig).and_then(|token| Validity::from_token(token.trim()))
    else {
        return topic.note(
            format!("{path} has no token with a date"),
            "for one that is renewed, run `railyard install`",
        );
    };
    let now = SystemTime::now();
    let date = humantime::format_rfc3339_seconds(validity.expiry());
    if validity.expiry() <= now {
        topic.fault(format!("the token in {path} expired at {date}"), RENEW)
    } else if validity.renewal() + RENEWAL_GRACE < now {
        topic.warning(
            format!("the token in {path} expires at {date}, and its renewal is overdue"),
            RENEW,
        )
    } else {
        topic.ok(format!("the token in {path} lasts until {date}"))
    }
}

fn token_in(path: &Path) -> Option<String> {
    let kubeconfig = Kubeconfig::read_from(path).ok()?;
    let context = kubeconfig
        .contexts
        .into_iter()
        .find(|named| Some(&named.name) == kubeconfig.current_context.as_ref())?
        .context?;
    let user = kubeconfig
        .auth_infos
        .into_iter()
        .find(|named| Some(&named.name) == context.user.as_ref())?
        .auth_info?;
    let inline = user.token.map(|token| token.expose_secret().to_owned());
    inline.or_else(|| std::fs::read_to_string(user.token_file?).ok())
}
