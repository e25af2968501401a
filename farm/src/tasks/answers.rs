//! Answers to grade, in the form of human-eval's samples file.

use std::path::Path;

use super::{Error, json};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    pub task_id: String,
    pub completion: String,
    pub line: usize,
}

/// Reads rows of `task_id` and `completion`, in order. A task may have any number of answers.
pub fn load_answers(path: &Path) -> Result<Vec<Answer>, Error> {
    let mut answers = Vec::new();
    json::each_row(path, &json::read(path)?, |line, row| {
        answers.push(Answer {
            task_id: row.require(&["task_id"])?.id()?,
            completion: row.require(&["completion"])?.text()?.into(),
            line,
        });
        Ok(())
    })?;
    if answers.is_empty() {
        return Err(Error::new(path, "it holds no answers"));
    }
    Ok(answers)
}
