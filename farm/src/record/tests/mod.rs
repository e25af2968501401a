//! Tests of the recorder on real files, and the rows and readers that they share.

mod columns;
mod damage;
mod live;
mod recovery;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use arrow::util::display::{ArrayFormatter, FormatOptions};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use proptest::test_runner::RngSeed;
use rollfarm_proto::v1::{self, Observation, Outcome, Status};
use tempfile::TempDir;

use super::{Act, Config, EpisodeRow, Recorder, StepRow};

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..<_>::default() }
}

/// In memory if it can be, since these tests sync thousands of times.
fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

fn episode(id: &str, run: &str) -> EpisodeRow {
    EpisodeRow { episode_id: id.into(), run: run.into(), ..EpisodeRow::default() }
}

fn scored(id: &str, run: &str) -> EpisodeRow {
    let outcome = Outcome { status: Status::Scored.into(), reward: Some(1.0), ..<_>::default() };
    EpisodeRow { outcome, ..episode(id, run) }
}

fn step(id: &str, run: &str, index: u32, stdout: impl Into<Bytes>) -> StepRow {
    let shell = v1::Shell { command: "echo".into(), ..<_>::default() };
    StepRow {
        episode_id: id.into(),
        run: run.into(),
        index,
        act: Some(Act::Action(v1::Action { kind: Some(v1::action::Kind::Shell(shell)) })),
        observation: Observation { stdout: stdout.into(), ..<_>::default() },
        ..StepRow::default()
    }
}

async fn open(out: &Path) -> Recorder {
    Recorder::open(out, &Config::default()).await.unwrap()
}

/// Every file below a folder.
fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn reader(path: &Path) -> ParquetRecordBatchReaderBuilder<File> {
    ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap()
}

/// A table's rows in order, each as the named columns with `|` between them.
fn rows(out: &Path, table: &str, columns: &[&str]) -> Vec<String> {
    let options = FormatOptions::new().with_null("null");
    let mut rows = Vec::new();
    for batch in files(&out.join(table)).iter().flat_map(|path| reader(path).build().unwrap()) {
        let batch = batch.unwrap();
        let formatter = |name: &&str| ArrayFormatter::try_new(&batch[name], &options).unwrap();
        let columns: Vec<_> = columns.iter().map(formatter).collect();
        for row in 0..batch.num_rows() {
            let values: Vec<_> =
                columns.iter().map(|column| column.value(row).to_string()).collect();
            rows.push(values.join("|"));
        }
    }
    rows.sort();
    rows
}
