//! "Sweep against a birth": a new pod takes a dead one's address while a sweep is paused, at each of its steps.

use std::sync::mpsc::{Sender, channel};
use std::thread::{self, Scope, ScopedJoinHandle};

use serde_json::json;
use support::kill::{Ending, trace};
use support::operator::NODE;
use support::{Invocation, Pod, lab};

use super::world::{World, holder, only};

const SUCCESS: Ending = Ending::Finished { succeeded: true };

/// The tracer runs plugins, so this is a shell whose stdin starts the sweep.
fn sweep(world: &World) -> Invocation {
    let (railyard, namespace) = (lab::executable("railyard"), &world.cluster.namespace);
    let script = format!(
        "exec {} sweep --only node --node {NODE} -n {namespace}",
        railyard.display()
    );
    Invocation::for_program("/bin/sh".into(), &json!({}))
        .stdin(script)
        .env("KUBECONFIG", world.agent_kubeconfig())
}

/// Runs an ADD until the pod's Lease exists. The ADD goes on when the sender is dropped.
fn add_halfway<'scope>(
    scope: &'scope Scope<'scope, '_>,
    world: &'scope World,
    pod: &'scope Pod,
) -> (Sender<()>, ScopedJoinHandle<'scope, Ending>) {
    let ((halfway, is_halfway), (resume, resumed)) = (channel(), channel::<()>());
    let add = scope.spawn(move || {
        let mut halfway = Some(halfway);
        trace(&world.ipam(&only("10.1.0.1"), pod), "ADD", |step| {
            let is_due = halfway.is_some()
                && step.contains("/attached/")
                && world.cluster.holders() == [holder(pod)];
            if let Some(halfway) = halfway.take_if(|_| is_due) {
                halfway.send(()).unwrap();
                _ = resumed.recv();
            }
            false
        })
    });
    is_halfway.recv().unwrap();
    (resume, add)
}

/// A paused ADD returns only after the sweep has ended. False once the sweep has no such step.
fn survives_birth_at(world: &World, step: usize, is_add_paused: bool) -> bool {
    let (dead, born) = (Pod::create(), Pod::create());
    let ipam = world.ipam(&only("10.1.0.1"), &born);
    world.ipam(&only("10.1.0.1"), &dead).add().ok();
    dead.crash();
    let mut steps = 0;
    thread::scope(|scope| {
        let mut paused = None;
        let ending = trace(&sweep(world), "SWEEP", |_| {
            if steps == step && is_add_paused {
                paused = Some(add_halfway(scope, world, &born));
            } else if steps == step {
                ipam.add().ok();
            }
            steps += 1;
            false
        });
        assert_eq!(ending, SUCCESS, "step {step}");
        if let Some((resume, add)) = paused {
            drop(resume);
            assert_eq!(add.join().unwrap(), SUCCESS, "step {step}");
        }
    });
    assert_eq!(
        world.cluster.holders(),
        Vec::from_iter((steps > step).then(|| holder(&born))),
        "step {step}"
    );
    ipam.del().ok();
    steps > step
}

#[test]
fn a_newborns_lease_survives_a_sweep_that_was_paused_at_any_step() {
    let world = World::create();
    for is_add_paused in [false, true] {
        let steps = (0..)
            .take_while(|&step| survives_birth_at(&world, step, is_add_paused))
            .count();
        assert!(steps > 8, "the sweep had only {steps} steps");
    }
}
