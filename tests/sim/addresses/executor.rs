//! Virtual time, and the tasks that wait for it or for a change of the state.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use fastrand::Rng;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::executor::{LocalPool, LocalSpawner};
use futures::future::{AbortHandle, Abortable, abortable};
use futures::task::LocalSpawnExt;

use super::{Node, Pool, Shared, Sim, State};
use crate::world::{Nanos, Queue};

type Event = Box<dyn FnOnce(&Sim)>;
type Condition = Box<dyn Fn(&State) -> bool>;

/// One run. It owns the tasks, which all hold its [`Sim`].
pub(super) struct Run {
    pub sim: Sim,
    tasks: LocalPool,
}

pub(super) struct Scheduler {
    now: Cell<Nanos>,
    events: RefCell<Queue<Event>>,
    waiting: RefCell<Vec<(Condition, oneshot::Sender<()>)>>,
    has_changed: Cell<bool>,
    spawner: LocalSpawner,
}

/// Futures that are killed together, wherever each one waits.
#[derive(Default)]
pub(super) struct Process(RefCell<Vec<AbortHandle>>);

impl Run {
    /// Boots a machine for each of `racks`, in that rack.
    pub fn new(seed: u64, pools: Vec<Pool>, racks: impl IntoIterator<Item = usize>) -> Self {
        let tasks = LocalPool::new();
        let scheduler = Scheduler {
            now: Cell::new(0),
            events: RefCell::default(),
            waiting: RefCell::default(),
            has_changed: Cell::new(false),
            spawner: tasks.spawner(),
        };
        let sim = Sim(Rc::new(Shared {
            scheduler,
            pools,
            state: RefCell::default(),
            checker: RefCell::default(),
            rng: RefCell::new(Rng::with_seed(seed)),
            coverage: RefCell::default(),
            is_traced: std::env::var_os("TRACE").is_some(),
        }));
        for (node, rack) in racks.into_iter().enumerate() {
            sim.state_mut().nodes.push(Node { rack, ..Node::default() });
            sim.add_machine(node);
        }
        Self { sim, tasks }
    }

    pub fn run_for(&mut self, span: Nanos) {
        let (sim, scheduler) = (&self.sim, &self.sim.0.scheduler);
        let end = sim.now() + span;
        loop {
            self.tasks.run_until_stalled();
            if scheduler.has_changed.take() {
                let (mut waiting, state) = (scheduler.waiting.borrow_mut(), sim.state());
                for (_, task) in waiting.extract_if(.., |(holds, task)| task.is_canceled() || holds(&state)) {
                    let _ = task.send(());
                }
                continue;
            }
            let Some((at, event)) = scheduler.events.borrow_mut().pop(end) else { return scheduler.now.set(end) };
            scheduler.now.set(at);
            event(sim);
        }
    }
}

impl Scheduler {
    pub fn note_change(&self) {
        self.has_changed.set(true);
    }
}

impl Sim {
    pub(super) fn now(&self) -> Nanos {
        self.0.scheduler.now.get()
    }

    pub(super) fn after(&self, delay: Nanos, event: impl FnOnce(&Sim) + 'static) {
        self.0.scheduler.events.borrow_mut().push(self.now() + delay, Box::new(event));
    }

    pub(super) async fn sleep(&self, span: Nanos) {
        let (task, woken) = oneshot::channel();
        self.after(span, |_| task.send(()).unwrap_or_default());
        let _ = woken.await;
    }

    /// Returns at a moment at which the condition holds.
    pub(super) async fn until(&self, holds: impl Fn(&State) -> bool + Clone + 'static) {
        while !holds(&self.state()) {
            let (task, woken) = oneshot::channel();
            self.0.scheduler.waiting.borrow_mut().push((Box::new(holds.clone()), task));
            let _ = woken.await;
        }
    }

    pub(super) fn spawn(&self, task: impl Future + 'static) {
        self.0.scheduler.spawner.spawn_local(task.map(drop)).expect("the run goes on");
    }
}

impl Process {
    pub fn adopt<F: Future>(&self, future: F) -> Abortable<F> {
        let (future, handle) = abortable(future);
        self.0.borrow_mut().push(handle);
        future
    }

    pub fn kill(&self) {
        self.0.take().iter().for_each(AbortHandle::abort);
    }
}
