//! The `command` check: a shell command, whose exit code or reward file is the reward.

use bytes::Bytes;
use rollfarm_proto::guest::{Bounds, Context, ReadFile, spawn::Program};
use rollfarm_proto::v1::{CommandCheck, command_check::Reward};

use super::reward::{self, Rewards};
use super::site::{LOGS, Site, TOOLS};
use super::verdict::{Score, Stop, limit_met};
use crate::pool::chore::{CHORE, complaint, shell, spawn};
use crate::pool::{Loss, Ran};

const DEFAULT_SECONDS: f64 = 600.0;
/// Whatever the load, a verifier ends after this many times its timeout, or times the shortest.
const MAX_SLOWDOWN: u64 = 10;
const SHORTEST_MILLISECONDS: u64 = 10_000;
const MAX_REWARD_BYTES: u64 = 64 * 1024;
const KILLED: i32 = 128 + libc::SIGKILL;

pub async fn judge(site: Site<'_>, check: &CommandCheck) -> Result<Score, Stop> {
    let allowed = site.milliseconds(DEFAULT_SECONDS);
    let bounds = Bounds {
        unhindered_milliseconds: allowed,
        timeout_milliseconds: allowed.max(SHORTEST_MILLISECONDS).saturating_mul(MAX_SLOWDOWN),
        output_bytes: site.output_bytes(),
        ..Bounds::default()
    };
    let program = match site.verifier.policy_user.is_empty() {
        true => shell(&check.command),
        false => shell(&format!("export PATH={TOOLS}:$PATH; . {TOOLS}/command")),
    };
    let running = site.sandbox.run(spawn(site.context(), bounds, program), Bytes::new());
    let ran = running.await.map_err(Stop::doing("cannot start the verifier"))?;
    if ran.exit.timed_out {
        let error = format!("the verifier took over {} s", allowed as f64 / 1000.0);
        return Err(Stop::failed("verifier_timeout", error, ran));
    }
    match (check.reward(), ran.exit.code) {
        (Reward::File, _) => from_file(site, ran).await,
        (_, 0) => Ok(Score::pass(ran)),
        (_, KILLED) => {
            let error = format!("the verifier was killed: {}", complaint(&ran));
            no_reward("verifier_failed", error, ran)
        }
        (_, 126 | 127) => {
            let error = format!("the verifier did not start: {}", complaint(&ran));
            Err(Stop::failed("verifier_failed", error, ran))
        }
        _ => Ok(Score::fail(ran)),
    }
}

async fn from_file(site: Site<'_>, ran: Ran) -> Result<Score, Stop> {
    // The tests have run the policy's code, which may have left a process to write the reward.
    site.sandbox.kill_all().await?;
    type Parse = fn(&[u8]) -> Result<Rewards, String>;
    for (name, parse) in [("reward.json", reward::json as Parse), ("reward.txt", reward::text)] {
        let file = read(site, name).await?;
        let rewards = match file.exit.code {
            libc::ENOENT => continue,
            0 if file.exit.output_truncated => Err(format!("it is over {MAX_REWARD_BYTES} bytes")),
            0 => parse(&file.stdout),
            _ => Err(complaint(&file)),
        };
        return match rewards {
            Ok(Rewards { reward, parts }) => Ok(Score { reward, parts, ..Score::pass(ran) }),
            Err(problem) => no_reward("invalid_reward", format!("{LOGS}/{name}: {problem}"), ran),
        };
    }
    let error =
        format!("the verifier wrote no reward.json or reward.txt in {LOGS}: {}", complaint(&ran));
    no_reward("verifier_failed", error, ran)
}

/// A limit kills the verifier on some runtimes, and on others only makes its writes fail.
fn no_reward(end_reason: &'static str, error: String, ran: Ran) -> Result<Score, Stop> {
    match limit_met(&ran.exit) {
        Some(_) => Ok(Score::fail(ran)),
        None => Err(Stop::failed(end_reason, error, ran)),
    }
}

async fn read(site: Site<'_>, name: &str) -> Result<Ran, Loss> {
    let program = Program::ReadFile(ReadFile { path: format!("{LOGS}/{name}") });
    let bounds = Bounds { output_bytes: MAX_REWARD_BYTES, ..CHORE };
    site.sandbox.run(spawn(Context::default(), bounds, program), Bytes::new()).await
}
