//! What each client and each run holds, and what it is due.

use std::collections::HashMap;
use std::hash::Hash;

use super::{Client, Counts, Kind, Run};

#[derive(Debug, Clone, Copy)]
pub struct Quota {
    /// When there is not room for all, each gets room in proportion to this. At least 1.
    pub share: u32,
    pub max_placed: Counts,
    pub max_queued: usize,
}

impl Default for Quota {
    fn default() -> Self {
        let max_placed = Counts { episodes: usize::MAX, grades: usize::MAX };
        Self { share: 1, max_placed, max_queued: usize::MAX }
    }
}

/// By name. Whoever is not named has the default.
#[derive(Debug, Clone, Default)]
pub struct Quotas {
    pub clients: HashMap<String, Quota>,
    pub runs: HashMap<String, Quota>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Account {
    pub placed: Counts,
    pub queued: usize,
    quota: Quota,
    /// When it was last given room.
    last_turn: u64,
}

/// The lower goes first: whoever holds least for its share, and then whoever has waited longest.
pub type Standing = (u64, u64);

impl Account {
    pub(super) fn standing(&self, kind: Kind) -> Standing {
        (((self.placed[kind] as u64) << 32) / u64::from(self.quota.share.max(1)), self.last_turn)
    }

    pub(super) fn room(&self, kind: Kind) -> usize {
        self.quota.max_placed[kind].saturating_sub(self.placed[kind])
    }
}

pub struct Shares {
    quotas: Quotas,
    /// Only those that have an episode.
    clients: HashMap<Client, Account>,
    runs: HashMap<Run, Account>,
    turns: u64,
}

impl Shares {
    pub fn new(quotas: Quotas) -> Self {
        Self { quotas, clients: HashMap::new(), runs: HashMap::new(), turns: 0 }
    }

    pub fn runs(&self) -> impl Iterator<Item = (&Run, &Account)> {
        self.runs.iter()
    }

    /// The client's, then the run's.
    pub fn accounts(&self, run: &Run) -> [Account; 2] {
        let new = |quotas: &HashMap<String, Quota>, name: &str| Account {
            quota: quotas.get(name).copied().unwrap_or_default(),
            ..Account::default()
        };
        let (client, own) = (self.clients.get(&run.client).copied(), self.runs.get(run).copied());
        [
            client.unwrap_or_else(|| new(&self.quotas.clients, run.client.name())),
            own.unwrap_or_else(|| new(&self.quotas.runs, &run.name)),
        ]
    }

    pub fn room(&self, run: &Run, kind: Kind) -> usize {
        let [client, run] = self.accounts(run);
        client.room(kind).min(run.room(kind))
    }

    pub fn most(&self, run: &Run, kind: Kind) -> usize {
        let [client, run] = self.accounts(run);
        client.quota.max_placed[kind].min(run.quota.max_placed[kind])
    }

    /// `newest` of them came together, and may wait if they are the only ones.
    pub fn has_too_many_queued(&self, run: &Run, newest: usize) -> bool {
        self.accounts(run).iter().any(|one| one.queued > one.quota.max_queued.max(newest))
    }

    pub fn add_queued(&mut self, run: &Run, count: isize) {
        self.change(run, |account| account.queued = account.queued.saturating_add_signed(count));
    }

    pub fn add_placed(&mut self, run: &Run, kind: Kind, count: isize) {
        self.turns += 1;
        let turn = self.turns;
        self.change(run, |account| {
            account.placed[kind] = account.placed[kind].saturating_add_signed(count);
            if count > 0 {
                account.last_turn = turn;
            }
        });
    }

    fn change(&mut self, run: &Run, change: impl Fn(&mut Account)) {
        let mut accounts = self.accounts(run);
        accounts.iter_mut().for_each(change);
        store(&mut self.clients, &run.client, accounts[0]);
        store(&mut self.runs, run, accounts[1]);
    }
}

fn store<K: Clone + Eq + Hash>(accounts: &mut HashMap<K, Account>, key: &K, account: Account) {
    if account.placed == Counts::default() && account.queued == 0 {
        accounts.remove(key);
    } else {
        accounts.insert(key.clone(), account);
    }
}
