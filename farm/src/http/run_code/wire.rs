//! SandboxFusion's request and response.

use std::collections::BTreeMap;

use rollfarm_proto::v1::Observation;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Request {
    pub code: String,
    pub language: String,
    pub stdin: Option<String>,
    #[serde(default = "ten_seconds")]
    pub compile_timeout: f64,
    #[serde(default = "ten_seconds")]
    pub run_timeout: f64,
    /// Anything below 1 is the default.
    #[serde(rename = "memory_limit_MB")]
    pub memory_limit: Option<i64>,
    /// In base64. A file that is null is left out.
    #[serde(default)]
    pub files: BTreeMap<String, Option<String>>,
    #[serde(default)]
    pub fetch_files: Vec<String>,
}

fn ten_seconds() -> f64 {
    10.0
}

#[derive(Default, Serialize)]
pub struct Response {
    pub status: Verdict,
    pub message: String,
    pub compile_result: Option<Command>,
    pub run_result: Option<Command>,
    /// The episode's id, which leads to its records.
    pub executor_pod_name: Option<String>,
    pub files: BTreeMap<String, String>,
}

#[derive(Default, Serialize)]
pub enum Verdict {
    Success,
    Failed,
    #[default]
    SandboxError,
}

#[derive(Serialize)]
pub struct Command {
    status: Ending,
    execution_time: Option<f64>,
    return_code: Option<i32>,
    stdout: String,
    stderr: String,
}

#[derive(Serialize)]
enum Ending {
    Finished,
    TimeLimitExceeded,
}

impl Command {
    /// One that took its sandbox down with it.
    pub fn killed() -> Self {
        Self::from(Observation { exit_code: Some(137), ..Observation::default() })
    }

    pub fn succeeded(&self) -> bool {
        self.return_code == Some(0)
    }
}

impl From<Observation> for Command {
    fn from(seen: Observation) -> Self {
        Self {
            status: if seen.timed_out { Ending::TimeLimitExceeded } else { Ending::Finished },
            execution_time: Some(seen.duration_seconds),
            return_code: seen.exit_code.filter(|_| !seen.timed_out),
            stdout: String::from_utf8_lossy(&seen.stdout).into(),
            stderr: String::from_utf8_lossy(&seen.stderr).into(),
        }
    }
}
