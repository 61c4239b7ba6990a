//! The cluster's NetworkAttachmentDefinitions, of which there are none until Multus is installed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use kube::Client;
use kube::api::DynamicObject;
use kube::runtime::watcher::Config;

use crate::cluster::networks::{self, Nad, Network};
use crate::cluster::pages;
use crate::cluster::watch::Watch;

const ASK_FOR_MULTUS_EVERY: Duration = Duration::from_secs(120);
/// A NAD can be a hundred times the size of a Lease.
const PAGE: u32 = 20;

pub struct Nads {
    client: Client,
    watch: Watch<DynamicObject, Nad>,
    found_absent: Option<Instant>,
    last_good: HashMap<String, Vec<Network>>,
}

impl Nads {
    pub fn new(client: &Client) -> Self {
        let watch = Watch::new(
            networks::api(client),
            Config::default().page_size(PAGE),
            Nad::of,
        );
        Self {
            client: client.clone(),
            watch,
            found_absent: None,
            last_good: HashMap::new(),
        }
    }

    /// One that has a mistake keeps the networks that it last had.
    pub async fn read(&mut self) -> Result<Vec<Nad>> {
        if !self.watch.is_running()
            && self
                .found_absent
                .is_none_or(|then| then.elapsed() > ASK_FOR_MULTUS_EVERY)
        {
            self.found_absent =
                (!pages::is_served(&self.client, networks::GROUP).await?).then(Instant::now);
        }
        if self.found_absent.is_some() {
            return Ok(Vec::new());
        }
        let mut nads: Vec<Nad> = self.watch.read(|nads| nads.cloned().collect()).await?;
        for nad in nads.iter_mut().filter(|nad| nad.mistake.is_some()) {
            nad.networks = self.last_good.remove(&nad.definition).unwrap_or_default();
        }
        self.last_good = nads
            .iter()
            .map(|nad| (nad.definition.clone(), nad.networks.clone()))
            .collect();
        Ok(nads)
    }
}
