//! Addresses that could not be given back when their device was.
//!
//! A debt is a file of its own, so that the device's journal can end and the next pod can have the device.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use cni::{Call, Ipam};
use log::warn;
use model::{Config, ErrorKind, NetworkName};
use sandbox::record::{self, Found, Record};
use sandbox::{Lock, Owner};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Journal, JournalStore, LOCK_TIMEOUT, RUN_DIR};
use model::Failures;

/// What a call may spend on the debts of others.
const ERRAND_TIME: Duration = Duration::from_secs(5);
/// Beyond this many debts, only a journal makes another: each retry of a sandbox in an outage would add some.
const MAX_DEBTS: usize = 64;

/// What it takes to send an IPAM a DEL later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IpamCall {
    /// Its stdin.
    pub config: String,
    /// `CNI_ARGS`.
    pub arguments: String,
    /// The ID in the firmware of the machine that made the call, if that has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub product_uuid: Option<String>,
}

/// A DEL that an IPAM is still to get.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingRelease {
    /// Whose addresses they are.
    pub owner: Owner,
    /// The call that took them.
    pub ipam: IpamCall,
}

impl Record for PendingRelease {
    const VERSION: u32 = 1;
    // The runtime has been told that all is done, so nothing else remembers the address.
    const IS_DURABLE: bool = true;
}

impl IpamCall {
    /// The IPAM's part in `call`.
    pub fn of(call: &Call, ipam: &Ipam) -> Self {
        let arguments = call
            .environment
            .get("CNI_ARGS")
            .map(|text| text.to_string_lossy().into_owned());
        let config = String::from_utf8_lossy(ipam.stdin()).into_owned();
        Self {
            config,
            arguments: arguments.unwrap_or_default(),
            product_uuid: sandbox::product_uuid(),
        }
    }

    /// Whether it came with a copy of another machine's disk. An IPAM such as whereabouts would not ask.
    fn is_foreign(&self) -> bool {
        self.product_uuid
            .as_ref()
            .zip(sandbox::product_uuid())
            .is_some_and(|(theirs, own)| *theirs != own)
    }

    /// Whether `ipam` is set up as this call's was. A NAD can be edited while its pods run.
    fn is_like(&self, ipam: &Ipam) -> bool {
        setup_of(self.config.as_bytes()) == setup_of(ipam.stdin())
    }
}

/// A digest of a config's `ipam`, which decides the store that has its addresses.
fn setup_of(config: &[u8]) -> u128 {
    let section = Config::parse(config, "")
        .ok()
        .and_then(|config| config.get("ipam").map(ToString::to_string));
    sandbox::digest(&[&section.unwrap_or_default()])
}

impl JournalStore {
    fn debt_directory(&self) -> PathBuf {
        self.directory.join("owed")
    }

    fn debt_file(&self, owner: &Owner, ipam: &IpamCall) -> PathBuf {
        self.debt_directory().join(format!(
            "{}-{:032x}.json",
            owner.key(),
            setup_of(ipam.config.as_bytes())
        ))
    }

    fn debts(&self) -> Result<Vec<PendingRelease>> {
        let read = |path: &PathBuf| match record::read(path) {
            Ok(Found::Whole(debt)) => Some(debt),
            Ok(Found::Damaged(how)) => {
                warn!(
                    "{} is damaged ({how}): have the IPAM free its addresses by a GC or a sweep, and delete it",
                    path.display()
                );
                None
            }
            _ => None,
        };
        Ok(record::list(&self.debt_directory(), "json")?
            .iter()
            .filter_map(read)
            .collect())
    }

    /// Sends the journal's IPAM a DEL, or else notes the debt.
    pub(super) async fn give_back(&self, journal: &Journal, present: Option<&Ipam>) -> Result<()> {
        let Journal {
            owner,
            ipam: Some(saved),
            ..
        } = journal
        else {
            return Ok(());
        };
        if saved.is_foreign() {
            return Ok(());
        }
        let is_later =
            |other: &Journal| other.plan.device != journal.plan.device && !other.is_released;
        let outcome = match present.filter(|ipam| saved.is_like(ipam)) {
            Some(ipam) => ipam.del().await,
            None if self.has_attachment(owner, is_later)? => Ok(()),
            None => self.replay(owner, saved).await,
        };
        self.settle(owner, saved, outcome)
    }

    /// An IPAM knows only the owner, so a DEL for an earlier attachment would free the addresses of a later one.
    fn has_attachment(&self, owner: &Owner, counts: impl Fn(&Journal) -> bool) -> Result<bool> {
        let is_it = |journal: &Journal| {
            journal.owner == *owner && journal.ipam.is_some() && counts(journal)
        };
        Ok(self
            .entries()?
            .iter()
            .any(|entry| matches!(self.read(entry), Ok(Found::Whole(journal)) if is_it(&journal))))
    }

    /// Sends a DEL for an owner that no journal names, or whose IPAM refused its ADD.
    ///
    /// Only a store that is out of reach makes a debt: one for a config that cannot work would never be paid.
    pub async fn give_back_unrecorded(
        &self,
        call: &Call,
        owner: &Owner,
        ipam: &Ipam,
    ) -> Result<()> {
        let has_room = || {
            record::list(&self.debt_directory(), "json").is_ok_and(|debts| debts.len() < MAX_DEBTS)
        };
        match ipam.del().await {
            Err(error) if !ErrorKind::from_error(&error).is_transient() || !has_room() => {
                Err(error)
            }
            outcome => self.settle(owner, &IpamCall::of(call, ipam), outcome),
        }
    }

    fn settle(&self, owner: &Owner, ipam: &IpamCall, outcome: Result<()>) -> Result<()> {
        match outcome {
            Ok(()) if !self.debt_directory().exists() => Ok(()),
            Ok(()) => record::remove(&self.debt_file(owner, ipam)),
            Err(error) => {
                warn!("the addresses of {owner} will be given back by a later call: {error:#}");
                record::write(
                    &self.debt_file(owner, ipam),
                    &PendingRelease {
                        owner: owner.clone(),
                        ipam: ipam.clone(),
                    },
                )
            }
        }
    }

    async fn replay(&self, owner: &Owner, saved: &IpamCall) -> Result<()> {
        if saved.is_foreign() {
            return Ok(());
        }
        let ipam = Ipam::from_earlier_call(
            saved.config.as_bytes(),
            &owner.attachment(),
            &self.environment,
        )?;
        let ipam = ipam.context("the saved config names no IPAM")?;
        ipam.with_arguments(&saved.arguments)
            .under(self.ipam_root.clone())
            .del()
            .await
    }

    /// Whether addresses of this owner are still to be given back.
    pub fn is_owed_by(&self, owner: &Owner) -> Result<bool> {
        Ok(self.debts()?.iter().any(|debt| debt.owner == *owner))
    }

    /// Clears the way for the IPAM's ADD of a journal that has just been written, should its owner have debts.
    pub async fn prepare_to_take(&self, journal: &Journal) -> Result<()> {
        let Journal {
            owner,
            ipam: Some(ipam),
            ..
        } = journal
        else {
            return Ok(());
        };
        if !self.is_owed_by(owner)? {
            return Ok(());
        }
        // This waits out a call that began to pay before the journal was there. Later ones see the journal.
        let lock = lock_of(owner).await?;
        // host-local refuses an owner that it knows. If this fails, the attachment's own DEL pays.
        if self.debt_file(owner, ipam).exists() && self.replay(owner, ipam).await.is_ok() {
            record::remove(&self.debt_file(owner, ipam))?;
        }
        lock.remove()
    }

    async fn pay(&self, PendingRelease { owner, ipam }: &PendingRelease) -> Result<()> {
        let lock = lock_of(owner).await?;
        let paid = async {
            if self.debt_file(owner, ipam).exists() && !self.has_attachment(owner, |_| true)? {
                self.replay(owner, ipam).await?;
                record::remove(&self.debt_file(owner, ipam))?;
            }
            anyhow::Ok(())
        };
        let paid = paid
            .await
            .with_context(|| format!("cannot give back the addresses of {owner}"));
        lock.remove().and(paid)
    }

    /// Pays the debts of the owners that `is_due` picks. A store that is out of reach is tried only once.
    pub async fn pay_debts(&self, is_due: impl Fn(&Owner) -> bool) -> Result<()> {
        let (mut failures, mut out_of_reach) = (Failures::default(), Vec::new());
        for debt in self.debts()?.iter().filter(|debt| is_due(&debt.owner)) {
            let setup = setup_of(debt.ipam.config.as_bytes());
            if !out_of_reach.contains(&setup) {
                let paid = self.pay(debt).await;
                out_of_reach.extend(
                    paid.as_ref()
                        .is_err_and(|error| ErrorKind::from_error(error).is_transient())
                        .then_some(setup),
                );
                failures.note(paid);
            }
        }
        failures.finish()
    }

    /// Pays what it can of a network's debts, for a call whose own IPAM has just answered. It never fails that call.
    pub async fn pay_debts_in_passing(&self, network: &NetworkName) {
        if let Ok(Err(error)) = timeout(
            ERRAND_TIME,
            self.pay_debts(|owner| owner.network == *network),
        )
        .await
        {
            warn!("{error:#}");
        }
    }
}

async fn lock_of(owner: &Owner) -> Result<Lock> {
    Lock::acquire(
        &Path::new(RUN_DIR).join(format!("{}.lock", owner.key())),
        LOCK_TIMEOUT,
    )
    .await
}
