//! The trait that a plugin implements, and the dispatch of a call to the right verb.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use model::{Attachment, Config, ErrorKind, NetworkResult, Version};
use serde_json::{Value, json};

use crate::call::read_version;
use crate::environment::Verb;
use crate::{Call, Environment, ErrorCode};

const STDIN: &str = "the config on stdin";
/// In bytes. A message ends up in a pod's events and in every log on the way there.
const MAX_MESSAGE: usize = 4000;

/// The verbs of a plugin. VERSION is answered without the plugin.
#[allow(async_fn_in_trait, reason = "plugins run on one thread")]
pub trait Plugin {
    /// The executable's name, version and job, for a person who runs it by hand.
    const ABOUT: &str;

    /// After this time the process exits with "try later". A verb's own timeouts are much shorter, so that the verb
    /// can undo its work and report the cause.
    const TIME_LIMIT: Duration;

    /// Whether a verb awaits a timer, a socket or a process. If none does, the call starts sooner.
    const AWAITS: bool = true;

    /// Sets the attachment up, in the namespace at `netns`.
    async fn add(
        &self,
        call: &Call,
        attachment: &Attachment,
        netns: &Path,
    ) -> Result<NetworkResult>;

    /// Undoes whatever is left of the attachment. `netns` may be absent, gone or a plain file.
    async fn del(&self, call: &Call, attachment: &Attachment, netns: Option<&Path>) -> Result<()>;

    /// Fails if the attachment is not as ADD left it.
    async fn check(&self, call: &Call, attachment: &Attachment, netns: &Path) -> Result<()>;

    /// Frees what this node holds for the call's network, except for the `valid` attachments.
    ///
    /// Without a list, as from `cnitool gc`, free only the attachments that are proven dead.
    async fn gc(&self, call: &Call, valid: Option<&[Attachment]>) -> Result<()>;

    /// Fails if an ADD is known not to work now.
    async fn status(&self, call: &Call) -> Result<()>;
}

/// The answer to a call that failed.
#[derive(Debug)]
pub struct CallError {
    /// Several kinds share one CNI code.
    pub kind: ErrorKind,
    /// What is written to stdout.
    pub json: Value,
}

impl CallError {
    pub(crate) fn new(error: &anyhow::Error, version: Version) -> Self {
        let kind = ErrorKind::from_error(error);
        let json = json!({
            "cniVersion": version.as_str(),
            "code": ErrorCode::from(kind),
            "msg": abridged(format!("{error:#}")),
        });
        Self { kind, json }
    }
}

/// Serves one call, and returns the JSON for stdout if the verb has a result.
pub async fn serve<P: Plugin>(
    plugin: &P,
    environment: Environment,
    stdin: impl Read,
) -> Result<Option<Value>, CallError> {
    if environment.text("CNI_COMMAND") == "VERSION" {
        let supported = Version::ALL.map(Version::as_str);
        return Ok(Some(
            json!({"cniVersion": Version::LATEST.as_str(), "supportedVersions": supported}),
        ));
    }
    let mut version = Version::LATEST;
    let outcome = async {
        let verb = environment.parse("CNI_COMMAND")?;
        let bytes = Config::read_text(stdin, STDIN)?;
        let config = match verb {
            Verb::Del => Config::parse_for_teardown(&bytes, STDIN)?,
            _ => Config::parse(&bytes, STDIN)?,
        };
        version = read_version(&config)?;
        dispatch(plugin, verb, &Call::new(verb, environment, config, bytes)?).await
    };
    match outcome.await {
        Ok(result) => Ok(result.map(|result| result.to_json(version))),
        Err(error) => Err(CallError::new(&error, version)),
    }
}

/// Keeps both ends of a message that quotes something long: the key is at the start, and the remedy at the end.
fn abridged(message: String) -> String {
    if message.len() <= MAX_MESSAGE {
        return message;
    }
    let head = message.floor_char_boundary(MAX_MESSAGE / 2);
    let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE / 2);
    format!("{} ... {}", &message[..head], &message[tail..])
}

async fn dispatch<P: Plugin>(plugin: &P, verb: Verb, call: &Call) -> Result<Option<NetworkResult>> {
    let environment = &call.environment;
    match verb {
        Verb::Add => {
            let (attachment, netns) = live_attachment(environment)?;
            return plugin.add(call, &attachment, netns).await.map(Some);
        }
        Verb::Check => {
            let (attachment, netns) = live_attachment(environment)?;
            plugin.check(call, &attachment, netns).await?;
        }
        // No ADD accepted such a name. A pod's author chooses the name, and an error would block the pod's deletion.
        Verb::Del if environment.has_unusable_ifname() => {}
        Verb::Del => {
            let attachment = environment.attachment()?;
            plugin
                .del(call, &attachment, environment.pod_namespace())
                .await?;
        }
        Verb::Gc => {
            let valid = call.valid_attachments()?;
            plugin.gc(call, valid.as_deref()).await?;
        }
        Verb::Status => plugin.status(call).await?,
    }
    Ok(None)
}

fn live_attachment(environment: &Environment) -> Result<(Attachment, &Path)> {
    environment.require(&["CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"])?;
    let netns = environment.pod_namespace().ok_or_else(|| {
        let path = environment.get("CNI_NETNS").cloned().unwrap_or_default();
        ErrorKind::BadNamespace.error(format_args!(
            "CNI_NETNS is {path:?}, the plugin's own network namespace: name the pod's, or set CNI_NETNS_OVERRIDE=1"
        ))
    })?;
    Ok((environment.attachment()?, netns))
}
