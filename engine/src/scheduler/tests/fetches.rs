//! A model with tables on the host's disk.

use super::*;

impl Rig {
    /// Answers all fetches but those of `slow`, lets the grace pass, and runs a step.
    fn step_without(&mut self, slow: RequestId) -> usize {
        self.scheduler.fetch_rows(self.now);
        self.act();
        for (id, _) in Vec::from_iter(self.fetches.extract_if(.., |(id, _)| *id != slow)) {
            self.tell(Event::RowsFetched(id));
        }
        self.outwait(Deadline::FetchGrace);
        assert!(!self.scheduler.fetch_rows(self.now));
        self.step()
    }
}

#[test]
fn a_slow_fetch_holds_up_only_its_own_request_until_its_deadline() {
    let mut rig = Rig::new(64, 8);
    rig.scheduler.policy.fetches_rows = true;
    let [slow, quick] = [rig.reply(30, 3), rig.reply(20, 3)];
    assert_eq!([(); 7].map(|()| rig.step_without(slow)), [0, 8, 8, 4, 1, 1, 0]);
    assert!(rig.is_answered(quick) && rig.tokens(slow).is_empty());

    rig.outwait(Deadline::Fetch);
    rig.step_without(slow);
    assert!(matches!(rig.failure(slow), Some(RequestError::SlowTables(_))));
}

#[test]
fn a_step_waits_a_moment_for_the_rows_of_a_token_that_has_just_been_drawn() {
    let mut rig = Rig::new(64, 8);
    rig.scheduler.policy.fetches_rows = true;
    let reply = rig.reply_to(vec![5, 6, 7], 9);
    assert_eq!([(); 2].map(|()| rig.step_without(RequestId(99))), [0, 3]);
    assert!(rig.scheduler.fetch_rows(rig.now));
    rig.act();
    assert_eq!(rig.fetches, [(reply, vec![5, 6, 7, 1])]);
    assert_eq!(rig.step_without(reply), 0);
}
