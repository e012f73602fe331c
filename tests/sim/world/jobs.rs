//! Fencing Jobs: what Kubernetes does with them, and what their pods do to a machine.

use std::sync::Arc;

use super::{Disruption, MS, Nanos, SEC, Seen, State, index};
use crate::check::Fact;
use crate::protocol::ids::{BootId, NodeUid, Version};
use crate::protocol::node::Taint;
use crate::protocol::power::status::JobId;
use crate::protocol::power::world::{self, JobOrder, JobState};
use crate::protocol::world::{Api, ApiFailure};

const ROUND: Nanos = 500 * MS;
const DEADLINE: Nanos = 120 * SEC;

/// What is wrong with the way to switch a machine off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BmcFault {
    Fails,
    /// The machine goes off, and the pod fails all the same.
    FailsAfterwards,
    /// The pod waits until the fault is over.
    Hangs,
    /// The pod succeeds, and this machine runs on.
    WrongMachine,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub name: Arc<str>,
    pub version: Version,
    pub victim: usize,
    pub victim_uid: NodeUid,
    pub boot: BootId,
    pub agent_boot: Option<BootId>,
    pub is_hook: bool,
    pub avoid: Vec<usize>,
    pub state: JobState,
    deadline: Nanos,
    pub pod: JobPod,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobPod {
    /// There is none, or it has finished.
    None,
    Unscheduled,
    Bound(usize),
    /// It runs in that boot of its host.
    Running(usize, BootId),
    /// Its kubelet has yet to report whether it succeeded.
    Exited(usize, bool),
}

impl Job {
    pub fn new(order: &JobOrder) -> Self {
        let (node, fence, is_hook) = (order.node, order.fence, order.hook.is_some());
        Self {
            name: format!("{}-{}-{}{}", node.name, fence.id, fence.attempts, if is_hook { "-hook" } else { "" }).into(),
            version: node.version.clone(),
            victim: index(&node.name),
            victim_uid: node.uid.clone(),
            boot: fence.boot.clone(),
            agent_boot: fence.agent_boot.clone(),
            is_hook,
            avoid: order.avoid.iter().map(index).collect(),
            state: JobState::Suspended,
            deadline: 0,
            pod: JobPod::None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, JobState::Running(_))
    }

    pub fn host(&self) -> Option<usize> {
        match self.pod {
            JobPod::None | JobPod::Unscheduled => None,
            JobPod::Bound(host) | JobPod::Running(host, _) | JobPod::Exited(host, _) => Some(host),
        }
    }
}

impl State {
    pub(super) fn list_jobs(&self, victim: &NodeUid) -> world::Jobs {
        let jobs = self.api.jobs.iter().filter(|job| job.victim_uid == *victim);
        let read = |job: &Job| world::Job {
            name: job.name.clone(),
            version: job.version.clone(),
            is_hook: job.is_hook,
            state: job.state.clone(),
        };
        world::Jobs { pod_left: jobs.clone().any(|job| job.pod != JobPod::None), jobs: jobs.map(read).collect() }
    }

    pub(super) fn create_job(&mut self, by: usize, mut job: Job) -> Api<JobId> {
        if self.api.jobs.iter().any(|other| other.name == job.name) {
            return Err(ApiFailure::Conflict);
        }
        trace!(self, by, "creates Job {}, which avoids {:?}", job.name, job.avoid);
        job.version = self.next_version(None);
        let id = JobId { name: job.name.clone(), uid: job.version.uid.clone() };
        self.api.jobs.push(job);
        Ok(id)
    }

    pub(super) fn start_job(&mut self, by: usize, uid: Arc<str>) -> Api<()> {
        let job = self.job(&uid)?.clone();
        if job.state == JobState::Suspended {
            trace!(self, by, "starts Job {}", job.name);
            self.show_checker(Fact::JobStarts { by, job: &job });
            self.coverage.note(if job.is_hook { Seen::HookStarted } else { Seen::JobStarted });
            let (version, deadline) = (self.next_version(Some(&job.version)), self.now + DEADLINE);
            let (state, pod) = (JobState::Running("runs".into()), JobPod::Unscheduled);
            *self.job(&uid)? = Job { version, deadline, state, pod, ..job };
            self.after(ROUND, move |state| state.job_round(uid));
        }
        Ok(())
    }

    pub(super) fn stop_job(&mut self, by: usize, uid: &str) -> Api<()> {
        trace!(self, by, "stops Job {uid}");
        self.coverage.note(Seen::JobStopped);
        self.job(uid).map(|job| job.deadline = 0)
    }

    pub(super) fn delete_job(&mut self, by: usize, version: &Version) -> Api<()> {
        let position = self.api.jobs.iter().position(|job| job.version == *version).ok_or(ApiFailure::Conflict)?;
        let job = self.api.jobs.remove(position);
        trace!(self, by, "deletes Job {}", job.name);
        self.coverage.note(Seen::JobDeleted);
        Ok(())
    }

    fn job(&mut self, uid: &str) -> Api<&mut Job> {
        self.api.jobs.iter_mut().find(|job| *job.version.uid == *uid).ok_or(ApiFailure::Conflict)
    }

    /// A pod whose host has lost the API server goes on, whatever has become of its Job.
    fn job_round(&mut self, uid: Arc<str>) {
        let Ok(mut job) = self.job(&uid).cloned() else { return };
        let orphaned = self.api.node(job.victim).is_none_or(|node| node.uid != job.victim_uid);
        if job.is_running() && (self.now >= job.deadline || orphaned) {
            job.state = JobState::Failed("did not end in time".into());
        }
        let is_evicted = |host| self.api.node(host).is_none() || self.api.tainted(host);
        job.pod = match job.pod.clone() {
            JobPod::Unscheduled if job.is_running() => self.schedule(&job),
            JobPod::None | JobPod::Unscheduled => JobPod::None,
            _ if job.host().is_some_and(is_evicted) => JobPod::None,
            JobPod::Bound(host) | JobPod::Running(host, _) if self.kubelet_has_api(host) && !job.is_running() => {
                JobPod::None
            }
            JobPod::Bound(host) if self.kubelet_has_api(host) => {
                JobPod::Running(host, self.hosts[host].boot.id.clone())
            }
            JobPod::Running(host, boot) if !self.hosts[host].runs(&boot) => JobPod::Exited(host, false),
            JobPod::Running(host, _) if !self.is_sealed(host) && self.hosts[host].boot.frozen_until <= self.now => {
                self.use_bmc(&job).map_or(job.pod.clone(), |succeeded| JobPod::Exited(host, succeeded))
            }
            JobPod::Exited(host, succeeded) if self.kubelet_has_api(host) => {
                job.state = if succeeded { JobState::Succeeded } else { JobState::Failed("exited with 1".into()) };
                JobPod::None
            }
            pod => pod,
        };
        if job.pod != JobPod::None {
            let uid = uid.clone();
            self.after(ROUND, move |state| state.job_round(uid));
        } else if job.is_running() {
            job.state = JobState::Failed("lost its pod".into());
        }
        if job.pod == JobPod::None {
            trace!(self, job.victim, "Job {} has ended: {:?}", job.name, job.state);
            self.coverage.note(if job.state == JobState::Succeeded { Seen::JobSucceeded } else { Seen::JobFailed });
        }
        self.job(&uid).into_iter().for_each(|stored| *stored = job.clone());
    }

    /// The template tolerates a control plane's taint and the hold, and the scheduler knows only what the API says.
    fn schedule(&mut self, job: &Job) -> JobPod {
        let fits = |host: &usize| {
            let open =
                self.api.node(*host).is_some_and(|it| it.ready && matches!(it.taint, Taint::Absent | Taint::Lifted(_)));
            open && !job.avoid.contains(host)
        };
        let hosts = Vec::from_iter((0..self.hosts.len()).filter(fits));
        self.rng.choice(hosts).map_or(JobPod::Unscheduled, JobPod::Bound)
    }

    /// Whether the pod succeeds, unless it still waits.
    fn use_bmc(&mut self, job: &Job) -> Option<bool> {
        let fault = self.disruptions.active().iter().find_map(|period| match period.disruption {
            Disruption::Bmc(node, fault) if node == job.victim => Some(fault),
            _ => None,
        });
        match fault {
            _ if job.is_hook => return Some(true),
            Some(BmcFault::Hangs) => return None,
            Some(BmcFault::Fails) => return Some(false),
            Some(BmcFault::WrongMachine) => return Some(true),
            Some(BmcFault::FailsAfterwards) | None => {}
        }
        trace!(self, job.victim, "IS SWITCHED OFF by Job {}", job.name);
        self.show_checker(Fact::SwitchedOff(job));
        if self.hosts[job.victim].boot.running {
            self.coverage.note(Seen::SwitchedOff);
            let back_in = self.setup.power.as_ref().map_or(0, |power| power.off_for);
            self.power_off(job.victim, back_in);
        }
        Some(fault.is_none())
    }
}
