//! A copy of some of the cluster's objects that a watch keeps current, so that reading them costs no request.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use kube::core::Status;
use kube::runtime::watcher::{Config, Error, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::watch::{Receiver, Sender, channel};
use tokio::time::sleep;

use super::backoff::{MAX_THROTTLED, Throttling};

/// The server ends a watch before the client's read timeout does, and the watch resumes with no list.
const WATCH_SECONDS: u32 = 75;
/// How many whole objects are in memory at once.
const PAGE: u32 = 100;

enum State<T> {
    Listing,
    Current(BTreeMap<String, T>),
    Failed(String),
}

/// What `keep` makes of each watched object. The watch starts at the first read, on the runtime that made the cache.
pub struct WatchCache<K, T> {
    watched: Arc<Watched<K, T>>,
    runtime: Handle,
    /// Dropping the receiver ends the watch.
    state: Option<Receiver<State<T>>>,
}

impl<K, T> WatchCache<K, T>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    T: Send + Sync + 'static,
{
    pub fn new(api: Api<K>, config: Config, keep: fn(K) -> Option<T>) -> Self {
        let page = config.page_size.map_or(PAGE, |size| size.min(PAGE));
        Self {
            watched: Arc::new(Watched {
                api,
                config: config.timeout(WATCH_SECONDS).page_size(page),
                keep,
            }),
            runtime: Handle::current(),
            state: None,
        }
    }

    /// After any failure the next read lists anew: the server may have come back with an older etcd.
    pub async fn read<R>(
        &mut self,
        view: impl FnOnce(&mut dyn Iterator<Item = &T>) -> R,
    ) -> Result<R> {
        let receiver = self.state.get_or_insert_with(|| {
            let (sender, receiver) = channel(State::Listing);
            let watched = Arc::clone(&self.watched);
            self.runtime.spawn(async move {
                tokio::select! {
                    () = watched.follow_through_throttling(&sender) => {}
                    () = sender.closed() => {}
                }
            });
            receiver
        });
        // A watch that panicked has left its last copy behind.
        let is_followed = receiver.has_changed().is_ok();
        let is_settled = |state: &State<T>| !matches!(state, State::Listing);
        let failure = match receiver.wait_for(is_settled).await.as_deref() {
            Ok(State::Current(objects)) if is_followed => return Ok(view(&mut objects.values())),
            Ok(State::Failed(failure)) => failure.clone(),
            _ => "the watch has ended".into(),
        };
        self.stop();
        Err(anyhow!(
            "cannot watch {}: {failure}",
            self.watched.api.resource_url()
        ))
    }

    /// Waits until the objects meet a condition. False as soon as the watch fails, or if the watch is not running.
    pub async fn until(&mut self, holds: impl Fn(&mut dyn Iterator<Item = &T>) -> bool) -> bool {
        let Some(receiver) = &mut self.state else {
            return false;
        };
        let is_over = |state: &State<T>| match state {
            State::Listing => false,
            State::Current(objects) => holds(&mut objects.values()),
            State::Failed(_) => true,
        };
        let state = receiver.wait_for(is_over).await;
        state.is_ok_and(|state| matches!(*state, State::Current(_)))
    }

    pub fn is_running(&self) -> bool {
        self.state.is_some()
    }

    pub fn stop(&mut self) {
        self.state = None;
    }
}

/// Which objects are watched, and what is kept of each.
struct Watched<K, T> {
    api: Api<K>,
    config: Config,
    keep: fn(K) -> Option<T>,
}

impl<K, T> Watched<K, T>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    /// After a 429 the objects are listed anew: behind a load balancer, a 429 may be the only sign of a server's restart.
    async fn follow_through_throttling(&self, state: &Sender<State<T>>) {
        let mut throttling = Throttling::new();
        loop {
            let started = Instant::now();
            let Err(error) = self.follow(state).await else {
                return;
            };
            if started.elapsed() > MAX_THROTTLED {
                throttling = Throttling::new();
            }
            let Some(pause) =
                servers_answer(&error).and_then(|answer| throttling.pause_after(answer))
            else {
                state.send_replace(State::Failed(error.to_string()));
                return;
            };
            state.send_replace(State::Listing);
            sleep(pause).await;
        }
    }

    async fn follow(&self, state: &Sender<State<T>>) -> Result<(), Error> {
        let keep = self.keep;
        let key = |object: &K| {
            format!(
                "{}/{}",
                object.namespace().unwrap_or_default(),
                object.name_any()
            )
        };
        let set = |key: String, kept: Option<T>| {
            state.send_modify(|state| match (state, kept) {
                (State::Current(objects), Some(kept)) => _ = objects.insert(key, kept),
                (State::Current(objects), None) => _ = objects.remove(&key),
                _ => {}
            });
        };
        let mut events = pin!(watcher(self.api.clone(), self.config.clone()));
        let mut listed = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => _ = state.send_replace(State::Listing),
                Ok(Event::InitApply(object)) => listed.extend(Some(key(&object)).zip(keep(object))),
                Ok(Event::InitDone) => {
                    _ = state.send_replace(State::Current(std::mem::take(&mut listed)))
                }
                Ok(Event::Apply(object)) => set(key(&object), keep(object)),
                Ok(Event::Delete(object)) => set(key(&object), None),
                // The copy has only fallen too far behind, and the watcher lists again.
                Err(Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn servers_answer(error: &Error) -> Option<&Status> {
    match error {
        Error::WatchError(status)
        | Error::InitialListFailed(kube::Error::Api(status))
        | Error::WatchStartFailed(kube::Error::Api(status))
        | Error::WatchFailed(kube::Error::Api(status)) => Some(status),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::future::pending;

    use hyper::{Request, Response};
    use k8s_openapi::api::core::v1::Node;
    use kube::Client;
    use kube::client::Body;
    use serde_json::{Value, json};

    use super::*;

    /// A cache of Nodes' names, over a server that gives these answers in turn and then none.
    fn cache(answers: Vec<(u16, Value)>) -> WatchCache<Node, String> {
        let mut answers = answers.into_iter();
        let server = tower::service_fn(move |_: Request<Body>| {
            let answer = answers.next();
            async move {
                let Some((code, body)) = answer else {
                    return pending().await;
                };
                let body = Body::from(format!("{body}\n").into_bytes());
                Ok::<_, Infallible>(Response::builder().status(code).body(body).unwrap())
            }
        });
        let api = Api::all(Client::new(server, "default"));
        WatchCache::new(api, Config::default(), |node| node.metadata.name)
    }

    fn list(name: &str) -> (u16, Value) {
        let items = json!([{"metadata": {"name": name}}]);
        (
            200,
            json!({"metadata": {"resourceVersion": "1"}, "items": items}),
        )
    }

    fn refusal(code: u16, seconds: u32) -> (u16, Value) {
        let status = json!({
            "kind": "Status", "status": "Failure", "code": code,
            "message": "storage is (re)initializing", "details": {"retryAfterSeconds": seconds},
        });
        (code, status)
    }

    async fn names(cache: &mut WatchCache<Node, String>) -> Result<Vec<String>> {
        cache.read(|names| names.cloned().collect()).await
    }

    #[tokio::test]
    async fn a_429_on_a_list_is_waited_out() {
        let mut cache = cache(vec![refusal(429, 1), list("a")]);
        assert_eq!(names(&mut cache).await.unwrap(), ["a"]);
    }

    #[tokio::test]
    async fn a_429_on_a_watch_or_among_its_events_is_waited_out_and_the_objects_are_listed_anew() {
        let event = (200, json!({"type": "ERROR", "object": refusal(429, 1).1}));
        for throttled in [refusal(429, 1), event] {
            let mut cache = cache(vec![list("old"), throttled, list("new")]);
            names(&mut cache).await.unwrap();
            let is_new = |names: &mut dyn Iterator<Item = &String>| names.eq(["new"]);
            assert!(cache.until(is_new).await);
        }
    }

    #[tokio::test]
    async fn another_refusal_or_too_long_a_wait_fails_one_read() {
        for refusal in [refusal(500, 1), refusal(429, 3600)] {
            let mut cache = cache(vec![refusal, list("a")]);
            let failure = names(&mut cache).await.unwrap_err().to_string();
            assert!(failure.contains("storage is (re)initializing"), "{failure}");
            assert_eq!(names(&mut cache).await.unwrap(), ["a"]);
        }
    }

    #[tokio::test]
    async fn a_watch_that_panics_fails_the_read_and_leaves_no_stale_copy() {
        let node = json!({"metadata": {"resourceVersion": "2"}});
        let mut cache = cache(vec![
            list("a"),
            (200, json!({"type": "ADDED", "object": node})),
        ]);
        Arc::get_mut(&mut cache.watched).unwrap().keep = |node| Some(node.metadata.name.unwrap());
        _ = names(&mut cache).await;
        assert!(!cache.until(|_| false).await);
        assert!(!cache.is_running() || names(&mut cache).await.is_err());
    }
}
