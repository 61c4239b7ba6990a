//! What has become of the recent probes to one peer. Rounds are counted and never timed, so a late reply is no loss.

use std::collections::VecDeque;

use netlink::Probe;

use super::report::Outcome;

/// How many rounds are remembered.
const WINDOW: usize = 30;
/// How many rounds in a row must fail before a peer does.
const FAILED_ROUNDS: usize = 4;
/// An outage is one gap in the replies of each size, so this takes three short outages, or loss all along.
const GAPS_FOR_LOSS: usize = 5;

/// A small probe with this ID, and a full-size probe with the next.
struct Round {
    id: u64,
    small: bool,
    full: bool,
}

#[derive(Default)]
pub struct History {
    /// The newest first.
    rounds: VecDeque<Round>,
    responder: u64,
    outcome: Option<Outcome>,
}

impl History {
    /// Goes on from what an earlier agent has reported, until the probes say otherwise.
    pub fn resume(outcome: Option<Outcome>) -> Self {
        Self {
            outcome,
            ..Self::default()
        }
    }

    pub fn begin_round(&mut self, id: u64) {
        self.rounds.push_front(Round {
            id,
            small: false,
            full: false,
        });
        self.rounds.truncate(WINDOW);
    }

    /// Ignores a reply to another peer's probe.
    pub fn note(&mut self, reply: &Probe) {
        let Some(age) = self
            .rounds
            .iter()
            .position(|round| reply.id.wrapping_sub(round.id) < 2)
        else {
            return;
        };
        let round = &mut self.rounds[age];
        if reply.id == round.id {
            round.small = true;
        } else {
            round.full = true;
        }
        // What was lost while the peer's agent restarted says nothing of the rail.
        if std::mem::replace(&mut self.responder, reply.responder) != reply.responder {
            self.rounds.truncate(age + 1);
        }
    }

    /// For a round whose replies this node itself may have dropped.
    pub fn forget_last_round(&mut self) {
        self.rounds.pop_front();
    }

    pub fn missed_last_round(&self) -> bool {
        self.rounds
            .front()
            .is_some_and(|round| !round.small && !round.full)
    }

    /// None until the probes have shown anything.
    pub fn judge(&mut self) -> Option<Outcome> {
        let recent = || self.rounds.iter().take(FAILED_ROUNDS);
        let has_lost_all_full = recent().filter(|round| !round.full).count() == FAILED_ROUNDS;
        let has_healed = self.rounds.front().is_some_and(|round| round.full);
        let gaps = self.short_gaps(|round| round.small) + self.short_gaps(|round| round.full);
        self.outcome = match self.outcome {
            _ if has_lost_all_full && recent().all(|round| !round.small) => {
                Some(Outcome::Unreachable)
            }
            _ if has_lost_all_full && recent().all(|round| round.small) => Some(Outcome::SmallMtu),
            Some(failure) if failure.is_total() && !has_healed => Some(failure),
            _ if gaps >= GAPS_FOR_LOSS => Some(Outcome::Lossy),
            // Loss ends only with a whole window without any, or each run of luck would cause writes.
            Some(Outcome::Lossy) if gaps > 0 || self.rounds.len() < WINDOW => Some(Outcome::Lossy),
            None if !has_healed => None,
            _ => Some(Outcome::Ok),
        };
        self.outcome
    }

    /// The runs of lost probes that are too short to have been reported as an outage.
    fn short_gaps(&self, is_answered: fn(&Round) -> bool) -> usize {
        let answers = Vec::from_iter(self.rounds.iter().map(is_answered));
        // The window's end may have cut the oldest gap short.
        let gaps = answers.split(|is_answered| *is_answered).rev().skip(1);
        gaps.filter(|gap| (1..FAILED_ROUNDS).contains(&gap.len()))
            .count()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use netlink::Mac;

    use super::*;

    fn reply(id: u64, responder: u64) -> Probe {
        let end = (Mac::default(), Ipv4Addr::LOCALHOST.into());
        Probe {
            source: end,
            destination: end,
            source_port: 0,
            size: 0,
            id,
            responder,
        }
    }

    /// In `rounds`, `o` answers both probes, `s` the small one and `.` none; `|` restarts the peer.
    /// Returns the first letter of each outcome, or `-` for none.
    fn play(start: Option<Outcome>, rounds: &str) -> String {
        let (mut history, mut responder, mut outcomes) = (History::resume(start), 1, String::new());
        for (round, id) in rounds.chars().zip((10..).step_by(2)) {
            if round == '|' {
                responder += 1;
                continue;
            }
            history.begin_round(id);
            let answers = ".so".find(round).unwrap() as u64;
            (id..id + answers).for_each(|id| history.note(&reply(id, responder)));
            outcomes += &history
                .judge()
                .map_or("-".into(), |outcome| format!("{outcome:?}"))[..1];
        }
        outcomes
    }

    #[test]
    fn four_lost_rounds_fail_a_peer_and_one_answer_heals_it() {
        assert_eq!(play(None, "....o"), "---UO");
        assert_eq!(play(None, "o...o.....o"), "OOOOOOOOUUO");
        assert_eq!(play(None, "osssss.so"), "OOOOSSSSO");
        assert_eq!(play(None, "o....ssss"), "OOOOUUUUS");
    }

    #[test]
    fn scattered_gaps_are_loss_until_a_whole_window_has_none() {
        let outcomes = play(None, &format!("o.o.o.{}", "o".repeat(31)));
        assert_eq!(outcomes, format!("OOOOO{}OOO", "L".repeat(29)));
    }

    #[test]
    fn neither_outages_nor_restarts_of_the_peer_add_up_to_loss() {
        assert!(!play(None, &"o....".repeat(12)).contains('L'));
        assert!(!play(None, &"oo.|".repeat(20)).contains('L'));
    }

    #[test]
    fn a_restarted_agent_keeps_a_failure_until_the_peer_answers() {
        assert_eq!(play(Some(Outcome::SmallMtu), "sso"), "SSO");
        assert_eq!(play(Some(Outcome::Ok), "..o"), "OOO");
    }

    #[test]
    fn a_late_reply_counts_and_a_foreign_one_does_not() {
        let mut history = History::default();
        [10, 12, 14, 16]
            .into_iter()
            .for_each(|id| history.begin_round(id));
        [9, 18]
            .into_iter()
            .for_each(|id| history.note(&reply(id, 1)));
        assert_eq!(history.judge(), Some(Outcome::Unreachable));
        (10..18).for_each(|id| history.note(&reply(id, 1)));
        assert_eq!(history.judge(), Some(Outcome::Ok));
    }
}
