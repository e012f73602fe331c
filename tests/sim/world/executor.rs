//! Runs the agents' futures between the events of the world.

use std::cell::{OnceCell, Ref, RefCell, RefMut};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use super::agent::SimWorld;
use super::{Misconfiguration, Nanos, Setup, State};
use crate::protocol::agent::Agent;
use crate::protocol::ids::Ward;

/// An agent that is polled this often while no time passes would spin on a real machine.
const MOST_POLLS: usize = 10_000;

/// One run of the simulator.
pub struct Sim {
    state: Rc<RefCell<State>>,
    tasks: Vec<Option<Task>>,
}

struct Task {
    id: u64,
    agent: Rc<Agent<SimWorld>>,
    future: Pin<Box<dyn Future<Output = ()>>>,
    woken: Arc<Flag>,
    waker: Waker,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Sim {
    pub fn new(setup: Setup) -> Self {
        Self { state: Rc::new(RefCell::new(State::new(setup))), tasks: Vec::new() }
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    pub fn state_mut(&mut self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    pub fn now(&self) -> Nanos {
        self.state().now
    }

    pub fn run_for(&mut self, span: Nanos) {
        self.run_until(span, |_| false);
    }

    /// Stops right after the event that makes `reached` true, or after `most`. True if it was reached.
    pub fn run_until(&mut self, most: Nanos, reached: impl Fn(&State) -> bool) -> bool {
        let limit = self.now() + most;
        loop {
            while let Some(node) = { self.state.borrow_mut().runnable.pop() } {
                self.poll_agent(node);
            }
            let mut state = self.state.borrow_mut();
            if reached(&state) {
                return true;
            }
            if !state.step(limit) {
                state.now = limit;
                return false;
            }
        }
    }

    /// Makes the node's task match its process, and polls it until it waits.
    fn poll_agent(&mut self, node: usize) {
        if self.tasks.len() <= node {
            self.tasks.resize_with(node + 1, || None);
        }
        for _ in 0..MOST_POLLS {
            let mut state = self.state.borrow_mut();
            let (now, host) = (state.now, &mut state.hosts[node]);
            let Some(run) = &mut host.boot.agent else {
                self.tasks[node] = None;
                return;
            };
            if run.stalled_until > now {
                return;
            }
            let task = match &mut self.tasks[node] {
                Some(task) if task.id == run.id => task,
                other => {
                    let (clock, misconfiguration) = (host.boot.clock, host.machine.misconfiguration);
                    let (state, cluster) = (self.state.clone(), OnceCell::new());
                    let world = SimWorld { state, node, id: run.id, clock, misconfiguration, cluster };
                    let renamed = misconfiguration == Some(Misconfiguration::AnotherName);
                    let name = if renamed { "renamed".into() } else { host.name.clone() };
                    other.insert(Task::new(world, Ward { name, boot: host.boot.id.clone() }))
                }
            };
            if std::mem::take(&mut run.sigterm) {
                task.agent.stop();
            }
            drop(state);
            if !task.woken.0.swap(false, Ordering::Relaxed) {
                return;
            }
            if task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_ready() {
                let mut state = self.state.borrow_mut();
                trace!(state, node, "agent ends");
                state.hosts[node].boot.agent = None;
                state.note_health(node);
            }
        }
        panic!("the agent of n{node} spins");
    }
}

impl Task {
    fn new(world: SimWorld, me: Ward) -> Self {
        let (id, woken) = (world.id, Arc::new(Flag(AtomicBool::new(true))));
        let agent = Rc::new(Agent::new(world, me));
        let running = agent.clone();
        Self { id, agent, future: Box::pin(async move { running.run().await }), waker: woken.clone().into(), woken }
    }
}
