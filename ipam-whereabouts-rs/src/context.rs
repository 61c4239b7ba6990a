//! What the verbs share: the store, this node, and the choice of pools.

use std::time::Duration;

use addresses::config::{Addressing, CompatMode, IN_SWEEP, Section, Settings};
use addresses::deadline::Deadline;
use addresses::node::{LabelCache, LocalNode, NodeState, Noted, RecentCalls};
use addresses::plan::{Host, Pool};
use addresses::protocol::{Allocator, Siblings};
use addresses::store::{AnyStore, ApiServer, Location};
use anyhow::Result;
use cni::Call;
use model::ErrorKind;
use sandbox::Owner;

/// The most that a call spends on other attachments' unfinished DELs.
const SPARE_TIME: Duration = Duration::from_secs(2);
/// How long a DEL waits for the API server. A runtime gives all of a pod's DELs one minute, and a later call can
/// finish this one.
const DEL_TIME: Duration = Duration::from_secs(3);
/// The same, just after another call has given up on that server: enough to notice that it is back.
const DEL_TIME_IN_OUTAGE: Duration = Duration::from_millis(500);

pub struct Context {
    pub settings: Settings,
    pub node: LocalNode,
    pub recent: RecentCalls,
    store: AnyStore,
}

impl Context {
    /// Parses the whole config.
    pub fn of(call: &Call) -> Result<(Self, Addressing)> {
        let section = Section::read(&call.config, CompatMode::of(&call.environment.invoked_as))?;
        let settings = start_log(section.settings(&call.environment)?);
        Ok((Self::new(settings.node()?, settings), section.addressing()?))
    }

    fn new(node: LocalNode, settings: Settings) -> Self {
        let recent = RecentCalls::of(&settings.node_name, &settings.data_dir, node.store());
        Self {
            store: node.store().open(),
            node,
            recent,
            settings,
        }
    }

    /// Parses only what a DEL needs, and turns to the store of the attachment's ADD.
    pub fn for_teardown(call: &Call, owner: &Owner) -> Result<Self> {
        let section = Section::salvage(&call.config, CompatMode::of(&call.environment.invoked_as))?;
        let mut settings = start_log(section.settings(&call.environment)?);
        if matches!(settings.store, Location::Kubeconfig(_)) {
            settings.timeout = settings.timeout.min(DEL_TIME);
        }
        let node = settings.node()?.following(&owner.key())?;
        let is_in_sweep = call.environment.get(IN_SWEEP).is_some();
        Ok(Self::new(
            if is_in_sweep {
                node.in_container()
            } else {
                node
            },
            settings,
        ))
    }

    /// Whether the runtime is only tearing down a network that the sandbox never got.
    pub fn has_nothing_for(&self, owner: &Owner) -> bool {
        self.recent.is_fully_recorded(&owner.container_id)
            && matches!(self.node.load(&owner.key()), Ok(Noted::Nothing))
    }

    pub async fn del(&self, owner: &Owner) -> Result<()> {
        let is_away = self.recent.is_store_away();
        let deadline = match self.settings.timeout {
            timeout if is_away => Deadline::one_try(timeout.min(DEL_TIME_IN_OUTAGE)),
            timeout => Deadline::brief(timeout),
        };
        match self.allocator(&deadline).del(owner).await {
            Ok(siblings) => {
                if siblings == Siblings::Recorded {
                    self.recent
                        .set_fully_recorded(&owner.container_id, true)
                        .await;
                }
                self.after_success(&deadline).await;
                Ok(())
            }
            Err(error) => {
                // A single try does not prolong the outage, so that a server that is only slow gets its full time again.
                self.after_failure(
                    owner,
                    !is_away && ErrorKind::from_error(&error).is_transient(),
                )
                .await;
                Err(error)
            }
        }
    }

    /// Spares the DELs that follow a failed ADD their lists: a sandbox whose ADDs run here has no imported Lease.
    pub async fn after_failed_add(&self, owner: &Owner, code: ErrorKind) {
        if matches!(
            self.node.load(&owner.key()),
            Ok(Noted::Nothing | Noted::Released(_))
        ) {
            self.recent
                .set_fully_recorded(&owner.container_id, true)
                .await;
        }
        self.after_failure(owner, code.is_transient()).await;
    }

    async fn after_failure(&self, owner: &Owner, is_store_away: bool) {
        if is_store_away && matches!(self.store, AnyStore::Leases(_)) {
            self.recent.set_store_away(true).await;
        }
        self.node
            .limit_pending(&owner.key())
            .unwrap_or_else(|error| log::warn!("{error:#}"));
    }

    pub fn allocator<'a>(
        &'a self,
        deadline: &'a Deadline,
    ) -> Allocator<'a, AnyStore, Deadline, LocalNode> {
        Allocator::new(&self.store, deadline, &self.node)
    }

    /// The pools for this host, whose labels are filled in if the choice depends on them.
    pub async fn pools(
        &self,
        addressing: &Addressing,
        host: &mut Host,
        deadline: &Deadline,
    ) -> Result<Vec<Pool>> {
        if !addressing.needs_labels(host) {
            return addressing.pools(host);
        }
        let server = match &self.store {
            AnyStore::Leases(store) => store.server().clone(),
            AnyStore::Files(_) => ApiServer::from_kubeconfig(&self.settings.kubeconfig),
        };
        let cache = LabelCache::new(&self.settings.data_dir, self.node.identity(), server);
        let known = cache.fresh();
        if let Some(labels) = &known {
            host.labels.clone_from(labels);
            // If these choose no ToR, the operator may just have labelled the Node.
            if let Ok(pools) = addressing.pools(host) {
                return Ok(pools);
            }
        }
        host.labels = cache.refresh(known.as_ref(), deadline).await?;
        addressing.pools(host)
    }

    /// Finishes earlier DELs, now that the store has answered. The call has succeeded whatever comes of this.
    pub async fn after_success(&self, deadline: &Deadline) {
        self.recent.set_store_away(false).await;
        let spare = Deadline::after(deadline.left().min(SPARE_TIME));
        if let Err(error) = self.allocator(&spare).finish_released().await {
            log::warn!("an earlier DEL is still unfinished: {error:#}");
        }
    }
}

fn start_log(settings: Settings) -> Settings {
    cni::logging::start(settings.log_level, settings.log_file.as_deref());
    settings
}
