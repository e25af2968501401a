//! Turns `Play` steps into the rows of Gymnasium episodes.
//!
//! The journal has one row for a round trip, however many environments it served. Its transitions
//! become rows only on their way to Parquet, so they are as safe as any step and cost a client's
//! wait nothing.

use std::mem;

use bytes::Bytes;
use rollfarm_proto::v1::action::Kind;
use rollfarm_proto::v1::{Action, Observation, Outcome, Status};
use sha2::{Digest, Sha256};

use super::row::{Act, EpisodeRow, Playing, StepRow};
use crate::gym::{Json, Round, Stepped, Transition};

/// A larger array, such as an image, is recorded in base64.
const MAX_NUMBERS: usize = 1024;

pub fn is_play(step: &StepRow) -> bool {
    matches!(step.act, Some(Act::Action(Action { kind: Some(Kind::Play(_)) })))
}

/// A round trip, with the episode and the index of each of its transitions.
pub struct Transitions {
    step: StepRow,
    places: Vec<(u32, u32)>,
}

/// Episodes of one sandbox that have ended.
pub struct Episodes {
    /// What they have in common.
    like: EpisodeRow,
    ended: Vec<(u32, Playing, End)>,
}

#[derive(Clone, Copy)]
enum End {
    Terminated,
    Truncated,
    Reset,
    WithTheSandbox,
}

/// Brings the sandbox's episodes up to date with a round trip.
pub fn follow(sandbox: &mut EpisodeRow, step: StepRow) -> (Transitions, Option<Episodes>) {
    let (mut places, mut ended) = (Vec::new(), Vec::new());
    if let Some(round) = Round::read(&step.input, &step.observation.stdout) {
        for transition @ &Transition { env, result, .. } in &round.transitions {
            let fresh = Playing { started_at: step.started_at, ..Playing::default() };
            let begin = |nth| Playing { nth, seed: round.seed(transition), ..fresh };
            let mut is_first = false;
            let playing = sandbox.playing.entry(env).or_insert_with(|| {
                is_first = true;
                begin(0)
            });
            if let Some(result) = result {
                ended.extend(advance(playing, result).map(|end| (env, *playing, end)));
            } else if !is_first {
                let last = mem::replace(playing, begin(playing.nth.wrapping_add(1)));
                ended.extend((!last.over).then_some((env, last, End::Reset)));
            }
            places.push((playing.nth, playing.steps));
        }
    }
    let ended_at = step.started_at.saturating_add((step.observation.duration_seconds * 1e6) as i64);
    let episodes = Episodes::new(sandbox, &Outcome::default(), ended_at, ended);
    (Transitions { step, places }, episodes)
}

/// An environment may be stepped on after its end. That adds rows, and changes no outcome.
fn advance(
    playing: &mut Playing,
    Stepped { reward, terminated, truncated }: Stepped,
) -> Option<End> {
    playing.steps = playing.steps.saturating_add(1);
    playing.reward += reward;
    let ends = !playing.over && (terminated || truncated);
    playing.over |= ends;
    ends.then_some(if terminated { End::Terminated } else { End::Truncated })
}

/// Those that were under way when their sandbox ended with this outcome.
pub fn unfinished(sandbox: &EpisodeRow, outcome: &Outcome, ended_at: i64) -> Option<Episodes> {
    let open = sandbox.playing.iter().filter(|(_, playing)| !playing.over);
    let ended = open.map(|(&env, &playing)| (env, playing, End::WithTheSandbox));
    Episodes::new(sandbox, outcome, ended_at, ended.collect())
}

impl Transitions {
    /// The round trip has a row of its own only if there is more to say of it than its transitions.
    pub fn rows(&self) -> impl Iterator<Item = StepRow> {
        let Self { step, places } = self;
        let Observation { stdout, stderr, duration_seconds, .. } = &step.observation;
        let round = Round::read(&step.input, stdout);
        let error = round.as_ref().and_then(Round::error);
        let own = (places.is_empty() || error.is_some() || !stderr.is_empty()).then(|| {
            let mut own = step.clone();
            if round.is_some() {
                (own.input, own.input_size, own.observation.stdout) = Default::default();
            }
            own.observation.stderr = [stderr, error.unwrap_or_default().as_bytes()].concat().into();
            own
        });
        let mut json = Json::new(step.input.len() + stdout.len(), MAX_NUMBERS);
        let transitions = places.iter().enumerate().filter_map(move |(at, &(nth, index))| {
            let round = round.as_ref()?;
            let it = round.transitions.get(at)?;
            let mut whole = true;
            let mut keep = |text: Option<&[u8]>| {
                whole &= text.is_some();
                Bytes::copy_from_slice(text.unwrap_or_default())
            };
            let act = match it.result {
                Some(_) => Act::Step(keep(round.action(it).and_then(|cell| json.of(cell)))),
                None => Act::Reset(keep(json.object(&round.reset_arguments(it)))),
            };
            let stdout = keep(round.observation(it).and_then(|cell| json.of(cell)));
            let info = round.info(it).map(|cell| keep(json.of(cell)));
            Some(StepRow {
                episode_id: episode_id(&step.episode_id, it.env, nth),
                run: step.run.clone(),
                index,
                act: Some(act),
                observation: Observation {
                    stdout,
                    duration_seconds: *duration_seconds,
                    output_truncated: !whole,
                    ..Observation::default()
                },
                info: info.filter(|info| info != "{}").unwrap_or_default(),
                started_at: step.started_at,
                reward: it.result.map(|result| result.reward),
                terminated: it.result.is_some_and(|result| result.terminated),
                truncated: it.result.is_some_and(|result| result.truncated),
                ..StepRow::default()
            })
        });
        own.into_iter().chain(transitions)
    }
}

impl Episodes {
    fn new(
        sandbox: &EpisodeRow,
        outcome: &Outcome,
        ended_at: i64,
        ended: Vec<(u32, Playing, End)>,
    ) -> Option<Self> {
        let status = match outcome.status() {
            Status::Scored => Status::Unscored,
            other => other,
        };
        let like = (!ended.is_empty()).then(|| EpisodeRow {
            parent_id: sandbox.episode_id.clone(),
            run: sandbox.run.clone(),
            client: sandbox.client.clone(),
            task_id: sandbox.task_id.clone(),
            task_digest: sandbox.task_digest.clone(),
            runtime: sandbox.runtime.clone(),
            image: sandbox.image.clone(),
            image_digest: sandbox.image_digest.clone(),
            worker: sandbox.worker.clone(),
            emulated: sandbox.emulated,
            untrusted: sandbox.untrusted,
            ended_at,
            outcome: Outcome {
                status: status.into(),
                end_reason: outcome.end_reason.clone(),
                error: outcome.error.clone(),
                ..Outcome::default()
            },
            ..EpisodeRow::default()
        })?;
        Some(Self { like, ended })
    }

    pub fn rows(&self) -> impl Iterator<Item = EpisodeRow> {
        self.ended.iter().map(
            |&(env, Playing { nth, steps, reward, seed, started_at, .. }, end)| {
                let mut row = self.like.clone();
                let outcome = &mut row.outcome;
                let own = match end {
                    End::WithTheSandbox => None,
                    End::Reset => Some((Status::Unscored, "reset")),
                    _ if !reward.is_finite() => Some((Status::TaskError, "invalid_reward")),
                    End::Terminated => Some((Status::Scored, "terminated")),
                    End::Truncated => Some((Status::Scored, "truncated")),
                };
                if let Some((status, end_reason)) = own {
                    (outcome.status, outcome.end_reason) = (status.into(), end_reason.into());
                    outcome.reward = (status == Status::Scored).then_some(reward);
                    if status == Status::TaskError {
                        outcome.error = format!("the environment's rewards add up to {reward}");
                    }
                }
                outcome.steps = steps;
                EpisodeRow {
                    episode_id: episode_id(&row.parent_id, env, nth),
                    attempt: nth,
                    seed,
                    metadata: format!(r#"{{"env":{env}}}"#),
                    queued_at: started_at,
                    started_at: Some(started_at),
                    ..row
                }
            },
        )
    }
}

/// The same each time that a journal is read.
fn episode_id(sandbox: &str, env: u32, nth: u32) -> String {
    let hash = Sha256::new().chain_update(sandbox).chain_update(env.to_le_bytes());
    let hash = hash.chain_update(nth.to_le_bytes()).finalize();
    uuid::Uuid::from_bytes(std::array::from_fn(|at| hash[at])).simple().to_string()
}
