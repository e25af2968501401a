//! Finds episodes in the Parquet files, once the farm no longer has them in memory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use arrow::array::{Array, ArrowPrimitiveType, AsArray, RecordBatch};
use arrow::datatypes::{Float64Type, Int64Type};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use rollfarm_proto::v1::list_outcomes_response::Episode;
use rollfarm_proto::v1::{ListOutcomesResponse, Outcome, Status};
use uuid::Uuid;

use super::table::{Table, run_folder};

/// A page ends with the file that takes it past this.
const PAGE_ROWS: usize = 10_000;

/// How far the clock of a shared file system may be behind the farm's.
const CLOCK_SKEW: Duration = Duration::from_secs(600);

const LISTED: [&str; 15] = [
    "episode_id",
    "client",
    "task_id",
    "task_digest",
    "attempt",
    "group_id",
    "parent_id",
    "runtime",
    "status",
    "end_reason",
    "reward",
    "rewards",
    "steps",
    "cpu_seconds",
    "peak_memory_bytes",
];

/// A client's episodes in the files of a run whose names sort after `page`.
pub fn outcomes(
    out: &Path,
    client: &str,
    run: &str,
    page: &str,
) -> anyhow::Result<ListOutcomesResponse> {
    let mut response = ListOutcomesResponse::default();
    for path in files(&out.join(Table::Episodes.name()).join(run_folder(run)))? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if *name <= *page {
            continue;
        }
        for batch in read(&path, &LISTED)? {
            let rows = rows(&batch).filter(|row| row.text("client") == client);
            response.episodes.extend(rows.map(|row| row.episode()));
        }
        if response.episodes.len() >= PAGE_ROWS {
            response.next_page = name.into();
            break;
        }
    }
    Ok(response)
}

/// The run of a client's episode. Its id holds the time of its start, and the search begins there.
pub fn run_of(out: &Path, client: &str, id: Uuid) -> anyhow::Result<Option<String>> {
    let Some((seconds, _)) = id.get_timestamp().map(|time| time.to_unix()) else { return Ok(None) };
    let started = UNIX_EPOCH + Duration::from_secs(seconds);
    let mut candidates = Vec::<(SystemTime, PathBuf)>::new();
    for folder in entries(&out.join(Table::Episodes.name()))?.iter().filter(|path| path.is_dir()) {
        for path in files(folder)? {
            candidates.push((fs::metadata(&path)?.modified()?, path));
        }
    }
    candidates.retain(|&(written, _)| written + CLOCK_SKEW >= started);
    candidates.sort_unstable_by_key(|&(written, _)| (written < started, written));
    let id = crate::scheduler::EpisodeId(id).to_string();
    for (_, path) in candidates {
        for batch in read(&path, &["episode_id", "client", "run"])? {
            if let Some(row) = rows(&batch).find(|row| row.text("episode_id") == id) {
                return Ok((row.text("client") == client).then(|| row.text("run").into()));
            }
        }
    }
    Ok(None)
}

fn entries(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let list = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        list => {
            list.and_then(|list| list.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>())
        }
    };
    list.with_context(|| folder.display().to_string())
}

fn files(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = entries(folder)?;
    files.retain(|path| path.extension().is_some_and(|ending| ending == "parquet"));
    files.sort_unstable();
    Ok(files)
}

fn read(path: &Path, columns: &[&str]) -> anyhow::Result<Vec<RecordBatch>> {
    let read = || -> anyhow::Result<_> {
        let file = ParquetRecordBatchReaderBuilder::try_new(File::open(path)?)?;
        let mask = ProjectionMask::columns(file.parquet_schema(), columns.iter().copied());
        Ok(file.with_projection(mask).build()?.collect::<Result<_, _>>()?)
    };
    read().with_context(|| path.display().to_string())
}

fn rows(batch: &RecordBatch) -> impl Iterator<Item = Cells<'_>> {
    (0..batch.num_rows()).map(move |index| Cells { batch, index })
}

/// One row. A column that an older file lacks reads as null.
struct Cells<'a> {
    batch: &'a RecordBatch,
    index: usize,
}

impl Cells<'_> {
    fn column(&self, name: &str) -> Option<&dyn Array> {
        Some(self.batch.column_by_name(name)?.as_ref()).filter(|array| array.is_valid(self.index))
    }

    fn text(&self, name: &str) -> &str {
        let array = self.column(name).and_then(|array| array.as_string_opt::<i32>());
        array.map_or("", |array| array.value(self.index))
    }

    fn number<T: ArrowPrimitiveType>(&self, name: &str) -> Option<T::Native> {
        Some(self.column(name)?.as_primitive_opt::<T>()?.value(self.index))
    }

    fn count<T: TryFrom<i64> + Default>(&self, name: &str) -> T {
        self.number::<Int64Type>(name).and_then(|count| count.try_into().ok()).unwrap_or_default()
    }

    fn rewards(&self) -> Option<Vec<(String, f64)>> {
        let entries = self.column("rewards")?.as_map_opt()?.value(self.index);
        let names = entries.column(0).as_string_opt::<i32>()?;
        let values = entries.column(1).as_primitive_opt::<Float64Type>()?;
        Some(
            names
                .iter()
                .zip(values)
                .filter_map(|(name, value)| Some((name?.into(), value?)))
                .collect(),
        )
    }

    fn episode(&self) -> Episode {
        let status =
            Status::from_str_name(&format!("STATUS_{}", self.text("status").to_uppercase()));
        let outcome = Outcome {
            episode_id: self.text("episode_id").into(),
            task_id: self.text("task_id").into(),
            status: status.unwrap_or_default().into(),
            reward: self.number::<Float64Type>("reward"),
            rewards: self.rewards().into_iter().flatten().collect(),
            end_reason: self.text("end_reason").into(),
            runtime: self.text("runtime").into(),
            steps: self.count("steps"),
            cpu_seconds: self.number::<Float64Type>("cpu_seconds").unwrap_or_default(),
            peak_memory_bytes: self.count("peak_memory_bytes"),
            ..Outcome::default()
        };
        Episode {
            outcome: Some(outcome),
            task_digest: self.text("task_digest").into(),
            attempt: self.count("attempt"),
            group_id: self.text("group_id").into(),
            parent_id: self.text("parent_id").into(),
        }
    }
}
