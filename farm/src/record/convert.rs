//! Turns a journal into Parquet, for a live farm and a dead one alike.
//!
//! A segment always gives the same rows under the same file names, and is removed only after they
//! are durable. So whatever is cut short can simply be done again, and each row appears once.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use rayon::prelude::*;
use rollfarm_proto::v1::{Outcome, Status};

use super::error::Error;
use super::frame;
use super::journal::{self, Journal, OPEN, SEGMENT};
use super::row::{Entry, EpisodeRow, Row};
use super::table::{self, Table};

/// Converts the journal of every dead farm in the folder. One that cannot be converted now is
/// left for the next start, and does not keep this farm from running.
pub fn recover(out: &Path, encoders: &Arc<rayon::ThreadPool>) -> Result<(), Error> {
    for farm in Journal::farms(out)? {
        let recovered = Journal::claim(out, farm).and_then(|journal| {
            let Some(journal) = journal else { return Ok(()) };
            tracing::info!("recovering the records in {}", journal.folder().display());
            Converter::resume(Arc::new(journal), encoders.clone())?.finish()
        });
        if let Err(error) = recovered {
            tracing::warn!("an earlier farm's records stay in its journal for now: {error}");
        }
    }
    Ok(())
}

pub struct Converter {
    journal: Arc<Journal>,
    encoders: Arc<rayon::ThreadPool>,
    /// The last segment that is in Parquet.
    converted: u64,
    /// The episodes that have not ended, with their steps so far and the time of the last.
    open: BTreeMap<String, EpisodeRow>,
}

/// Encoded rows, by table and by the name of their run.
type Batches = HashMap<(Table, String), Vec<Bytes>>;

impl Converter {
    pub fn resume(journal: Arc<Journal>, encoders: Arc<rayon::ThreadPool>) -> Result<Self, Error> {
        let last = journal.list(OPEN)?.pop();
        let mut converter =
            Self { journal, encoders, converted: last.unwrap_or(0), open: BTreeMap::new() };
        if let Some(number) = last {
            converter.read(number, OPEN)?;
        }
        Ok(converter)
    }

    pub fn convert(&mut self, number: u64) -> Result<(), Error> {
        if number > self.converted {
            // Rows in Parquet that a power cut took from the journal would be lost on a repeat.
            journal::sync(&self.journal.path(number, SEGMENT))?;
            let batches = self.read(number, SEGMENT)?;
            self.write_tables(number, batches)?;
            self.write_open(number)?;
            self.converted = number;
        }
        self.journal.remove(&self.journal.path(number, SEGMENT))?;
        self.remove_outdated()
    }

    /// Converts what is left, ends the episodes that are still open, and removes the journal.
    pub fn finish(mut self) -> Result<(), Error> {
        for number in self.journal.list(SEGMENT)? {
            self.convert(number)?;
        }
        // If one of these outlasted the newest, episodes that have ended would be ended again.
        self.remove_outdated()?;
        let mut batches = Batches::new();
        for mut row in self.open.values().cloned() {
            row.outcome = Outcome {
                status: Status::FarmError.into(),
                end_reason: "farm_stopped".into(),
                error: "the farm stopped before the episode ended".into(),
                steps: row.outcome.steps,
                ..Outcome::default()
            };
            let batch = batches.entry((Table::Episodes, row.run.clone())).or_default();
            batch.push(Entry { row: Some(Row::Ended(row)) }.encode_to_vec().into());
        }
        self.write_tables(self.converted + 1, batches)?;
        self.journal.dissolve()
    }

    /// Brings `open` up to the end of a file. Reading the same one again changes nothing.
    fn read(&mut self, number: u64, kind: &str) -> Result<Batches, Error> {
        let mut contents = self.journal.read(number, kind)?;
        let mut batches = Batches::new();
        for payload in contents.payloads {
            let key = match Entry::decode(payload.clone()).ok().and_then(|entry| entry.row) {
                Some(Row::Opened(mut row)) => {
                    row.ended_at = row.ended_at.max(row.started_at.unwrap_or(row.queued_at));
                    if let Some(known) = self.open.get(&row.episode_id) {
                        row.outcome.steps = row.outcome.steps.max(known.outcome.steps);
                        row.ended_at = row.ended_at.max(known.ended_at);
                    }
                    self.open.insert(row.episode_id.clone(), row);
                    continue;
                }
                Some(Row::Step(step)) => {
                    if let Some(row) = self.open.get_mut(&step.episode_id) {
                        let micros = (step.observation.duration_seconds * 1e6) as i64;
                        row.outcome.steps = row.outcome.steps.max(step.index.saturating_add(1));
                        row.ended_at = row.ended_at.max(step.started_at.saturating_add(micros));
                    }
                    (Table::Steps, step.run)
                }
                Some(Row::Ended(row)) => {
                    self.open.remove(&row.episode_id);
                    (Table::Episodes, row.run)
                }
                None => {
                    contents.damaged = true;
                    continue;
                }
            };
            batches.entry(key).or_default().push(payload);
        }
        if contents.damaged {
            let kept = self.journal.set_aside(number, kind)?;
            tracing::warn!(
                "a journal file is damaged; its whole rows are recorded, and a copy is kept as {}",
                kept.display()
            );
        }
        Ok(batches)
    }

    fn write_tables(&self, number: u64, batches: Batches) -> Result<(), Error> {
        let journal = &self.journal;
        let name = format!("{}.parquet", journal.stem(number));
        let batches = Vec::from_iter(batches);
        self.encoders.install(|| {
            batches.into_par_iter().enumerate().try_for_each(|(draft, ((table, run), rows))| {
                let folder = journal.out().join(table.name()).join(table::run_folder(&run));
                journal.publish(draft, &folder.join(&name), |file| table.write(&rows, file))
            })
        })
    }

    fn write_open(&self, number: u64) -> Result<(), Error> {
        self.journal.publish(0, &self.journal.path(number, OPEN), |file| {
            let mut file = BufWriter::new(file);
            file.write_all(frame::first_line().as_bytes())?;
            for row in self.open.values() {
                let entry = Entry { row: Some(Row::Opened(row.clone())) };
                file.write_all(&frame::encode(self.journal.marker(), &entry))?;
            }
            file.flush()
        })
    }

    fn remove_outdated(&self) -> Result<(), Error> {
        let mut outdated = self.journal.list(OPEN)?.into_iter().filter(|&n| n < self.converted);
        outdated.try_for_each(|number| self.journal.remove(&self.journal.path(number, OPEN)))
    }
}
