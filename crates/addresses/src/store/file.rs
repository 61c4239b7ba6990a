//! Leases as files in one directory, for one machine.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use sandbox::Lock;
use sandbox::record::{self, Found, Record};
use serde::{Deserialize, Serialize};

use super::object::{self, Object};
use super::{Answer, Deletion, Query, Store, addresses_named};
use crate::lease::{AddressKey, Holder, Lease, Revision, Stored};
use crate::set::Span;

/// Longer than any `ipam.timeout`, so that the caller's deadline ends the wait.
const LOCK_TIMEOUT: Duration = Duration::from_secs(40);

/// One file for each Lease, and one lock that makes each write and each list atomic.
#[derive(Debug)]
pub struct FileStore {
    directory: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct LeaseFile<const IS_DURABLE: bool> {
    lease: Object,
}

impl<const IS_DURABLE: bool> Record for LeaseFile<IS_DURABLE> {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = IS_DURABLE;
}

impl FileStore {
    /// The store in `directory`, which is created when needed.
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
        }
    }

    async fn lock(&self) -> Result<Lock> {
        Lock::acquire(&self.directory.join("lock"), LOCK_TIMEOUT).await
    }

    fn path_of(&self, address_key: &AddressKey) -> PathBuf {
        self.directory
            .join(address_key.name())
            .with_added_extension("json")
    }

    fn read(&self, address_key: &AddressKey) -> Result<Option<Stored>> {
        let path = self.path_of(address_key);
        Ok(match record::read::<LeaseFile<false>>(&path)? {
            Found::Missing => None,
            Found::Whole(file) => Some(object::decode_at(address_key.clone(), &file.lease)),
            // Only a power cut empties a file, and only a pod's, since all others are synced. That pod is gone.
            Found::Damaged(_) if path.metadata().is_ok_and(|file| file.len() == 0) => None,
            Found::Damaged(_) => Some(Stored {
                lease: Lease::new(
                    address_key.clone(),
                    Holder::Unknown(format!("the damaged file {}", path.display())),
                ),
                revision: object::revision_of(&Object::default()),
            }),
        })
    }

    fn write(&self, lease: &Lease, uid: String) -> Result<Revision> {
        let revision = Revision {
            uid,
            resource_version: random_id(),
        };
        let path = self.path_of(&lease.address_key);
        let object = object::encode(lease, Some(&revision));
        // No pod outlives a power cut, but an exclusion must.
        match lease.holder {
            Holder::Pod(_) => record::write(&path, &LeaseFile::<false> { lease: object })?,
            _ => record::write(&path, &LeaseFile::<true> { lease: object })?,
        }
        Ok(revision)
    }
}

fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

impl Display for FileStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the file store in {}", self.directory.display())
    }
}

impl Store for FileStore {
    async fn create(&self, lease: &Lease) -> Answer<Option<Revision>> {
        let _lock = self.lock().await?;
        Ok(match self.read(&lease.address_key)? {
            None => Some(self.write(lease, random_id())?),
            Some(_) => None,
        })
    }

    async fn get(&self, address_key: &AddressKey) -> Answer<Option<Stored>> {
        let stored = self.read(address_key)?;
        let path = self.path_of(address_key);
        // The undo of a create that was killed asks for its Lease, and so finds the draft that was left behind.
        if stored.is_none() && record::draft_of(&path).exists() {
            let _lock = self.lock().await?;
            record::remove_draft(&path)?;
        }
        Ok(stored)
    }

    async fn replace(&self, lease: &Lease, revision: &Revision) -> Answer<Option<Revision>> {
        let _lock = self.lock().await?;
        Ok(match self.read(&lease.address_key)? {
            Some(stored) if stored.revision == *revision => {
                Some(self.write(lease, stored.revision.uid)?)
            }
            _ => None,
        })
    }

    async fn delete(&self, address_key: &AddressKey, revision: &Revision) -> Answer<Deletion> {
        let _lock = self.lock().await?;
        Ok(match self.read(address_key)? {
            None => Deletion::Missing,
            Some(stored) if stored.revision != *revision => Deletion::Changed,
            Some(_) => record::remove(&self.path_of(address_key)).map(|()| Deletion::Done)?,
        })
    }

    async fn list(&self, query: &Query) -> Answer<Vec<Stored>> {
        let _lock = self.lock().await?;
        let mut leases = Vec::new();
        for path in record::list(&self.directory, "json")? {
            if let Found::Whole(file) = record::read::<LeaseFile<false>>(&path)? {
                leases.extend(
                    object::decode(&file.lease).filter(|stored| query.matches(&stored.lease)),
                );
            }
        }
        Ok(leases)
    }

    async fn list_cached(&self, space: &str, span: Span) -> Answer<Vec<IpAddr>> {
        let paths = record::list(&self.directory, "json")?;
        Ok(addresses_named(
            space,
            span,
            paths.iter().filter_map(|path| path.file_stem()?.to_str()),
        ))
    }
}
