//! Threads of calls, every order of their steps, and every fault within a budget.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Mutex;

use addresses::lease::Holder;
use addresses::node::RecordState;
use stateright::{Model, Property};

use crate::calls::{Call, Outcome, Pod};
use crate::replay::{Position, Step};
use crate::world::{Disk, Local, Preconditions, Reply, Request, Server, Shared, serve_locally};

pub const NEVER_TWICE: &str = "no address is in use twice";
const NODES: usize = 2;

/// What a thread does, one after another.
#[derive(Clone, Debug)]
pub enum Event {
    Call(Position),
    SandboxDies(Pod),
    RecordIsLost(Pod),
    Backup,
    /// The Leases are as they were at the backup, or else gone.
    Restore,
    /// Node 1 starts from a copy of node 0's disk.
    DiskIsCloned,
}

pub struct System {
    threads: Vec<Vec<Event>>,
    pub faults: u8,
    preconditions: Preconditions,
    /// Whether an ADD learns that its address is in use, and declines it.
    pub has_probe: bool,
    /// The calls that no thread lists. Equal ones must be one position.
    starts: Mutex<HashMap<Call, Position>>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct State {
    server: Shared<Server>,
    backup: Shared<Server>,
    is_restored: bool,
    disks: [Shared<Disk>; NODES],
    /// For each thread, how many events it has started, and the call that it is in.
    threads: Vec<(usize, Option<Position>)>,
    delayed: Vec<Shared<Request>>,
    was_delayed: bool,
    dead: u64,
    faults_left: u8,
    /// From an ADD's success until its DEL starts or its sandbox dies; for no pod, an exclusion.
    in_use: Shared<BTreeMap<Option<Pod>, Vec<IpAddr>>>,
    has_changed_address: bool,
    has_del_left_a_lease: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Step(usize),
    /// The request lands and its reply is lost.
    LoseReply(usize),
    /// The caller hears nothing, and the request lands at any later time, or never.
    Delay(usize),
    Deliver(usize),
    GiveUp(usize),
    Kill(usize),
}

impl System {
    pub fn new(threads: Vec<Vec<Event>>, faults: u8, preconditions: Preconditions) -> Self {
        Self {
            threads,
            faults,
            preconditions,
            has_probe: false,
            starts: Mutex::default(),
        }
    }

    fn start(&self, call: Call) -> Position {
        self.starts
            .lock()
            .unwrap()
            .entry(call)
            .or_insert_with(|| Position::start(call))
            .clone()
    }

    /// Runs each call to its end, with no fault.
    fn run(&self, state: &mut State, calls: impl IntoIterator<Item = Call>) {
        for mut position in calls.into_iter().map(|call| self.start(call)) {
            while !matches!(position.next(), Step::Return(_)) {
                position = position.after(self.step(state, 0, &position));
            }
        }
    }

    fn advance(&self, state: &mut State, thread: usize, position: &Position, reply: Reply) {
        let position = position.after(reply);
        state.threads[thread].1 = match (position.call(), position.next()) {
            (Call::Add(pod, subnets) | Call::Decline(pod, subnets, _), Step::Return(Ok(given)))
                if self.has_probe
                    && state
                        .uses()
                        .any(|(user, address)| user != Some(pod) && address == given[0]) =>
            {
                Some(self.start(Call::Decline(pod, subnets, given[0])))
            }
            (call, Step::Return(outcome)) => {
                state.returned(call, outcome);
                None
            }
            _ => Some(position.clone()),
        };
    }

    fn serve(&self, state: &mut State, request: &Request) -> Reply {
        if request.is_write() {
            state
                .server
                .change(|server| server.write(request, self.preconditions))
        } else {
            state.server.read(request)
        }
    }

    fn step(&self, state: &mut State, thread: usize, position: &Position) -> Reply {
        match position.next() {
            Step::Send(request) => self.serve(state, request),
            Step::Local(step) => serve_locally(
                &mut state.disks[position.call().node()],
                step,
                thread,
                state.dead,
            ),
            Step::Pause => Reply::Flag(true),
            Step::Return(_) => unreachable!(),
        }
    }

    fn start_next(&self, state: &mut State, thread: usize) {
        let event = &self.threads[thread][state.threads[thread].0];
        state.threads[thread].0 += 1;
        match event {
            Event::Call(position) => {
                match position.call() {
                    Call::Del(pod) => _ = state.in_use.change(|in_use| in_use.remove(&Some(pod))),
                    Call::Unexclude(_) => _ = state.in_use.change(|in_use| in_use.remove(&None)),
                    _ => {}
                }
                state.threads[thread].1 = Some(position.clone());
            }
            Event::SandboxDies(pod) => {
                state.dead |= 1 << pod.sandbox;
                state.in_use.change(|in_use| in_use.remove(&Some(*pod)));
            }
            Event::Backup => state.backup = state.server.clone(),
            Event::Restore => {
                state
                    .server
                    .change(|server| server.leases = state.backup.leases.clone());
                state.is_restored = true;
            }
            Event::DiskIsCloned => {
                let records = state.disks[0].records.clone();
                state.disks[1].change(|disk| disk.records.extend(records));
            }
            Event::RecordIsLost(pod) => {
                state.disks[pod.node]
                    .change(|disk| disk.records.remove(&pod.pod_holder().owner.key()));
            }
        }
    }

    fn is_over(&self, state: &State) -> bool {
        state
            .threads
            .iter()
            .zip(&self.threads)
            .all(|((started, call), events)| call.is_none() && *started == events.len())
    }

    /// Ends every sandbox, sweeps each node once, and says whether that left nothing.
    fn is_clean_after_sweeps(&self, state: &State) -> bool {
        let mut state = State {
            dead: u64::MAX,
            ..state.clone()
        };
        self.run(&mut state, [0, 1].map(Call::Sweep));
        let is_copy = |stored: &Shared<RecordState>| match &**stored {
            RecordState::Attached(record) | RecordState::Released(record) => {
                record.pod_holder.node == "0"
            }
            _ => false,
        };
        state
            .server
            .leases
            .values()
            .all(|stored| stored.lease.pod_holder().is_none())
            && state.disks[0].records.is_empty()
            && state.disks[1].records.values().all(is_copy)
    }

    /// Ends the sandboxes that use no address, sweeps and repairs each node, and says whether all others have Leases.
    fn is_whole_after_repairs(&self, state: &State) -> bool {
        let live = state
            .uses()
            .filter_map(|(pod, _)| pod)
            .fold(0, |live, pod| live | 1 << pod.sandbox);
        let mut state = State {
            dead: !live,
            ..state.clone()
        };
        self.run(
            &mut state,
            [
                Call::Sweep(0),
                Call::Sweep(1),
                Call::Repair(0),
                Call::Repair(1),
            ],
        );
        state
            .uses()
            .all(|(user, address)| state.is_backed(user, address))
    }
}

impl State {
    fn returned(&mut self, call: Call, outcome: &Outcome) {
        match (call, outcome) {
            (Call::Add(pod, _) | Call::Decline(pod, ..), Ok(given)) => {
                let earlier = self
                    .in_use
                    .change(|in_use| in_use.insert(Some(pod), given.clone()));
                self.has_changed_address |= earlier.is_some_and(|earlier| earlier != *given);
            }
            (Call::Exclude(_), Ok(held)) => {
                _ = self
                    .in_use
                    .change(|in_use| in_use.insert(None, held.clone()))
            }
            (Call::Del(pod), Ok(_)) if !self.was_delayed && !self.is_restored => {
                let pod_holder = pod.pod_holder();
                let mut leases = self.server.leases.values();
                self.has_del_left_a_lease |= leases
                    .any(|stored| stored.lease.is_held_by(&pod_holder.owner, &pod_holder.node));
            }
            _ => {}
        }
    }

    fn uses(&self) -> impl Iterator<Item = (Option<Pod>, IpAddr)> {
        self.in_use
            .iter()
            .flat_map(|(user, addresses)| addresses.iter().map(|address| (*user, *address)))
    }

    fn is_backed(&self, user: Option<Pod>, address: IpAddr) -> bool {
        match (
            user,
            self.server
                .leases
                .get(&address)
                .map(|stored| &stored.lease.holder),
        ) {
            (Some(pod), Some(Holder::Pod(pod_holder))) => pod_holder
                .sandbox
                .as_ref()
                .is_some_and(|own| own.cookie == pod.sandbox),
            (None, Some(Holder::Excluded { .. })) => true,
            _ => false,
        }
    }
}

impl Model for System {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            server: Shared::new(Server::default()),
            backup: Shared::new(Server::default()),
            is_restored: false,
            disks: [(); NODES].map(|()| Shared::new(Disk::default())),
            threads: vec![(0, None); self.threads.len()],
            delayed: Vec::new(),
            was_delayed: false,
            dead: 0,
            faults_left: self.faults,
            in_use: Shared::new(BTreeMap::new()),
            has_changed_address: false,
            has_del_left_a_lease: false,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        actions.extend((0..state.delayed.len()).map(Action::Deliver));
        let may_fail = state.faults_left > 0;
        for (thread, (started, position)) in state.threads.iter().enumerate() {
            let Some(position) = position else {
                if *started < self.threads[thread].len() {
                    actions.push(Action::Step(thread));
                }
                continue;
            };
            match position.next() {
                Step::Local(Local::Lock(key))
                    if state.disks[position.call().node()].locks.contains_key(key) =>
                {
                    continue;
                }
                Step::Send(request) if may_fail && request.is_write() => {
                    actions.extend([Action::LoseReply(thread), Action::Delay(thread)]);
                }
                Step::Send(_) if may_fail => actions.push(Action::LoseReply(thread)),
                Step::Pause => actions.push(Action::GiveUp(thread)),
                _ => {}
            }
            actions.push(Action::Step(thread));
            if may_fail {
                actions.push(Action::Kill(thread));
            }
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut state = state.clone();
        let thread = match action {
            Action::Deliver(index) => {
                let request = state.delayed.remove(index);
                self.serve(&mut state, &request);
                return Some(state);
            }
            Action::Step(thread) | Action::GiveUp(thread) => thread,
            Action::LoseReply(thread) | Action::Delay(thread) | Action::Kill(thread) => {
                state.faults_left -= 1;
                thread
            }
        };
        let Some(position) = state.threads[thread].1.take() else {
            self.start_next(&mut state, thread);
            return Some(state);
        };
        let reply = match (action, position.next()) {
            (Action::Kill(_), _) => {
                state.disks[position.call().node()]
                    .change(|disk| disk.locks.retain(|_, holder| *holder != thread));
                return Some(state);
            }
            (Action::Delay(_), Step::Send(request)) => {
                state.delayed.push(request.clone());
                state.was_delayed = true;
                Reply::Silence
            }
            (Action::LoseReply(_), Step::Send(request)) => {
                self.serve(&mut state, request);
                Reply::Silence
            }
            (Action::GiveUp(_), _) => Reply::Flag(false),
            _ => self.step(&mut state, thread, &position),
        };
        self.advance(&mut state, thread, &position, reply);
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(NEVER_TWICE, |_, state: &State| {
                state.uses().all(|(_, address)| {
                    state.uses().filter(|(_, other)| *other == address).count() == 1
                })
            }),
            Property::always("an address in use has its Lease", |_, state: &State| {
                state.is_restored
                    || state
                        .uses()
                        .all(|(user, address)| state.is_backed(user, address))
            }),
            Property::always(
                "after a restore, the repairs give it its Lease again",
                |system: &Self, state: &State| {
                    !state.is_restored
                        || !system.is_over(state)
                        || system.is_whole_after_repairs(state)
                },
            ),
            Property::always(
                "a repeated ADD gives the same addresses",
                |_, state: &State| !state.has_changed_address,
            ),
            Property::always("DEL leaves nothing that had landed", |_, state: &State| {
                !state.has_del_left_a_lease
            }),
            Property::always(
                "nothing outlasts the sweeps",
                |system: &Self, state: &State| {
                    !system.is_over(state) || system.is_clean_after_sweeps(state)
                },
            ),
            Property::sometimes(
                "an address is in use after every fault",
                |system: &Self, state: &State| {
                    system.is_over(state) && state.faults_left == 0 && state.uses().next().is_some()
                },
            ),
        ]
    }
}
