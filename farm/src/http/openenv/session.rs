//! The messages of one connection: `reset`, `step`, `state` and `close`.

use rollfarm_proto::v1::EpisodeOptions;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::sandbox::{Api, Sandbox};
use super::{Problem, gym, raw, task};

pub struct Session {
    api: Api,
    /// What the last `reset` chose, which the next one keeps unless it says otherwise.
    choice: Choice,
    sandbox: Option<Sandbox>,
    /// A `reset` has succeeded, and the episode is not done.
    is_playing: bool,
    episode_id: Option<String>,
    step_count: u64,
}

#[derive(Default, Clone, PartialEq)]
struct Choice {
    game: Option<Game>,
    options: EpisodeOptions,
}

#[derive(Clone, PartialEq)]
enum Game {
    Gym(gym::Env),
    Task(Box<task::Task>),
}

#[derive(Deserialize)]
struct Envelope {
    r#type: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Reset {
    env: Option<String>,
    kwargs: Option<IgnoredAny>,
    image: Option<String>,
    task: Option<Box<task::Task>>,
    run: Option<String>,
    runtime: Option<String>,
    untrusted: Option<bool>,
    seed: Option<i64>,
    options: Option<IgnoredAny>,
    /// The client's own name for the episode.
    episode_id: Option<String>,
}

/// The result of a `reset` or a `step`.
pub struct Seen {
    /// A JSON object.
    pub observation: String,
    pub reward: Option<f64>,
    pub done: bool,
}

impl Session {
    pub fn new(api: Api, env: Option<String>) -> Self {
        let game = env.map(|id| Game::Gym(gym::Env { id, kwargs: None, image: None }));
        let choice = Choice { game, ..Choice::default() };
        Self { api, choice, sandbox: None, is_playing: false, episode_id: None, step_count: 0 }
    }

    /// `None` if the client has said `close`.
    pub async fn answer(&mut self, message: &[u8]) -> Result<Option<String>, Problem> {
        let message = str::from_utf8(message).map_err(Problem::invalid)?;
        let Envelope { r#type } = serde_json::from_str(message)
            .map_err(|error| Problem { code: "INVALID_JSON", message: error.to_string() })?;
        let data = raw::field(message, "data").unwrap_or("{}");
        let Seen { observation, reward, done } = match r#type.as_str() {
            "reset" => {
                self.reset(serde_json::from_str(data).map_err(Problem::invalid)?, data).await?
            }
            "step" => self.step(data).await?,
            "state" => {
                return Ok(Some(json!({ "type": "state", "data": self.state() }).to_string()));
            }
            "close" => return Ok(None),
            _ => {
                let message = "a message's `type` is reset, step, state or close".into();
                return Err(Problem { code: "UNKNOWN_TYPE", message });
            }
        };
        self.is_playing = !done;
        let result =
            format!(r#""observation":{observation},"reward":{},"done":{done}"#, json!(reward));
        Ok(Some(format!(r#"{{"type":"observation","data":{{{result}}}}}"#)))
    }

    pub async fn close(&mut self) {
        if let Some(sandbox) = &self.sandbox {
            sandbox.close().await;
        }
        self.sandbox = None;
    }

    async fn reset(&mut self, mut reset: Reset, data: &str) -> Result<Seen, Problem> {
        let choice = self.choose(&mut reset, data)?;
        let Some(game) = choice.game.clone() else {
            return Err(Problem::invalid("say what to play: give reset() an `env` or a `task`"));
        };
        // A Gymnasium environment resets itself, and a task needs a fresh sandbox.
        if choice != self.choice || matches!(game, Game::Task(_)) {
            self.close().await;
        }
        let options = choice.options.clone();
        (self.choice, self.is_playing) = (choice, false);
        (self.episode_id, self.step_count) = (reset.episode_id, 0);
        match game {
            Game::Gym(env) => {
                let seen = async {
                    let sandbox = match &self.sandbox {
                        Some(sandbox) => sandbox,
                        None => {
                            let task = env.task(self.api.max_limits().await?);
                            let sandbox = self.sandbox.insert(self.api.open(task, options).await?);
                            env.make(sandbox).await?;
                            sandbox
                        }
                    };
                    gym::reset(sandbox, reset.seed, raw::field(data, "options")).await
                };
                let seen = seen.await;
                if seen.is_err() {
                    self.close().await;
                }
                seen
            }
            Game::Task(task) => {
                let metadata = self.episode_id.as_ref().map(|id| json!({ "episode_id": id }));
                let metadata = metadata.as_ref().map(Value::to_string).unwrap_or_default();
                let options = EpisodeOptions { seed: reset.seed, metadata, ..options };
                self.sandbox = Some(self.api.open(task.to_proto(), options).await?);
                Ok(task.first_observation())
            }
        }
    }

    fn choose(&self, reset: &mut Reset, data: &str) -> Result<Choice, Problem> {
        let Choice { mut game, mut options } = self.choice.clone();
        match (reset.env.take(), reset.task.take()) {
            (Some(_), Some(_)) => return Err(Problem::invalid("give `env` or `task`, not both")),
            (Some(id), None) => game = Some(Game::Gym(gym::Env { id, kwargs: None, image: None })),
            (None, Some(task)) => game = Some(Game::Task(task)),
            (None, None) => {}
        }
        if let Some(Game::Gym(env)) = &mut game {
            env.kwargs = raw::field(data, "kwargs").map(Into::into).or(env.kwargs.take());
            env.image = reset.image.take().or(env.image.take());
        } else if reset.kwargs.is_some() || reset.image.is_some() || reset.options.is_some() {
            return Err(Problem::invalid("`kwargs`, `image` and `options` go with an `env`"));
        }
        options.run = reset.run.take().unwrap_or(options.run);
        options.runtime = reset.runtime.take().unwrap_or(options.runtime);
        options.untrusted = reset.untrusted.unwrap_or(options.untrusted);
        Ok(Choice { game, options })
    }

    async fn step(&mut self, action: &str) -> Result<Seen, Problem> {
        let Some(sandbox) = self.sandbox.as_ref().filter(|_| self.is_playing) else {
            return Err(Problem::invalid("no episode is under way; call reset()"));
        };
        let seen = match self.choice.game {
            Some(Game::Gym(_)) => gym::step(sandbox, action).await?,
            _ => task::step(sandbox, action).await?,
        };
        self.step_count += 1;
        Ok(seen)
    }

    fn state(&self) -> Value {
        let sandbox_id = self.sandbox.as_ref().map(|sandbox| &sandbox.id);
        let episode_id = self.episode_id.as_ref().or(sandbox_id);
        json!({ "episode_id": episode_id, "step_count": self.step_count, "sandbox_id": sandbox_id })
    }
}
