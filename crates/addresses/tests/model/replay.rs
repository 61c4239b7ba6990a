//! Runs the shipped protocol one step at a time.
//!
//! A call is run from its start against the replies that it has had so far. The first thing that it then asks of
//! the store, the node or the clock is its next step. The protocol is deterministic, so each history is run once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::{self, Debug, Display};
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use addresses::deadline::RetryPolicy;
use addresses::lease::{AddressKey, Lease, Revision, Stored};
use addresses::node::{
    AttachmentRecord, DeviceRecord, DeviceState, Identity, NodeState, RecordState, SandboxState,
    Scope,
};
use addresses::protocol::Allocator;
use addresses::set::Span;
use addresses::store::{Answer, Deletion, Fault, Query, Store};
use anyhow::{Result, bail};
use sandbox::Sandbox;
use topology::DeviceId;

use crate::calls::{Call, Outcome};
use crate::world::{Local, Reply, Request, Shared};

#[derive(Clone, Debug)]
pub enum Step {
    Send(Shared<Request>),
    Local(Local),
    Pause,
    Return(Outcome),
}

/// A call that has had these replies.
#[derive(Clone)]
pub struct Position(Arc<Point>);

struct Point {
    call: Call,
    replies: Vec<Reply>,
    next: Step,
    onward: Mutex<HashMap<Reply, Position>>,
}

impl Position {
    pub fn start(call: Call) -> Self {
        Self::replayed(call, Vec::new())
    }

    pub fn call(&self) -> Call {
        self.0.call
    }

    pub fn next(&self) -> &Step {
        &self.0.next
    }

    pub fn after(&self, reply: Reply) -> Self {
        let replayed = |reply: &Reply| {
            Self::replayed(
                self.0.call,
                self.0.replies.iter().chain([reply]).cloned().collect(),
            )
        };
        self.0
            .onward
            .lock()
            .unwrap()
            .entry(reply)
            .or_insert_with_key(replayed)
            .clone()
    }

    fn replayed(call: Call, replies: Vec<Reply>) -> Self {
        let tape = Tape {
            replies: RefCell::new(replies.clone().into_iter()),
            next: RefCell::default(),
        };
        let node = TapeNode {
            tape: &tape,
            identity: call.identity(),
        };
        let allocator = Allocator::new(&tape, &tape, &node);
        let Poll::Ready(outcome) =
            pin!(call.run(&allocator)).poll(&mut Context::from_waker(Waker::noop()))
        else {
            panic!("the protocol waited for something other than its store, node and retry policy");
        };
        let next = tape.next.take().unwrap_or(Step::Return(outcome));
        Self(Arc::new(Point {
            call,
            replies,
            next,
            onward: Mutex::default(),
        }))
    }
}

impl PartialEq for Position {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Hash for Position {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl Debug for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} before {:?}", self.0.call, self.0.next)
    }
}

struct Tape {
    replies: RefCell<std::vec::IntoIter<Reply>>,
    next: RefCell<Option<Step>>,
}

impl Tape {
    /// Past the last reply everything fails, which unwinds the call. Only the first such step counts.
    fn play(&self, step: impl FnOnce() -> Step) -> Result<Reply> {
        if let Some(reply) = self.replies.borrow_mut().next() {
            return Ok(reply);
        }
        self.next.borrow_mut().get_or_insert_with(step);
        bail!("the tape has ended")
    }

    fn send(&self, request: impl FnOnce() -> Request) -> Answer<Reply> {
        match self.play(|| Step::Send(Shared::new(request())))? {
            Reply::Silence => Err(Fault::Unclear("no answer".into())),
            reply => Ok(reply),
        }
    }
}

macro_rules! expect {
    ($kind:ident in $reply:expr) => {
        match $reply? {
            Reply::$kind(value) => Ok(value),
            other => panic!("the protocol is not deterministic: it did not expect {other:?}"),
        }
    };
}

impl Display for Tape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the model")
    }
}

impl Store for Tape {
    async fn create(&self, lease: &Lease) -> Answer<Option<Revision>> {
        expect!(Written in self.send(|| Request::Create(lease.clone())))
    }

    async fn get(&self, address_key: &AddressKey) -> Answer<Option<Stored>> {
        expect!(Leases in self.send(|| Request::Get(address_key.clone())))
            .map(|found| found.first().map(Shared::cloned))
    }

    async fn replace(&self, lease: &Lease, revision: &Revision) -> Answer<Option<Revision>> {
        expect!(Written in self.send(|| Request::Replace(lease.clone(), revision.clone())))
    }

    async fn delete(&self, address_key: &AddressKey, revision: &Revision) -> Answer<Deletion> {
        expect!(Deleted in self.send(|| Request::Delete(address_key.clone(), revision.clone())))
    }

    async fn list(&self, query: &Query) -> Answer<Vec<Stored>> {
        expect!(Leases in self.send(|| Request::List(query.clone())))
            .map(|found| found.iter().map(Shared::cloned).collect())
    }

    async fn list_cached(&self, _: &str, _: Span) -> Answer<Vec<IpAddr>> {
        unreachable!("the blind tries cover every address of a scenario")
    }
}

impl RetryPolicy for Tape {
    async fn limit<T>(&self, request: impl Future<Output = Answer<T>>) -> Answer<T> {
        request.await
    }

    async fn pause(&self, _: Duration) -> bool {
        self.play(|| Step::Pause)
            .is_ok_and(|reply| reply == Reply::Flag(true))
    }

    fn start_undo(&self) {}
}

struct TapeNode<'a> {
    tape: &'a Tape,
    identity: Identity,
}

struct Guard<'a>(&'a Tape, String);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        _ = self.0.play(|| Step::Local(Local::Unlock(self.1.clone())));
    }
}

impl TapeNode<'_> {
    fn ask(&self, step: impl FnOnce() -> Local) -> Result<Reply> {
        self.tape.play(|| Step::Local(step()))
    }
}

impl<'a> NodeState for TapeNode<'a> {
    type Guard = Guard<'a>;

    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn data_dir(&self) -> &Path {
        Path::new("/")
    }

    async fn lock(&self, key: &str) -> Result<Guard<'a>> {
        self.ask(|| Local::Lock(key.into()))
            .map(|_| Guard(self.tape, key.into()))
    }

    fn try_lock(&self, key: &str) -> Result<Option<Guard<'a>>> {
        expect!(Flag in self.ask(|| Local::TryLock(key.into())))
            .map(|is_free| is_free.then(|| Guard(self.tape, key.into())))
    }

    fn keys(&self, scope: Scope) -> Result<Vec<String>> {
        expect!(Keys in self.ask(|| Local::Keys(scope)))
    }

    fn attached(&self) -> Result<Vec<AttachmentRecord>> {
        let records =
            expect!(Records in self.ask(|| Local::Attached)).map(|records| records.cloned());
        records.map(|all| {
            all.into_iter()
                .filter(|record| self.identity.shares_boot_with(&record.pod_holder))
                .collect()
        })
    }

    fn load_any(&self, key: &str) -> Result<RecordState> {
        expect!(RecordState in self.ask(|| Local::Load(key.into()))).map(|state| state.cloned())
    }

    fn save(&self, key: &str, record: &AttachmentRecord) -> Result<()> {
        self.ask(|| {
            Local::Save(
                key.into(),
                Shared::new(RecordState::Attached(record.clone())),
            )
        })
        .map(drop)
    }

    fn mark_released(&self, key: &str) -> Result<()> {
        self.ask(|| Local::MarkReleased(key.into())).map(drop)
    }

    fn forget(&self, key: &str) -> Result<()> {
        self.ask(|| Local::Forget(key.into())).map(drop)
    }

    fn devices(&self) -> Result<Vec<DeviceRecord>> {
        expect!(Device in self.ask(|| Local::LoadDevice))
            .map(|record| record.iter().map(Shared::cloned).collect())
    }

    fn load_device(&self, _: &DeviceId) -> Result<DeviceState> {
        Ok(self
            .devices()?
            .pop()
            .map_or(DeviceState::Missing, |record| {
                DeviceState::Recorded(record.into())
            }))
    }

    fn save_device(&self, record: &DeviceRecord) -> Result<()> {
        self.ask(|| Local::SaveDevice(Shared::new(record.clone())))
            .map(drop)
    }

    fn uptime(&self) -> Result<Duration> {
        expect!(Uptime in self.ask(|| Local::Uptime))
    }

    fn liveness(&self, sandboxes: &[&Sandbox]) -> Result<Vec<SandboxState>> {
        // As on a real node, another machine's sandbox looks like one of an earlier boot.
        let cookie = |sandbox: &&Sandbox| {
            (sandbox.boot_id == self.identity.boot_id).then_some(sandbox.cookie)
        };
        expect!(SandboxState in self.ask(|| Local::SandboxState(sandboxes.iter().map(cookie).collect())))
    }
}
