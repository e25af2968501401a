//! Whose turn it is.
//!
//! Clients take turns by their shares. A client's own requests go by priority, then by the shares of
//! their runs, then by age. A line that this has passed over too often goes before all of them.
//!
//! A group takes no room until all of it fits, so two groups never wait for each other. When it is
//! a group's turn, the room that comes free is kept from those behind it. One of them may be what
//! a trainer needs before it can give room back, so the reservation lapses after a while. The next
//! lasts twice as long, and in the end one outlasts the episodes that are in the way.

use std::cmp::Reverse;

use super::queue::{Head, Ticket};
use super::{Decision, Kind, Lane, Place, Request, Run, Scheduler, Time, Timer};

/// At most one turn in this many goes to lines that have been passed over.
const PATIENCE: usize = 32;

/// What the groups that are ahead are waiting for.
#[derive(Default)]
struct Reserved {
    first: Option<Ticket>,
    lanes: Vec<Lane>,
    /// Runs that are short of quota, each with whether it is its client's quota.
    quotas: Vec<(Run, bool)>,
}

impl Reserved {
    fn keeps_quota_from(&self, run: &Run) -> bool {
        let shared = |(ahead, of_client): &(Run, bool)| {
            ahead == run || *of_client && ahead.client == run.client
        };
        self.quotas.iter().any(shared)
    }
}

impl Scheduler {
    pub(super) fn take_all_turns(&mut self, now: Time) {
        self.take_turns(Kind::Episode, now);
        self.take_turns(Kind::Grade, now);
    }

    /// Places requests for as long as it is the turn of one that fits.
    pub(super) fn take_turns(&mut self, kind: Kind, now: Time) {
        let reserving = loop {
            if self.queue.len() > 0 && !self.fleet.has_room(kind) {
                return;
            }
            match self.next_turn(kind, true) {
                (Some(ticket), reserved) => self.serve(ticket, &reserved.lanes),
                (None, reserved) => break reserved.first,
            }
        };
        if kind == Kind::Episode && reserving != self.reserving {
            self.reserving = reserving;
            self.timers.clear(Timer::Reservation);
            if let Some(group) = reserving {
                let factor = 2u32.saturating_pow(self.queue.lapses(group));
                let lasts = self.bounds.reservation.saturating_mul(factor);
                self.timers.set(Timer::Reservation, now + lasts);
            }
        }
    }

    /// Lets in all that fit, once. The lines take plain turns, since any may be the one that is needed.
    pub(super) fn lapse(&mut self, now: Time) {
        let Some(group) = self.reserving.take() else { return };
        let mut overtaken = false;
        while let (Some(ticket), _) = self.next_turn(Kind::Episode, false) {
            self.serve(ticket, &[]);
            overtaken = true;
        }
        if overtaken {
            self.queue.note_lapse(group);
        }
        self.take_turns(Kind::Episode, now);
    }

    fn next_turn(&self, kind: Kind, reserve: bool) -> (Option<Ticket>, Reserved) {
        let mut heads: Vec<_> = self.queue.heads(kind).collect();
        let patience = if reserve { PATIENCE * heads.len() } else { 0 };
        heads.sort_by_cached_key(|&Head { ticket, request, passed_over }| {
            let [client, run] = self.shares.accounts(&request.run);
            let overdue = Reverse(passed_over.saturating_sub(patience));
            (overdue, client.standing(kind), Reverse(request.priority), run.standing(kind), ticket)
        });
        let mut reserved = Reserved::default();
        for Head { ticket, request: Request { episodes, run, lane, .. }, .. } in heads {
            if reserved.keeps_quota_from(run) {
                continue;
            }
            let count = episodes.len();
            let [of_client, of_run] = self.shares.accounts(run).map(|one| one.room(kind) < count);
            let over_quota = of_client || of_run;
            if !over_quota && self.fleet.fits(lane, &reserved.lanes, count) {
                return (Some(ticket), reserved);
            }
            // Workers may have gone since it was let in, and it must not stop those that are left.
            if reserve && count > 1 && self.fleet.capacity(lane) >= Some(count) {
                reserved.first.get_or_insert(ticket);
                if over_quota {
                    reserved.quotas.push((run.clone(), of_client));
                } else if !reserved.lanes.contains(lane) {
                    reserved.lanes.push(lane.clone());
                }
            }
        }
        (None, reserved)
    }

    fn serve(&mut self, ticket: Ticket, reserved: &[Lane]) {
        let Some(request) = self.queue.serve(ticket) else { return };
        self.place(&request, reserved);
        self.shares.add_queued(&request.run, -(request.episodes.len() as isize));
    }

    /// There is room for all of it.
    pub(super) fn place(&mut self, request: &Request, reserved: &[Lane]) {
        self.shares.add_placed(&request.run, request.lane.kind, request.episodes.len() as isize);
        for &episode in &request.episodes {
            self.timers.clear(Timer::Wait(episode));
            if let Some(entry) = self.episodes.get_mut(&episode)
                && let Some((worker, runtime)) = self.fleet.seat(episode, request, reserved)
            {
                entry.place = Place::On(worker);
                self.decisions.push_back(Decision::Place { episode, worker, runtime });
            }
        }
    }
}
