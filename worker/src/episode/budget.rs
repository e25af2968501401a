//! Counts an episode's steps and time against its limits. It has no clock of its own.

use std::time::Duration;

use rollfarm_proto::v1::Limits;
use tokio::time::Instant;

/// Stands for "no limit", and keeps sums of times far from overflowing.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Time,
    Steps,
}

impl Limit {
    pub fn end_reason(self) -> &'static str {
        match self {
            Self::Time => "time_limit",
            Self::Steps => "step_limit",
        }
    }
}

/// Reads a field in seconds, where zero (or nonsense) asks for the default.
pub fn seconds(value: f64) -> Option<Duration> {
    (value > 0.0).then(|| Duration::try_from_secs_f64(value).map_or(LONGEST, |d| d.min(LONGEST)))
}

pub struct Budget {
    steps_left: u32,
    /// As of `running_since`.
    time_left: Duration,
    running_since: Option<Instant>,
    reached: Option<Limit>,
}

impl Budget {
    pub fn start(limits: &Limits, now: Instant) -> Self {
        Self {
            steps_left: if limits.steps == 0 { u32::MAX } else { limits.steps },
            time_left: seconds(limits.time_seconds).unwrap_or(LONGEST),
            running_since: Some(now),
            reached: None,
        }
    }

    /// When the time runs out, unless the clock is stopped.
    pub fn deadline(&self) -> Option<Instant> {
        Some(self.running_since? + self.time_left)
    }

    pub fn stop_clock(&mut self, now: Instant) {
        if let Some(deadline) = self.deadline() {
            self.time_left = deadline.saturating_duration_since(now);
            self.running_since = None;
        }
    }

    pub fn start_clock(&mut self, now: Instant) {
        self.running_since.get_or_insert(now);
    }

    /// Gives back time that passed on the clock while the policy could not act.
    pub fn excuse(&mut self, time: Duration) {
        if self.running_since.is_some() {
            self.time_left += time;
        }
    }

    /// The first limit that the episode ran into. Using the last step is not running into one.
    pub fn reached(&mut self, now: Instant) -> Option<Limit> {
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.reached.get_or_insert(Limit::Time);
        }
        self.reached
    }

    /// Counts a step, and says by when it must end.
    pub fn take_step(&mut self, now: Instant) -> Result<Instant, Limit> {
        if self.reached(now).is_none() && self.steps_left == 0 {
            self.reached = Some(Limit::Steps);
        }
        if let Some(limit) = self.reached {
            return Err(limit);
        }
        self.steps_left -= 1;
        Ok(self.deadline().unwrap_or(now + self.time_left))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget(steps: u32, time_seconds: f64) -> (Budget, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let limits = Limits { steps, time_seconds, ..Limits::default() };
        (Budget::start(&limits, start), move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn the_step_limit_is_reached_by_the_step_after_the_last() {
        let (mut budget, at) = budget(2, 60.0);
        assert_eq!([budget.take_step(at(1)), budget.take_step(at(2))], [Ok(at(60)); 2]);
        assert_eq!(budget.reached(at(3)), None);
        assert_eq!(budget.take_step(at(4)), Err(Limit::Steps));
        assert_eq!(budget.reached(at(99)), Some(Limit::Steps));
    }

    #[test]
    fn time_on_a_stopped_clock_is_not_counted() {
        let (mut budget, at) = budget(0, 10.0);
        budget.stop_clock(at(4));
        budget.stop_clock(at(50));
        assert_eq!(budget.reached(at(99)), None);
        budget.start_clock(at(100));
        budget.start_clock(at(103));
        assert_eq!(budget.take_step(at(105)), Ok(at(106)));
        assert_eq!(budget.take_step(at(106)), Err(Limit::Time));
    }

    #[test]
    fn no_number_of_seconds_overflows() {
        let read = [0.0, -1.0, f64::NAN, f64::INFINITY, 1e18].map(seconds);
        assert_eq!(read, [None, None, None, Some(LONGEST), Some(LONGEST)]);
    }
}
