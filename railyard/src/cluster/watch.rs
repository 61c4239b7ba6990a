//! A copy of some of the cluster's objects that a watch keeps current, so that an idle pass asks nothing.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch::{Receiver, Sender, channel};
use tokio::task::JoinHandle;

/// The server ends a watch before the client's read timeout does, and it is resumed with no list.
const WATCH_SECONDS: u32 = 75;
/// The most objects that are in memory whole.
const PAGE: u32 = 100;

/// None until the first list has ended.
type State<T> = Option<Result<BTreeMap<String, T>, String>>;

/// What `keep` makes of each object. The watch starts at the first read, and ends with its value.
pub struct Watch<K, T> {
    api: Api<K>,
    config: Config,
    keep: fn(K) -> Option<T>,
    running: Option<Running<T>>,
}

struct Running<T> {
    task: JoinHandle<()>,
    state: Receiver<State<T>>,
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static, T: Send + Sync + 'static>
    Watch<K, T>
{
    pub fn new(api: Api<K>, config: Config, keep: fn(K) -> Option<T>) -> Self {
        let page = config.page_size.map_or(PAGE, |size| size.min(PAGE));
        Self {
            api,
            config: config.timeout(WATCH_SECONDS).page_size(page),
            keep,
            running: None,
        }
    }

    /// After any failure the next read lists anew: the server may have come back with an older etcd.
    pub async fn read<R>(
        &mut self,
        look: impl FnOnce(&mut dyn Iterator<Item = &T>) -> R,
    ) -> Result<R> {
        let running = self.running.get_or_insert_with(|| {
            let (sender, state) = channel(None);
            Running {
                task: tokio::spawn(follow(
                    self.api.clone(),
                    self.config.clone(),
                    self.keep,
                    sender,
                )),
                state,
            }
        });
        let failure = match &*running.state.wait_for(Option::is_some).await? {
            Some(Ok(objects)) => return Ok(look(&mut objects.values())),
            Some(Err(failure)) => failure.clone(),
            None => String::new(),
        };
        self.stop();
        Err(anyhow!(
            "cannot watch {}: {failure}",
            self.api.resource_url()
        ))
    }

    /// Waits until the copy is such, and says so. False as soon as the watch fails, or if it does not run.
    pub async fn until(&mut self, holds: impl Fn(&mut dyn Iterator<Item = &T>) -> bool) -> bool {
        let Some(running) = &mut self.running else {
            return false;
        };
        let is_over = |state: &State<T>| {
            state
                .as_ref()
                .is_some_and(|it| it.as_ref().map_or(true, |all| holds(&mut all.values())))
        };
        running
            .state
            .wait_for(is_over)
            .await
            .is_ok_and(|state| matches!(*state, Some(Ok(_))))
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn stop(&mut self) {
        self.running = None;
    }
}

async fn follow<K, T>(
    api: Api<K>,
    config: Config,
    keep: fn(K) -> Option<T>,
    state: Sender<State<T>>,
) where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let key = |object: &K| {
        format!(
            "{}/{}",
            object.namespace().unwrap_or_default(),
            object.name_any()
        )
    };
    let set = |key: String, kept: Option<T>| {
        state.send_modify(|state| match (state, kept) {
            (Some(Ok(objects)), Some(kept)) => _ = objects.insert(key, kept),
            (Some(Ok(objects)), None) => _ = objects.remove(&key),
            _ => {}
        });
    };
    let (mut events, mut listed) = (pin!(watcher(api, config)), BTreeMap::new());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => _ = state.send_replace(None),
            Ok(Event::InitApply(object)) => listed.extend(Some(key(&object)).zip(keep(object))),
            Ok(Event::InitDone) => _ = state.send_replace(Some(Ok(std::mem::take(&mut listed)))),
            Ok(Event::Apply(object)) => set(key(&object), keep(object)),
            Ok(Event::Delete(object)) => set(key(&object), None),
            // The copy has only fallen too far behind, and the watcher lists again.
            Err(kube::runtime::watcher::Error::WatchError(status)) if status.code == 410 => {}
            Err(error) => return drop(state.send_replace(Some(Err(error.to_string())))),
        }
    }
}
