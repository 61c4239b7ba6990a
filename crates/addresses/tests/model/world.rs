//! The model's API server and nodes. The contract tests hold the real stores to the same rules.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use addresses::lease::{AddressKey, Lease, Revision, Stored};
use addresses::node::{AttachmentRecord, DeviceRecord, RecordState, SandboxState, Scope};
use addresses::store::{Deletion, Query};

/// A value that is cheap to clone and to hash, as every state is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shared<T>(u64, Arc<T>);

impl<T: Clone + Hash> Shared<T> {
    pub fn new(value: T) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        Self(hasher.finish(), Arc::new(value))
    }

    pub fn cloned(&self) -> T {
        T::clone(&self.1)
    }

    pub fn change<R>(&mut self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut value = self.cloned();
        let outcome = change(&mut value);
        *self = Self::new(value);
        outcome
    }
}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0);
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.1
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Request {
    Create(Lease),
    Get(AddressKey),
    Replace(Lease, Revision),
    Delete(AddressKey, Revision),
    List(Query),
}

impl Request {
    pub fn is_write(&self) -> bool {
        !matches!(self, Self::Get(_) | Self::List(_))
    }
}

#[derive(Clone, Debug)]
pub enum Local {
    Lock(String),
    TryLock(String),
    Unlock(String),
    Keys(Scope),
    Attached,
    Load(String),
    Save(String, Shared<RecordState>),
    MarkReleased(String),
    Forget(String),
    LoadDevice,
    SaveDevice(Shared<DeviceRecord>),
    Uptime,
    /// Sandboxes of this boot, by their cookies.
    SandboxState(Vec<Option<u64>>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reply {
    Silence,
    Flag(bool),
    Written(Option<Revision>),
    Deleted(Deletion),
    Leases(Vec<Shared<Stored>>),
    Keys(Vec<String>),
    RecordState(Shared<RecordState>),
    Records(Shared<Vec<AttachmentRecord>>),
    Device(Option<Shared<DeviceRecord>>),
    Uptime(Duration),
    SandboxState(Vec<SandboxState>),
}

/// Which of a DELETE's preconditions the server heeds. All but the first are there to be caught.
#[derive(Clone, Copy, Debug)]
pub enum Preconditions {
    Both,
    UidOnly,
    Neither,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Server {
    pub leases: BTreeMap<IpAddr, Shared<Stored>>,
    writes: BTreeMap<IpAddr, u32>,
}

impl Server {
    pub fn read(&self, request: &Request) -> Reply {
        let is_asked_for = |stored: &&Shared<Stored>| match request {
            Request::Get(address_key) => stored.lease.address_key == *address_key,
            Request::List(query) => query.matches(&stored.lease),
            _ => unreachable!(),
        };
        Reply::Leases(self.leases.values().filter(is_asked_for).cloned().collect())
    }

    pub fn write(&mut self, request: &Request, preconditions: Preconditions) -> Reply {
        match request {
            Request::Create(lease) if self.leases.contains_key(&lease.address_key.address) => {
                Reply::Written(None)
            }
            Request::Create(lease) => self.store(lease, None),
            Request::Replace(lease, revision) => {
                match self.leases.get(&lease.address_key.address) {
                    Some(stored) if stored.revision != *revision => Reply::Written(None),
                    // The API server gives no new revision to a write that changes nothing.
                    Some(stored) if stored.lease == *lease => {
                        Reply::Written(Some(revision.clone()))
                    }
                    Some(_) => self.store(lease, Some(&revision.uid)),
                    None => Reply::Written(None),
                }
            }
            Request::Delete(address_key, revision) => {
                let Some(stored) = self.leases.get(&address_key.address) else {
                    return Reply::Deleted(Deletion::Missing);
                };
                let is_met = match preconditions {
                    Preconditions::Both => stored.revision == *revision,
                    Preconditions::UidOnly => stored.revision.uid == revision.uid,
                    Preconditions::Neither => true,
                };
                self.leases
                    .retain(|address, _| !is_met || *address != address_key.address);
                Reply::Deleted(if is_met {
                    Deletion::Done
                } else {
                    Deletion::Changed
                })
            }
            Request::Get(_) | Request::List(_) => unreachable!(),
        }
    }

    fn store(&mut self, lease: &Lease, uid: Option<&String>) -> Reply {
        let writes = self.writes.entry(lease.address_key.address).or_default();
        *writes += 1;
        let revision = Revision {
            uid: uid.cloned().unwrap_or(writes.to_string()),
            resource_version: writes.to_string(),
        };
        self.leases.insert(
            lease.address_key.address,
            Shared::new(Stored {
                lease: lease.clone(),
                revision: revision.clone(),
            }),
        );
        Reply::Written(Some(revision))
    }
}

/// One node's files and clock.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Disk {
    pub records: BTreeMap<String, Shared<RecordState>>,
    pub device: Option<Shared<DeviceRecord>>,
    pub uptime: Duration,
    /// The thread that holds each lock.
    pub locks: BTreeMap<String, usize>,
}

/// Does one step of `thread` on its node. `dead` has a bit for each sandbox that is gone.
pub fn serve_locally(disk: &mut Shared<Disk>, step: &Local, thread: usize, dead: u64) -> Reply {
    match step {
        Local::Lock(key) | Local::TryLock(key) if disk.locks.contains_key(key) => {
            return Reply::Flag(false);
        }
        Local::Lock(key) | Local::TryLock(key) => {
            _ = disk.change(|disk| disk.locks.insert(key.clone(), thread))
        }
        Local::Unlock(key) => _ = disk.change(|disk| disk.locks.remove(key)),
        Local::Save(key, state) => {
            _ = disk.change(|disk| disk.records.insert(key.clone(), state.clone()))
        }
        Local::Forget(key) => _ = disk.change(|disk| disk.records.remove(key)),
        Local::LoadDevice => return Reply::Device(disk.device.clone()),
        Local::SaveDevice(record) => disk.change(|disk| {
            disk.device = Some(record.clone()).filter(|_| !record.reservations.is_empty())
        }),
        Local::Uptime => return Reply::Uptime(disk.uptime),
        Local::MarkReleased(key) => {
            if let Some(RecordState::Attached(record)) = disk.records.get(key).map(Shared::cloned) {
                disk.change(|disk| {
                    disk.records
                        .insert(key.clone(), Shared::new(RecordState::Released(record)))
                });
            }
        }
        Local::Load(key) => {
            return Reply::RecordState(
                disk.records
                    .get(key)
                    .cloned()
                    .unwrap_or_else(|| Shared::new(RecordState::Missing)),
            );
        }
        Local::Attached => {
            let attached = |state: &Shared<RecordState>| {
                if let RecordState::Attached(record) = state.cloned() {
                    Some(record)
                } else {
                    None
                }
            };
            return Reply::Records(Shared::new(
                disk.records.values().filter_map(attached).collect(),
            ));
        }
        Local::Keys(scope) => {
            let wanted = disk.records.iter().filter(|(_, state)| {
                *scope == Scope::All || matches!(***state, RecordState::Released(_))
            });
            return Reply::Keys(wanted.map(|(key, _)| key.clone()).collect());
        }
        Local::SandboxState(cookies) => {
            let liveness = |cookie: &Option<u64>| {
                if cookie.is_some_and(|cookie| dead & 1 << cookie == 0) {
                    SandboxState::Alive
                } else {
                    SandboxState::Gone
                }
            };
            return Reply::SandboxState(cookies.iter().map(liveness).collect());
        }
    }
    Reply::Flag(true)
}
