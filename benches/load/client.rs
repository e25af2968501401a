//! The one client of both the farm and the echo server. It checks every answer.
//!
//! For each line on stdin, it prints how many calls it has made:
//!
//! - `open EPISODES AT_ONCE`
//! - `farm SECONDS AT_ONCE` and `echo SECONDS AT_ONCE`: steps, in each episode in turn
//! - `each AT_ONCE`: one step in every episode
//! - `close AT_ONCE`

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use bytes::Bytes;
use rollfarm_proto::v1::farm_client::FarmClient;
use rollfarm_proto::v1::{self, action, open_episode_request, step_response};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use tokio::task::JoinSet;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

use super::Bearer;

const CONNECTIONS: usize = 4;
/// As the Python client does with the default lease.
const RENEW_EVERY: Duration = Duration::from_secs(20);
const RENEWALS_PER_CALL: usize = 1000;

type Client = FarmClient<InterceptedService<Channel, Bearer>>;

struct Episode {
    id: String,
    steps: AtomicU32,
}

/// Episodes, and whose turn it is to take a step.
#[derive(Default)]
struct Rota {
    episodes: Vec<Episode>,
    next: AtomicUsize,
}

pub async fn obey(farm: &str, echo: &str) -> anyhow::Result<()> {
    let (farm, echo) = (dial(farm)?, dial(echo)?);
    let mut rota = Arc::new(Rota::default());
    let mut renewing = JoinSet::new();
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let calls = match line.split(' ').collect::<Vec<_>>()[..] {
            ["open", count, at_once] => {
                let episodes = each(&farm, count.parse()?, at_once.parse()?, open).await?;
                rota = Arc::new(Rota { episodes, ..Rota::default() });
                renewing.spawn(keep_renewing(farm[0].clone(), rota.clone()));
                rota.episodes.len()
            }
            [server @ ("farm" | "echo"), seconds, at_once] => {
                let end = Instant::now() + Duration::from_secs_f64(seconds.parse()?);
                let (is_farm, at_once) = (server == "farm", at_once.parse()?);
                steps(if is_farm { &farm } else { &echo }, &rota, is_farm, end, at_once).await?
            }
            [what @ ("each" | "close"), at_once] => {
                let (count, rota, closes) = (rota.episodes.len(), rota.clone(), what == "close");
                let call = move |mut client, index| {
                    let rota = rota.clone();
                    async move {
                        let episode: &Episode = &rota.episodes[index];
                        match closes {
                            true => close(&mut client, episode).await,
                            false => step(&mut client, episode, true).await,
                        }
                    }
                };
                each(&farm, count, at_once.parse()?, call).await?.len()
            }
            _ => bail!("unknown order: {line:?}"),
        };
        println!("{calls}");
    }
    Ok(())
}

fn dial(url: &str) -> anyhow::Result<Vec<Client>> {
    let (endpoint, bearer) = (Endpoint::from_shared(url.to_owned())?, Bearer::from_env()?);
    let client = |_| FarmClient::with_interceptor(endpoint.connect_lazy(), bearer.clone());
    Ok((0..CONNECTIONS).map(client).collect())
}

/// Makes one call for each index below `count`.
async fn each<T: Send + 'static, F: Future<Output = anyhow::Result<T>> + Send>(
    clients: &[Client],
    count: usize,
    at_once: usize,
    call: impl Fn(Client, usize) -> F + Clone + Send + 'static,
) -> anyhow::Result<Vec<T>> {
    let mut callers = JoinSet::new();
    for (first, client) in clients.iter().cycle().take(at_once).cloned().enumerate() {
        let call = call.clone();
        callers.spawn(async move {
            let mut results = Vec::new();
            for index in (first..count).step_by(at_once) {
                results.push(call(client.clone(), index).await?);
            }
            anyhow::Ok(results)
        });
    }
    let results: anyhow::Result<Vec<_>> = callers.join_all().await.into_iter().collect();
    Ok(results?.into_iter().flatten().collect())
}

async fn steps(
    clients: &[Client],
    rota: &Arc<Rota>,
    is_farm: bool,
    end: Instant,
    at_once: usize,
) -> anyhow::Result<usize> {
    let rota = rota.clone();
    let keep_stepping = move |mut client, _| {
        let rota = rota.clone();
        async move {
            let mut taken = 0;
            while taken == 0 || Instant::now() < end {
                let turn = rota.next.fetch_add(1, Relaxed) % rota.episodes.len();
                step(&mut client, &rota.episodes[turn], is_farm).await?;
                taken += 1;
            }
            Ok(taken)
        }
    };
    Ok(each::<usize, _>(clients, at_once, at_once, keep_stepping).await?.into_iter().sum())
}

async fn open(mut client: Client, index: usize) -> anyhow::Result<Episode> {
    let task = v1::Task { id: format!("task-{}", index % 1000), ..v1::Task::default() };
    let request = v1::OpenEpisodeRequest {
        request_id: request_id(),
        source: Some(open_episode_request::Source::Task(task)),
        options: None,
    };
    let opened = client.open_episode(request).await?.into_inner();
    ensure!(opened.outcome.is_none(), "an episode did not open: {opened:?}");
    Ok(Episode { id: opened.episode_id, steps: AtomicU32::new(0) })
}

async fn step(client: &mut Client, episode: &Episode, is_farm: bool) -> anyhow::Result<()> {
    let request_id = request_id();
    let command = Bytes::from(format!("echo {request_id}"));
    let shell = v1::Shell { command: command.clone(), ..v1::Shell::default() };
    let request = v1::StepRequest {
        request_id,
        episode_id: episode.id.clone(),
        action: Some(v1::Action { kind: Some(action::Kind::Shell(shell)) }),
        input: Bytes::new(),
    };
    match client.step(request).await?.into_inner().result {
        Some(step_response::Result::Observation(seen)) if seen.stdout == command => {}
        other => bail!("episode {}: the wrong answer: {other:?}", episode.id),
    }
    episode.steps.fetch_add(is_farm.into(), Relaxed);
    Ok(())
}

async fn close(client: &mut Client, episode: &Episode) -> anyhow::Result<()> {
    let request = v1::CloseEpisodeRequest { episode_id: episode.id.clone(), cancel: false };
    let outcome = client.close_episode(request).await?.into_inner().outcome.unwrap_or_default();
    let wanted = (v1::Status::Unscored, episode.steps.load(Relaxed));
    ensure!((outcome.status(), outcome.steps) == wanted, "expected {wanted:?}: {outcome:?}");
    Ok(())
}

async fn keep_renewing(mut client: Client, rota: Arc<Rota>) {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        for episodes in rota.episodes.chunks(RENEWALS_PER_CALL) {
            let episode_ids = episodes.iter().map(|episode| episode.id.clone()).collect();
            // The farm may be restarting. A lease that runs out shows in the next step.
            let _ = client.renew_leases(v1::RenewLeasesRequest { episode_ids }).await;
        }
    }
}

fn request_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}
