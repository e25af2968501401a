//! A recorder at work.

use std::time::Duration;

use bytesize::ByteSize;

use super::*;

async fn eventually(holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

fn segments(out: &Path) -> Vec<PathBuf> {
    let mut files = files(&out.join(".journal"));
    files.retain(|path| path.extension().is_some_and(|kind| kind == "segment"));
    files
}

#[tokio::test]
async fn a_row_is_in_the_journal_when_it_is_acknowledged() {
    for fsync_each in [false, true] {
        let out = scratch();
        let config = Config { fsync_each, ..Config::default() };
        let recorder = Recorder::open(out.path(), &config).await.unwrap();
        for stdout in ["opens the segment", "is written inline"] {
            recorder.step(step("e", "r", 0, stdout)).await.unwrap();
            assert!(fs::read(&segments(out.path())[0]).unwrap().ends_with(stdout.as_bytes()));
        }
    }
}

#[tokio::test]
async fn flush_leaves_rows_in_parquet_and_open_episodes_open() {
    let out = scratch();
    let recorder = open(out.path()).await;
    recorder.opened(episode("a", "r")).await.unwrap();
    recorder.opened(episode("b", "r")).await.unwrap();
    recorder.step(step("b", "r", 0, "")).await.unwrap();
    recorder.opened(EpisodeRow { worker: "w".into(), ..episode("b", "r") }).await.unwrap();
    recorder.ended(scored("a", "r")).await.unwrap();
    recorder.flush().await.unwrap();
    let columns = ["episode_id", "status", "worker", "steps"];
    assert_eq!(rows(out.path(), "episodes", &columns), ["a|scored|null|0"]);
    assert!(segments(out.path()).is_empty());

    recorder.close().await.unwrap();
    assert_eq!(rows(out.path(), "episodes", &columns), ["a|scored|null|0", "b|farm_error|w|1"]);
    assert!(files(&out.path().join(".journal")).is_empty());
    assert!(recorder.step(step("b", "r", 1, "")).await.is_err());
}

#[tokio::test]
async fn rows_reach_parquet_by_age_with_no_flush() {
    let out = scratch();
    let config = Config { file_age: Duration::from_millis(1), ..Config::default() };
    let recorder = Recorder::open(out.path(), &config).await.unwrap();
    recorder.ended(scored("a", "r")).await.unwrap();
    eventually(|| rows(out.path(), "episodes", &["episode_id"]) == ["a"]).await;
}

#[tokio::test]
async fn a_writer_cannot_run_ahead_of_parquet() {
    let out = scratch();
    let config = Config { file_size: ByteSize(1), max_backlog: ByteSize(0), ..Config::default() };
    let recorder = Recorder::open(out.path(), &config).await.unwrap();
    for index in 0..5 {
        recorder.step(step("e", "r", index, "")).await.unwrap();
        assert_eq!(files(&out.path().join("steps")).len(), index as usize + 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_from_many_tasks_and_two_farms_in_one_folder_all_arrive_once() {
    let out = scratch();
    let config = Config { file_size: ByteSize::kib(4), ..Config::default() };
    let first = Recorder::open(out.path(), &config).await.unwrap();
    first.opened(episode("live", "r")).await.unwrap();
    let second = Recorder::open(out.path(), &config).await.unwrap();
    let mut writers = tokio::task::JoinSet::new();
    for (id, recorder) in [&first, &second].into_iter().cycle().take(8).cloned().enumerate() {
        writers.spawn(async move {
            for index in 0..100 {
                recorder.step(step(&id.to_string(), "r", index, "")).await.unwrap();
            }
        });
    }
    writers.join_all().await;
    second.close().await.unwrap();
    first.ended(scored("live", "r")).await.unwrap();
    first.close().await.unwrap();

    assert_eq!(rows(out.path(), "episodes", &["episode_id", "status"]), ["live|scored"]);
    let mut steps = rows(out.path(), "steps", &["episode_id", "index"]);
    assert_eq!(steps.len(), 800);
    steps.dedup();
    assert_eq!(steps.len(), 800);
}

#[tokio::test]
async fn a_table_that_cannot_be_written_stops_new_work_until_it_can() {
    let out = scratch();
    let config = Config { file_size: ByteSize(1), max_backlog: ByteSize(0), ..Config::default() };
    let recorder = Recorder::open(out.path(), &config).await.unwrap();
    let obstacle = out.path().join("steps");
    fs::write(&obstacle, "").unwrap();
    recorder.step(step("e", "r", 0, "kept")).await.unwrap();
    assert!(recorder.ready().unwrap_err().to_string().contains(obstacle.to_str().unwrap()));
    assert!(recorder.flush().await.is_err());

    fs::remove_file(obstacle).unwrap();
    eventually(|| recorder.ready().is_ok()).await;
    assert_eq!(rows(out.path(), "steps", &["observation"]), ["kept"]);
}

#[tokio::test]
async fn rows_that_the_journal_refuses_are_written_later_or_reported_lost() {
    let out = scratch();
    let recorder = open(out.path()).await;
    let journal = files(&out.path().join(".journal"))[0].parent().unwrap().to_owned();
    let obstacle = journal.join("00000001.segment");
    fs::create_dir(&obstacle).unwrap();
    assert!(recorder.step(step("e", "r", 0, "")).await.is_err());
    assert!(recorder.ended(scored("e", "r")).await.is_err());
    assert!(recorder.ready().is_err());

    fs::remove_dir(obstacle).unwrap();
    eventually(|| recorder.ready().is_ok()).await;
    recorder.flush().await.unwrap();
    assert_eq!(rows(out.path(), "steps", &["index"]), ["0"]);
    assert_eq!(rows(out.path(), "episodes", &["status"]), ["scored"]);

    fs::create_dir(journal.join("00000002.segment")).unwrap();
    assert!(recorder.ended(scored("f", "r")).await.is_err());
    let lost = recorder.close().await.unwrap_err();
    assert!(matches!(lost, crate::record::Error::Lost { rows: 1, .. }));
}
