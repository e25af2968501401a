//! The task that takes one episode from the queue to its outcome. Nothing else gives an episode an
//! outcome, which is why it has exactly one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use futures::future::{join, join_all};
use prost::Message;
use rollfarm_proto::v1::{self, Observation, Outcome};
use rollfarm_proto::worker::{
    End, Ended, Grade, Isolation, Open, Opened, command, end, open, reply,
};
use rollfarm_worker::fault::Fault;
use tonic::Status;

use super::episode::{Ending, Episode, MAX_CALLS, Placement};
use super::{Farm, Key, Receipt};
use crate::dispatch::link::{Call, Link};
use crate::http::metrics;
use crate::isolation::{self, FOR_UNTRUSTED};
use crate::record::{self, Act, EpisodeRow, StepRow};
use crate::scheduler::{Kind, Need};

/// A valid request for an episode.
pub struct Order {
    pub key: Option<Key>,
    /// What the request says of the episode. An empty `runtime` is the default.
    pub row: EpisodeRow,
    pub job: Job,
}

pub enum Job {
    Open(open::Source),
    /// Opens from a snapshot that its parent has just taken.
    Fork(String),
    Grade {
        task: v1::Task,
        answer: Option<Bytes>,
    },
    /// A row of a batch that cannot be graded, for this reason. It is recorded like the others.
    Reject(String),
}

impl Order {
    pub(super) fn need(&self) -> Option<Need> {
        let (kind, snapshot) = match &self.job {
            Job::Open(open::Source::Task(_)) => (Kind::Episode, None),
            Job::Open(open::Source::SnapshotId(id)) | Job::Fork(id) => (Kind::Episode, Some(id)),
            Job::Grade { .. } => (Kind::Grade, None),
            Job::Reject(_) => return None,
        };
        let named = |name: &str| (!name.is_empty()).then(|| name.into());
        let (runtime, verifier) = (named(&self.row.runtime), named(&self.row.verifier_runtime));
        let snapshot = snapshot.map(|id| id.as_str().into());
        Some(Need { kind, runtime, verifier, snapshot })
    }
}

struct Life {
    farm: Arc<Farm>,
    episode: Arc<Episode>,
    key: Option<Key>,
    row: EpisodeRow,
    /// Set for a grade that has reached a worker.
    answer: Option<Bytes>,
    /// The `End` that was sent to cut another command short.
    cancel: Option<Call>,
}

pub(super) async fn live(farm: Arc<Farm>, episode: Arc<Episode>, order: Arc<Order>) {
    let episode_id = episode.id.to_string();
    let row = EpisodeRow { episode_id, queued_at: record::now(), ..order.row.clone() };
    let mut life = Life { farm, episode, key: order.key, row, answer: None, cancel: None };
    let result = life.run(order).await;
    life.farm.with_state(|state, _| state.scheduler.finish(life.episode.id));
    match result {
        Ok(ended) => life.conclude(ended).await,
        Err(refusal) => life.withdraw(refusal),
    }
}

impl Life {
    async fn run(&mut self, order: Arc<Order>) -> Result<Ended, Status> {
        let (source, grade) = match &order.job {
            Job::Open(source) => (source.clone(), None),
            Job::Fork(snapshot) => (open::Source::SnapshotId(snapshot.clone()), None),
            Job::Grade { task, answer } => (open::Source::Task(task.clone()), Some(answer.clone())),
            Job::Reject(reason) => return Ok(rejected(reason)),
        };
        let forked = matches!(order.job, Job::Fork(_));
        drop(order);

        let Placement { link, runtime } = match self.wait_in_queue().await {
            Ok(placement) => placement,
            Err(ending) => return Ok(with(ending.outcome())),
        };
        self.row.worker = link.name.clone();
        self.row.runtime = runtime.to_string();
        self.row.started_at = Some(record::now());
        let open = Open {
            // There is one token, and so one client.
            owner: "default".into(),
            runtime: self.row.runtime.clone(),
            isolation: Some(self.isolation(&source)),
            source: Some(source),
            task_digest: self.row.task_digest.clone(),
            seed: self.row.seed,
        };
        match grade {
            Some(answer) => Ok(self.grade(&link, open, answer).await),
            None => match self.open(&link, open).await {
                // The snapshot was there a moment ago, so this is not the client's mistake.
                Err(refusal) if forked => Ok(with(Fault::internal(refusal.message()).into())),
                result => result,
            },
        }
    }

    fn isolation(&self, source: &open::Source) -> Isolation {
        let untrusted = self.row.untrusted;
        let floor = self.farm.config.farm.weakest_runtime.as_deref();
        let allowed = isolation::at_least(if untrusted { Some(FOR_UNTRUSTED) } else { floor });
        let runtimes = match source {
            open::Source::SnapshotId(_) => allowed.map(Into::into).collect(),
            open::Source::Task(_) => Vec::new(),
        };
        Isolation { untrusted, runtimes }
    }

    async fn wait_in_queue(&self) -> Result<Placement, Ending> {
        let since = Instant::now();
        let result = tokio::select! {
            biased;
            ending = self.episode.ending.wait() => Err(*ending),
            placement = self.episode.placement.wait() => Ok(placement.clone()),
        };
        metrics::waited(since.elapsed());
        result
    }

    async fn grade(&mut self, link: &Link, open: Open, answer: Option<Bytes>) -> Ended {
        self.answer = answer.clone();
        let call =
            link.ask(self.episode.id, command::Kind::Grade(Grade { open: Some(open), answer }));
        self.farm.records.opened(&self.row).await;
        let reply = self.reply(link, call).await;
        self.ended(reply)
    }

    /// Opens the episode, leaves it to its client, and ends it when there is a reason to.
    async fn open(&mut self, link: &Link, open: Open) -> Result<Ended, Status> {
        let since = Instant::now();
        let call = link.ask(self.episode.id, command::Kind::Open(open));
        match self.reply(link, call).await {
            Some(reply::Kind::Opened(opened)) => self.learn(opened),
            Some(reply::Kind::Refusal(refusal)) => {
                return Err(Status::new(refusal.code.into(), refusal.message));
            }
            other => return Ok(self.ended(other)),
        }
        if let Some(cancel) = self.cancel.take() {
            return Ok(self.ended(cancel.await.ok()));
        }
        metrics::started(since.elapsed());
        // The episode's time runs from here, and not while its image was being built.
        self.row.started_at = Some(record::now());
        let journaled = self.farm.records.opened(&self.row).await;
        let _ = self.episode.opened.set(Ok(Receipt { value: self.row.clone(), journaled }));

        let reply = match self.episode.ending.wait().await {
            Ending::Verify => self.reply(link, self.end(link, end::Mode::Verify)).await,
            Ending::Close => self.reply(link, self.end(link, end::Mode::Close)).await,
            _ => self.end(link, end::Mode::Cancel).await.ok(),
        };
        Ok(self.ended(reply))
    }

    fn end(&self, link: &Link, mode: end::Mode) -> Call {
        link.ask(self.episode.id, command::Kind::End(End { mode: mode.into() }))
    }

    /// Waits for a command's reply, and has it cut short on an abort. `None` if the worker is lost.
    async fn reply(&mut self, link: &Link, mut call: Call) -> Option<reply::Kind> {
        tokio::select! {
            biased;
            reply = &mut call => return reply.ok(),
            _ = self.episode.abort.wait() => {}
        }
        self.cancel = Some(self.end(link, end::Mode::Cancel));
        call.await.ok()
    }

    fn learn(&mut self, opened: Opened) {
        let Opened { image, image_digest, emulated, origin, verifier_runtime } = opened;
        let row = &mut self.row;
        row.verifier_runtime = verifier_runtime;
        (row.image, row.image_digest, row.emulated) = (image, image_digest, emulated);
        if let Some(origin) = origin {
            (row.task_id, row.task_digest) = (origin.task_id, origin.task_digest);
            row.parent_id = origin.parent_id;
            row.parent_step.get_or_insert(origin.parent_step);
        }
    }

    /// What a worker's last reply means, given why the farm asked for it.
    fn ended(&self, reply: Option<reply::Kind>) -> Ended {
        let asked = self.episode.abort.get().or(self.episode.ending.get()).copied();
        let mut ended = match reply {
            Some(reply::Kind::Ended(ended)) => ended,
            Some(reply::Kind::Refusal(refusal)) => with(Fault::internal(refusal.message).into()),
            Some(_) => with(Fault::internal("the worker gave the wrong kind of reply").into()),
            None if asked == Some(Ending::FarmStopped) => with(Ending::FarmStopped.outcome()),
            None => with(Ending::WorkerLost.outcome()),
        };
        let outcome = ended.outcome.get_or_insert_default();
        let unverified = ended.verifier.is_none()
            && outcome.error.is_empty()
            && matches!(outcome.end_reason.as_str(), "" | "closed" | "cancelled");
        let replacement = match outcome.status() {
            v1::Status::Unscored if unverified => Some(asked.unwrap_or(Ending::Close).outcome()),
            v1::Status::Scored if outcome.reward.is_some_and(f64::is_finite) => None,
            v1::Status::Scored | v1::Status::Unspecified => {
                Some(Fault::internal("the worker's outcome has no status, or no reward").into())
            }
            _ => {
                outcome.reward = None;
                None
            }
        };
        if let Some(replacement) = replacement {
            let Outcome { cpu_seconds, peak_memory_bytes, .. } = *outcome;
            *outcome = Outcome { cpu_seconds, peak_memory_bytes, ..replacement };
        }
        ended
    }

    /// Records the outcome, and then lets it be known.
    async fn conclude(mut self, ended: Ended) {
        let episode = self.episode.clone();
        let _no_more_steps = episode.calls.acquire_many(MAX_CALLS).await;
        let mut outcome = ended.outcome.unwrap_or_default();
        let mut steps = Vec::new();
        if let Some(opened) = ended.opened {
            self.learn(opened);
            let (answer, started_at) =
                (self.answer.take(), self.row.started_at.unwrap_or_default());
            let step = |answer| self.step(Act::Answer(answer), Observation::default(), started_at);
            steps.extend(answer.map(step));
        }
        if let Some(observation) = ended.verifier {
            let started_at =
                record::now().saturating_sub((observation.duration_seconds * 1e6) as i64);
            let truncated = matches!(outcome.end_reason.as_str(), "time_limit" | "step_limit");
            let step = self.step(Act::Verify(()), observation, started_at);
            steps.push(StepRow {
                reward: outcome.reward,
                terminated: !truncated,
                truncated,
                ..step
            });
        }

        let Self { farm, key, mut row, .. } = self;
        outcome.episode_id = row.episode_id.clone();
        outcome.task_id = row.task_id.clone();
        outcome.runtime = row.runtime.clone();
        outcome.steps = episode.steps.load(Relaxed);
        row.ended_at = record::now();
        row.refused_connections = ended.refused_connections;
        row.outcome = outcome.clone();
        let steps = join_all(steps.into_iter().map(|step| farm.records.step(step)));
        let (steps, ended) = join(steps, farm.records.ended(row)).await;
        metrics::ended(outcome.status());
        tracing::debug!(id = %episode.id, outcome.end_reason, outcome.error, "episode ended");

        // Nobody knows a grade's id before it is over, so only its request can come again. If that
        // was cancelled by a broken stream, it has yet to be graded.
        let opened = episode.opened.initialized();
        let repeatable = key.filter(|_| opened || outcome.status() != v1::Status::Cancelled);
        let bytes = outcome.encoded_len();
        let journaled = ended && !steps.contains(&false);
        let receipt = Receipt { value: Arc::new(compact(outcome)), journaled };
        farm.with_state(|state, now| {
            state.live.remove(&episode.id);
            key.and_then(|key| state.requested.remove(&key));
            for key in repeatable.into_iter().chain(opened.then(|| episode.id.into())) {
                state.outcomes.keep(key, receipt.clone(), bytes, now);
            }
        });
        let _ = episode.outcome.set(receipt);
    }

    fn step(&self, act: Act, observation: Observation, started_at: i64) -> StepRow {
        let index = self.episode.steps.fetch_add(1, Relaxed);
        StepRow {
            episode_id: self.row.episode_id.clone(),
            run: self.row.run.clone(),
            index,
            act: Some(act),
            observation: Observation { index, ..observation },
            started_at,
            ..StepRow::default()
        }
    }

    /// The worker refused to open it, so there never was an episode.
    fn withdraw(self, refusal: Status) {
        self.farm.with_state(|state, _| {
            state.live.remove(&self.episode.id);
            self.key.and_then(|key| state.requested.remove(&key));
        });
        let _ = self.episode.opened.set(Err(refusal));
    }
}

/// Decoded bytes share the connection's buffer, which a small kept result would keep alive whole.
fn compact(outcome: Outcome) -> Outcome {
    Outcome { output: Bytes::copy_from_slice(&outcome.output), ..outcome }
}

fn with(outcome: Outcome) -> Ended {
    Ended { outcome: Some(outcome), ..Ended::default() }
}

fn rejected(reason: &str) -> Ended {
    with(Outcome {
        status: v1::Status::TaskError.into(),
        end_reason: "invalid_request".into(),
        error: reason.into(),
        ..Outcome::default()
    })
}
