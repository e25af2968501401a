//! Recent answers to "which image is this?", so that many episodes make one look-up or one fetch.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

use super::{Image, locked};
use crate::fault::Fault;

/// How long an answer stands, and so how soon a tag that has moved in Docker is noticed.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// A broken image is remembered for longer the longer it took to find out, up to this.
const BROKEN_FOR_AT_MOST: Duration = Duration::from_secs(300);

type Answer = Result<Arc<Image>, Fault>;

#[derive(Default)]
pub struct Answers(Arc<Mutex<HashMap<String, Entry>>>);

struct Entry {
    generation: u64,
    answer: Arc<SetOnce<Answer>>,
}

impl Answers {
    /// `find` runs on a task of its own, so it goes on if the first to ask gives up.
    pub async fn get<F>(&self, question: &str, generation: u64, find: impl FnOnce() -> F) -> Answer
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let answer = {
            let mut entries = locked(&self.0);
            match entries.get(question) {
                Some(entry) if entry.generation == generation || !entry.answer.initialized() => {
                    entry.answer.clone()
                }
                _ => {
                    let answer = Arc::new(SetOnce::new());
                    entries.insert(question.into(), Entry { generation, answer: answer.clone() });
                    self.spawn(question.into(), answer.clone(), find());
                    answer
                }
            }
        };
        answer.wait().await.clone()
    }

    /// Lets go of the images that only an answer keeps in use.
    pub fn forget_images(&self) {
        locked(&self.0).retain(|_, entry| !matches!(entry.answer.get(), Some(Ok(_))));
    }

    fn spawn(
        &self,
        question: String,
        answer: Arc<SetOnce<Answer>>,
        find: impl Future<Output = Answer> + Send + 'static,
    ) {
        let (entries, start) = (Arc::downgrade(&self.0), Instant::now());
        let finding = tokio::spawn(find);
        tokio::spawn(async move {
            let found = finding.await.unwrap_or_else(|error| Err(Fault::internal(error)));
            let lifetime = match found {
                Err(Fault::Image(_)) => (start.elapsed() * 10).clamp(FRESH_FOR, BROKEN_FOR_AT_MOST),
                _ => FRESH_FOR,
            };
            let _ = answer.set(found);
            let ours = Arc::downgrade(&answer);
            drop(answer);
            tokio::time::sleep(lifetime).await;
            if let Some(entries) = entries.upgrade() {
                let mut entries = locked(&entries);
                if entries.get(&question).is_some_and(|e| ours.ptr_eq(&Arc::downgrade(&e.answer))) {
                    entries.remove(&question);
                }
            }
        });
    }
}
