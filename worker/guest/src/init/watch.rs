//! Decides when a command must be stopped.

use std::future::pending;
use std::time::Duration;

use rollfarm_proto::guest::Bounds;
use tokio::time::{Instant, sleep};

use super::family::{Family, Head};
use super::limits::Limits;
use super::processes::{self, Stat};
use crate::wire::serve::Sink;

const LOOKS: u32 = 20;
const SHORTEST_GAP: Duration = Duration::from_millis(20);
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// The smallest quota that a cgroup takes.
const FEWEST_CPUS: f64 = 0.01;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    TimedOut,
    Cancelled,
}

pub async fn must_stop(bounds: &Bounds, family: &Family<'_>, sink: &Sink) -> Stop {
    let limit = |milliseconds| (milliseconds > 0).then(|| Duration::from_millis(milliseconds));
    let wall = async {
        match limit(bounds.timeout_milliseconds) {
            Some(limit) => sleep(limit).await,
            None => pending().await,
        }
    };
    let cpu = async {
        match limit(bounds.cpu_milliseconds) {
            Some(limit) => spend(limit, family).await,
            None => pending().await,
        }
    };
    let unhindered = async {
        match limit(bounds.unhindered_milliseconds) {
            Some(limit) => run_unhindered(limit, family.limits).await,
            None => pending().await,
        }
    };
    tokio::select! {
        () = unhindered => Stop::TimedOut,
        () = wall => Stop::TimedOut,
        () = cpu => Stop::TimedOut,
        () = sink.cancelled() => Stop::Cancelled,
    }
}

/// Returns once a family has used `limit` of CPU time, or has slept for as long. Time spent waiting
/// for a processor is neither, so the machine's load cannot bring this any nearer.
async fn spend(limit: Duration, family: &Family<'_>) {
    let gap = (limit / LOOKS).clamp(SHORTEST_GAP, LONGEST_GAP);
    let (mut used, mut slept) = (Duration::ZERO, Duration::ZERO);
    let limits = family.limits;
    let (clock_before, granted_before) = (limits.cpu_clock(), limits.cpu_granted());
    let clock = || Some(limits.cpu_clock()?.saturating_sub(clock_before?));
    let granted = || Some(limits.cpu_granted()?.saturating_sub(granted_before?));
    while (used < limit || granted().is_some_and(|granted| granted < limit)) && slept < limit {
        let since = Instant::now();
        sleep(gap).await;
        let (seen, busy) = family.activity();
        let now_used = clock().unwrap_or(seen);
        // Of a fork that is apart only the clock tells, and that loses time when the host is busy.
        let seems_busy = matches!(family.head, Head::Apart(_)) && now_used >= used + gap / 8;
        if busy == 0 && !seems_busy {
            // A gap that load has stretched counts as a plain one.
            slept += since.elapsed().min(gap).saturating_sub(now_used.saturating_sub(used));
        }
        used = used.max(now_used);
    }
}

/// Returns once the sandbox has done what would take it `limit` on a machine with nothing else to do.
/// All of its processes count, since a verifier may be waiting for a service of the policy's.
async fn run_unhindered(limit: Duration, limits: &Limits) {
    let gap = (limit / LOOKS).clamp(SHORTEST_GAP, LONGEST_GAP);
    let clock = || limits.cpu_granted().or_else(|| limits.cpu_clock());
    let (mut passed, mut used) = (Duration::ZERO, clock().unwrap_or_default());
    while passed < limit {
        let since = Instant::now();
        sleep(gap).await;
        let all = processes::all().into_iter().filter_map(|pid| Some((pid, Stat::of(pid)?)));
        let (seen, busy) = processes::activity(all);
        let now_used = clock().unwrap_or(seen).max(used);
        let wanted_cpus = (busy.max(1) as f64).min(limits.cpus()).max(FEWEST_CPUS);
        let worked = (now_used - used).div_f64(wanted_cpus).min(since.elapsed());
        // A gap that load has stretched counts as a plain one.
        passed += if busy == 0 { worked.max(gap) } else { worked };
        used = now_used;
    }
}
