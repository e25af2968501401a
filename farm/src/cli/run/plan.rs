//! Decides which episodes a run has, and refuses one that cannot be what the user meant.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{bail, ensure};
use bytes::Bytes;
use rollfarm_proto::v1::Task;

use crate::cli::rollout::{Attempt, Policy};
use crate::cli::tasks::shown;
use crate::cli::terminal::{count, escape};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Agent {
    /// Follows each task's solution
    Oracle,
    /// Does nothing
    Nop,
}

pub struct Plan {
    pub attempts: Vec<Attempt>,
    /// The ids of the tasks that the answers leave out.
    pub unanswered: Vec<String>,
    /// Answers are graded more than once, so the attempts are not independent samples.
    pub repeats_answers: bool,
}

impl Plan {
    pub fn for_agent(tasks: &[Task], agent: Agent, repeats: u32) -> anyhow::Result<Self> {
        let policy = |task| match agent {
            Agent::Oracle => Vec::from_iter(Policy::oracle(task)),
            Agent::Nop => vec![Policy::Nop],
        };
        let plan = Self::new(tasks, tasks.iter().map(policy).collect(), repeats);
        ensure!(
            plan.unanswered.is_empty(),
            "the oracle has no solution for {} ({}); add solutions, or pass --answers or --agent nop",
            count(plan.unanswered.len(), "task"),
            some_of(&plan.unanswered),
        );
        Ok(plan)
    }

    pub fn for_answers(tasks: &[Task], path: &Path, repeats: u32) -> anyhow::Result<Self> {
        let answers = crate::tasks::load_answers(path).map_err(shown)?;
        let places: HashMap<&str, usize> =
            tasks.iter().enumerate().map(|(place, task)| (task.id.as_str(), place)).collect();
        let mut policies = vec![Vec::new(); tasks.len()];
        for answer in answers {
            let Some(&place) = places.get(answer.task_id.as_str()) else {
                bail!(
                    "{}, line {}: no task has the id `{}`; the ids are {}",
                    path.display(),
                    answer.line,
                    escape(&answer.task_id),
                    some_of(&tasks.iter().map(|task| task.id.clone()).collect::<Vec<_>>()),
                );
            };
            policies[place].push(Policy::Answer(Bytes::from(answer.completion)));
        }
        Ok(Self { repeats_answers: repeats > 1, ..Self::new(tasks, policies, repeats) })
    }

    /// Keeps a task's attempts together, so that its image is needed for a short time only.
    fn new(tasks: &[Task], policies: Vec<Vec<Policy>>, repeats: u32) -> Self {
        let (mut attempts, mut unanswered) = (Vec::new(), Vec::new());
        for (task, policies) in policies.into_iter().enumerate() {
            if policies.is_empty() {
                unanswered.push(tasks[task].id.clone());
            }
            let policies = (0..repeats).flat_map(|_| policies.iter().cloned());
            attempts.extend(policies.zip(0..).map(|(policy, number)| Attempt {
                task,
                number,
                policy,
            }));
        }
        Self { attempts, unanswered, repeats_answers: false }
    }
}

/// The first few ids of a list.
pub fn some_of(ids: &[String]) -> String {
    const SHOWN: usize = 3;
    let shown: Vec<String> = ids.iter().take(SHOWN).map(|id| escape(id)).collect();
    match ids.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
