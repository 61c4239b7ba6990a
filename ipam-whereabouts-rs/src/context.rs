//! What the verbs share: the store, this node, and the choice of pools.

use std::time::Duration;

use addresses::config::{Addressing, Dialect, Section, Settings};
use addresses::deadline::Deadline;
use addresses::node::{LabelCache, LocalNode, Node};
use addresses::plan::{Host, Pool};
use addresses::protocol::Allocator;
use addresses::store::{AnyStore, ApiServer};
use anyhow::Result;
use cni::Call;
use sandbox::Owner;

/// The most that a call spends on other attachments' unfinished DELs.
const SPARE_TIME: Duration = Duration::from_secs(2);

pub struct Context {
    pub settings: Settings,
    pub node: LocalNode,
    store: AnyStore,
}

impl Context {
    /// Parses the whole config.
    pub fn of(call: &Call) -> Result<(Self, Addressing)> {
        let section = Section::read(&call.config, Dialect::of(&call.environment.invoked_as))?;
        let settings = start_log(section.settings(&call.environment)?);
        let context = Self { node: settings.node()?, store: settings.store.open(), settings };
        Ok((context, section.addressing()?))
    }

    /// Parses only what a DEL needs, and turns to the store of the attachment's ADD.
    pub fn for_teardown(call: &Call, owner: &Owner) -> Result<Self> {
        let section = Section::salvage(&call.config, Dialect::of(&call.environment.invoked_as))?;
        let settings = start_log(section.settings(&call.environment)?);
        let node = settings.node()?.following(&owner.key())?;
        Ok(Self { store: node.store().open(), node, settings })
    }

    pub fn allocator<'a>(&'a self, deadline: &'a Deadline) -> Allocator<'a, AnyStore, Deadline, LocalNode> {
        Allocator::new(&self.store, deadline, &self.node)
    }

    /// The pools for this host, whose labels are filled in if the choice depends on them.
    pub async fn pools(&self, addressing: &Addressing, host: &mut Host, deadline: &Deadline) -> Result<Vec<Pool>> {
        if !addressing.needs_labels(host) {
            return addressing.pools(host);
        }
        let server = match &self.store {
            AnyStore::Leases(store) => store.server().clone(),
            AnyStore::Files(_) => ApiServer::of_kubeconfig(&self.settings.kubeconfig),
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
    pub async fn finish_released(&self, deadline: &Deadline) {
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
