//! Judges each task by its episodes, and says what is wrong with it.

use std::fmt::{self, Display};

use rollfarm_proto::v1::{Status, Task};
use serde::Serialize;

use crate::cli::rollout::{Finished, Policy, verifier_failed};
use crate::cli::terminal::{count, escape, excerpt, indent};
use crate::record::status_name;

pub struct Checker<'a> {
    tasks: &'a [Task],
    attempts: usize,
    /// For each task, the solution's and then those of doing nothing.
    trials: Vec<[Trials; 2]>,
    wrong: usize,
    verifier_failures: usize,
}

/// One agent's episodes of one task.
#[derive(Clone, Default)]
struct Trials {
    right: usize,
    wrong: usize,
    first_wrong: Option<Evidence>,
    /// An episode that the farm lost says nothing about its task.
    first_lost: Option<Evidence>,
}

#[derive(Clone, Default, Serialize)]
struct Evidence {
    reason: String,
    error: String,
    solution_output: String,
    verifier_output: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Unchecked,
    Flaky,
    Broken,
}

/// The fields are the keys of `--json`.
#[derive(Default, Serialize)]
pub struct Report {
    runtime: String,
    tasks: usize,
    sound: usize,
    broken: usize,
    flaky: usize,
    unchecked: usize,
    verifier_failures: usize,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Problem {
    task_id: String,
    verdict: Verdict,
    #[serde(flatten)]
    evidence: Evidence,
}

impl<'a> Checker<'a> {
    pub fn new(tasks: &'a [Task], attempts: usize) -> Self {
        let trials = vec![Default::default(); tasks.len()];
        Self { tasks, attempts, trials, wrong: 0, verifier_failures: 0 }
    }

    pub fn wrong(&self) -> usize {
        self.wrong
    }

    pub fn add(&mut self, finished: &Finished) {
        let Finished { attempt, outcome, .. } = finished;
        let [solution, nothing] = &mut self.trials[attempt.task];
        let (trials, expected) =
            if attempt.policy == Policy::Nop { (nothing, 0.0) } else { (solution, 1.0) };
        self.verifier_failures += usize::from(verifier_failed(outcome));
        if !matches!(outcome.status(), Status::Scored | Status::Unscored | Status::TaskError) {
            trials.first_lost.get_or_insert_with(|| evidence(finished, expected));
        } else if outcome.reward == Some(expected) {
            trials.right += 1;
        } else {
            self.wrong += 1;
            trials.wrong += 1;
            trials.first_wrong.get_or_insert_with(|| evidence(finished, expected));
        }
    }

    pub fn report(self, runtime: String) -> Report {
        let (tasks, verifier_failures) = (self.tasks.len(), self.verifier_failures);
        let mut report = Report { runtime, tasks, verifier_failures, ..Report::default() };
        for (task, trials) in self.tasks.iter().zip(self.trials) {
            let complete = trials.iter().all(|trials| trials.right == self.attempts);
            let [solution, nothing] = trials.map(Trials::problem);
            let solution = solution.or_else(|| {
                let reason = "it has no solution, so nothing shows that it can be passed".into();
                let evidence = Evidence { reason, ..Evidence::default() };
                Policy::oracle(task).is_none().then_some((Verdict::Unchecked, evidence))
            });
            let mut problems: Vec<_> = solution.into_iter().chain(nothing).collect();
            // A task that cannot start fails both agents alike.
            problems.dedup_by(|a, b| a.1.reason == b.1.reason);
            *match problems.iter().map(|(verdict, _)| *verdict).max() {
                Some(Verdict::Broken) => &mut report.broken,
                Some(Verdict::Flaky) => &mut report.flaky,
                None if complete => &mut report.sound,
                Some(Verdict::Unchecked) | None => &mut report.unchecked,
            } += 1;
            for (verdict, evidence) in problems {
                report.problems.push(Problem { task_id: task.id.clone(), verdict, evidence });
            }
        }
        report
    }
}

impl Trials {
    fn problem(self) -> Option<(Verdict, Evidence)> {
        let Some(mut evidence) = self.first_wrong else {
            return self.first_lost.map(|evidence| (Verdict::Unchecked, evidence));
        };
        let attempts = count(self.right + self.wrong, "attempt");
        evidence.reason += &format!(", in {} of {attempts}", self.wrong);
        Some((if self.right == 0 { Verdict::Broken } else { Verdict::Flaky }, evidence))
    }
}

fn evidence(finished: &Finished, expected: f64) -> Evidence {
    let Finished { attempt, outcome, last_step } = finished;
    let agent = if attempt.policy == Policy::Nop { "doing nothing" } else { "the solution" };
    let mut reason = match (outcome.status(), outcome.reward) {
        (_, Some(reward)) => format!("{agent} scored {reward}, not {expected}"),
        (Status::Unscored, _) => "it gave no reward".to_owned(),
        (status, _) => format!("it ended as {}", status_name(status)),
    };
    if outcome.end_reason != "completed" {
        reason += &format!(" ({})", outcome.end_reason);
    }
    let solution_output = last_step.as_ref().map(|step| {
        let output = excerpt(&[&step.stdout[..], &step.stderr[..]].concat());
        match step.exit_code {
            Some(0) | None => output,
            Some(code) => format!("{output}\n(exit code {code})").trim_start().to_owned(),
        }
    });
    Evidence {
        reason,
        error: excerpt(outcome.error.as_bytes()),
        solution_output: solution_output.unwrap_or_default(),
        verifier_output: excerpt(&outcome.output),
    }
}

impl Report {
    pub fn all_sound(&self) -> bool {
        self.sound == self.tasks
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Problem { task_id, verdict, evidence } in &self.problems {
            let verdict = match verdict {
                Verdict::Broken => "broken",
                Verdict::Flaky => "flaky",
                Verdict::Unchecked => "unchecked",
            };
            writeln!(f, "{verdict} {}: {}", escape(task_id), escape(&evidence.reason))?;
            for (title, text) in [
                ("error", &evidence.error),
                ("the solution's output", &evidence.solution_output),
                ("the verifier's output", &evidence.verifier_output),
            ] {
                if !text.is_empty() {
                    write!(f, "  {title}:\n{}", indent("    ", text))?;
                }
            }
            writeln!(f)?;
        }
        let Self { sound, broken, flaky, unchecked, verifier_failures, .. } = self;
        if *verifier_failures > 0 {
            writeln!(f, "A verifier gave no verdict in {}.", count(*verifier_failures, "episode"))?;
        }
        let tasks = count(self.tasks, "task");
        writeln!(f, "{tasks}: {sound} sound, {broken} broken, {flaky} flaky, {unchecked} unchecked")
    }
}
