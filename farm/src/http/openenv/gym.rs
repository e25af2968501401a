//! Plays one Gymnasium environment, with the program that the Python client would send.

use rollfarm_proto::v1::action::Kind;
use rollfarm_proto::v1::{File, Limits, Play, Task, file};
use serde_json::{Value, json};

use super::sandbox::Sandbox;
use super::session::Seen;
use super::{Problem, raw};
use crate::gym::{Json, Round};

const FOLDER: &str = "/.rollfarm-gym";

macro_rules! inside {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../python-client/rollfarm/gym/_inside/", $name)))),*]
    };
}
const PROGRAM: [(&str, &str); 6] =
    inside!["__init__.py", "__main__.py", "columns.py", "host.py", "spaces.py", "wire.py"];

#[derive(Clone, PartialEq)]
pub struct Env {
    pub id: String,
    /// JSON.
    pub kwargs: Option<String>,
    pub image: Option<String>,
}

impl Env {
    pub fn task(&self, Limits { time_seconds, steps, output_bytes, .. }: Limits) -> Task {
        let file = |(name, source): (&str, &'static str)| File {
            path: format!("{FOLDER}/rollfarm_gym/{name}"),
            kind: Some(file::Kind::Content(source.into())),
            ..File::default()
        };
        Task {
            id: self.id.clone(),
            image: self.image.clone().unwrap_or_else(|| "host-python".into()),
            files: PROGRAM.map(file).into(),
            env: [("OMP_NUM_THREADS".into(), "1".into())].into(),
            limits: Some(Limits { time_seconds, steps, output_bytes, ..Limits::default() }),
            ..Task::default()
        }
    }

    pub async fn make(&self, sandbox: &Sandbox) -> Result<(), Problem> {
        let program = format!(
            "import sys; sys.path.append('{FOLDER}'); from rollfarm_gym.__main__ import main; main()"
        );
        let play = Play { argv: vec!["python3".into(), "-c".into(), program], ..Play::default() };
        let source = json!([self.id, { "json": self.kwargs.as_deref().unwrap_or("null") }]);
        ask(sandbox, play, "make", [("source", source), ("json", true.into())]).await.map(drop)
    }
}

pub async fn reset(
    sandbox: &Sandbox,
    seed: Option<i64>,
    options: Option<&str>,
) -> Result<Seen, Problem> {
    let options = options.map_or(Value::Null, |options| json!({ "json": options }));
    seen(
        ask(sandbox, Play::default(), "reset", [("seed", json!([seed])), ("options", options)])
            .await?,
    )
}

pub async fn step(sandbox: &Sandbox, action: &str) -> Result<Seen, Problem> {
    let action = raw::field(action, "action");
    let action = action.ok_or_else(|| Problem::invalid(r#"an action is {"action": ...}"#))?;
    seen(ask(sandbox, Play::default(), "step", [("action", json!([{ "json": action }]))]).await?)
}

/// Returns the round trip, and the size of its reply.
async fn ask<const N: usize>(
    sandbox: &Sandbox,
    play: Play,
    op: &str,
    fields: [(&str, Value); N],
) -> Result<(Round, usize), Problem> {
    let pairs: Vec<_> =
        [("op", op.into()), ("env", json!([0]))].into_iter().chain(fields).collect();
    let head = json!({ "dict": pairs }).to_string();
    let request =
        bytes::Bytes::from([&(head.len() as u32).to_le_bytes(), head.as_bytes()].concat());
    let observation = sandbox.step(Kind::Play(play), request.clone()).await?;
    let observation =
        observation.map_err(|why| Problem::failed(format!("the sandbox has ended: {why}")))?;
    if let Some(code) = observation.exit_code {
        let printed = String::from_utf8_lossy(&observation.stderr);
        return Err(Problem::failed(format!("the environment has exited with {code}: {printed}")));
    }
    let round = Round::read(&request, &observation.stdout).ok_or_else(malformed)?;
    round.error().map_or(Ok((round, observation.stdout.len())), |error| Err(Problem::failed(error)))
}

fn seen((round, size): (Round, usize)) -> Result<Seen, Problem> {
    let it = round.transitions.first().ok_or_else(malformed)?;
    let mut json = Json::new(size, usize::MAX);
    let mut text = |cell| Some(String::from_utf8_lossy(json.of(cell)?).into_owned());
    let observation = round.observation(it).and_then(&mut text).ok_or_else(malformed)?;
    let info = round.info(it).map_or(Some("{}".into()), text).ok_or_else(malformed)?;
    let reward = it.result.map(|result| result.reward);
    if let Some(reward) = reward.filter(|reward| !reward.is_finite()) {
        return Err(Problem::failed(format!("the environment gave a reward of {reward}")));
    }
    let (terminated, truncated) =
        it.result.map_or((false, false), |it| (it.terminated, it.truncated));
    let ends = format!(r#""terminated":{terminated},"truncated":{truncated}"#);
    let observation = format!(r#"{{"observation":{observation},"info":{info},{ends}}}"#);
    Ok(Seen { observation, reward, done: terminated || truncated })
}

fn malformed() -> Problem {
    Problem::failed("the sandbox's reply is malformed")
}
