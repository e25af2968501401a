//! pass@k: the chance that at least one of k attempts at a task passes.

use std::collections::BTreeMap;

const USUAL_K: [usize; 5] = [1, 2, 5, 10, 100];

/// The scored attempts at one task.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub scored: usize,
    pub passed: usize,
}

impl Tally {
    /// The unbiased estimator, 1 - C(n - c, k) / C(n, k), as a product that cannot overflow.
    fn pass_at(self, k: usize) -> f64 {
        let failed = self.scored - self.passed;
        if failed < k {
            return 1.0;
        }
        1.0 - (failed + 1..=self.scored).map(|n| 1.0 - k as f64 / n as f64).product::<f64>()
    }
}

/// The mean over the tasks that have a score, for the usual values of k and the largest that all
/// of those tasks allow.
pub fn estimate(tasks: &[Tally]) -> BTreeMap<usize, f64> {
    let tasks: Vec<&Tally> = tasks.iter().filter(|task| task.scored > 0).collect();
    let most = tasks.iter().map(|task| task.scored).min();
    let mean = |k| tasks.iter().map(|task| task.pass_at(k)).sum::<f64>() / tasks.len() as f64;
    USUAL_K.into_iter().filter(|&k| Some(k) <= most).chain(most).map(|k| (k, mean(k))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_is_the_share_of_all_k_subsets_that_hold_a_pass() {
        for scored in 1..=10 {
            for passed in 0..=scored {
                for k in 1..=scored {
                    let subsets = (0u32..1 << scored).filter(|set| set.count_ones() as usize == k);
                    let good = subsets.clone().filter(|set| set & ((1 << passed) - 1) != 0).count();
                    let share = good as f64 / subsets.count() as f64;
                    assert!((Tally { scored, passed }.pass_at(k) - share).abs() < 1e-12);
                }
            }
        }
    }

    #[test]
    fn thousands_of_attempts_do_not_overflow() {
        assert!((Tally { scored: 10_000, passed: 1 }.pass_at(100) - 0.01).abs() < 1e-12);
        assert_eq!(Tally { scored: 10_000, passed: 5_000 }.pass_at(100), 1.0);
    }

    #[test]
    fn a_task_with_no_score_counts_for_nothing_and_the_fewest_attempts_bound_k() {
        let tasks =
            [Tally { scored: 3, passed: 3 }, Tally::default(), Tally { scored: 7, passed: 0 }];
        assert_eq!(estimate(&tasks), BTreeMap::from([(1, 0.5), (2, 0.5), (3, 0.5)]));
        assert!(estimate(&[Tally::default()]).is_empty());
    }
}
