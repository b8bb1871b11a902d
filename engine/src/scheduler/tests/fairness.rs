//! Keys and priorities.

use super::*;

const LONG: usize = 100_000;

fn claim(key: &str, weight: f64) -> Claim {
    Claim { key: key.into(), weight, ..Claim::default() }
}

fn with_priority(priority: i32) -> Claim {
    Claim { class: priority, priority, ..Claim::default() }
}

impl Rig {
    /// As on a CPU: a step has a cost of its own, which is that of ten rows.
    fn timed(slots: usize, chunk_tokens: usize) -> Self {
        let step_time = |rows| Duration::from_millis(10 + rows as u64);
        Self { step_time, ..Self::with_slots(8000, slots, chunk_tokens) }
    }

    fn ask(&mut self, claim: &Claim, tokens: usize, max_tokens: usize) -> RequestId {
        self.generate(
            "",
            Generation { claim: claim.clone(), ..self.fresh(tokens, max_tokens) },
            &[],
        )
    }

    fn time_of(&mut self, claim: &Claim, tokens: usize, max_tokens: usize) -> Duration {
        let began = self.now;
        let id = self.ask(claim, tokens, max_tokens);
        while !self.is_answered(id) {
            assert!(self.step() > 0 && self.now - began < QUEUE_TIMEOUT);
        }
        self.now - began
    }
}

#[test]
fn a_short_request_passes_another_keys_flood() {
    const CHUNK: usize = 256;
    for (slots, prompt_tokens, draft_rows) in
        [(4, 2, 0), (4, 2000, 0), (64, 2, 0), (64, 400, 0), (64, 2, 400)]
    {
        let mut rig = Rig::timed(slots, CHUNK);
        let light = claim("light", 1.0);
        let alone = rig.time_of(&light, 20, 16);
        rig.scheduler.policy.draft_rows = draft_rows;
        for _ in 0..80 {
            rig.ask(&claim("flood", 1.0), prompt_tokens, LONG);
        }
        for _ in 0..5 {
            (0..7).for_each(|_| _ = rig.step());
            let beside = rig.time_of(&light, 20, 16);
            assert!(beside <= 3 * alone + (rig.step_time)(CHUNK), "{beside:?} and {alone:?}");
        }
    }
}

#[test]
fn keys_get_tokens_by_weight_however_many_requests_they_send() {
    // Slots are short, or the step's time, or the chunk.
    for (slots, prompt, reply) in [(1, 2, 9), (2, 2, 50), (4, 2, 50), (128, 2, 50), (128, 200, 1)] {
        let mut rig = Rig::timed(slots, 64);
        let keys = [(claim("heavy", 3.0), 16), (claim("light", 1.0), 48)];
        let mut asked = [Vec::new(), Vec::new()];
        let mut open = asked.clone();
        for _ in 0..1500 {
            for (((claim, at_once), asked), open) in keys.iter().zip(&mut asked).zip(&mut open) {
                open.retain(|&id| !rig.is_answered(id));
                let more =
                    Vec::from_iter((open.len()..*at_once).map(|_| rig.ask(claim, prompt, reply)));
                open.extend(&more);
                asked.extend(more);
            }
            rig.step();
        }
        let [heavy, light] =
            asked.map(|ids| ids.into_iter().map(|id| rig.tokens(id).len()).sum::<usize>() as f64);
        assert!((heavy / light / 3.0 - 1.0).abs() < 0.1, "{slots} slots: {heavy} and {light}");
    }
}

#[test]
fn equal_keys_lose_no_row() {
    let mut rig = Rig::timed(64, 512);
    for key in ["a", "b", "c"].repeat(20) {
        rig.ask(&claim(key, 1.0), 2, 30);
    }
    assert_eq!(rig.settle(), [[120].as_slice(), &[60; 29]].concat());
}

#[test]
fn a_better_priority_pauses_the_worst_which_loses_no_token() {
    let mut rig = Rig::timed(2, 512);
    let [worst, middle] = [9, 5].map(|priority| rig.ask(&with_priority(priority), 2, 40));
    rig.step();
    let queued = [5, 0].map(|priority| rig.ask(&with_priority(priority), 2, 3));
    (0..3).for_each(|_| _ = rig.step());
    assert_eq!([worst, middle, queued[0], queued[1]].map(|id| rig.tokens(id).len()), [1, 4, 0, 3]);
    rig.settle();
    assert_eq!(rig.token_ids(worst), [1; 40]);
}

#[test]
fn a_priority_beyond_its_keys_class_passes_only_that_keys_requests() {
    let mut rig = Rig::timed(1, 512);
    let other = rig.ask(&claim("other", 1.0), 2, 5);
    rig.step();
    let [plain, pushy] =
        [0, -9].map(|priority| rig.ask(&Claim { priority, ..claim("own", 1.0) }, 2, 5));
    (0..9).for_each(|_| _ = rig.step());
    assert_eq!([other, pushy, plain].map(|id| rig.tokens(id).len()), [5, 5, 0]);
}

#[test]
fn the_worst_priority_does_not_starve() {
    for slots in [1, 64] {
        let mut rig = Rig::timed(slots, 64);
        let began = rig.now;
        let last = rig.ask(&with_priority(9), 300, 5);
        while !rig.is_answered(last) {
            if rig.scheduler.load().requests() < 4 {
                rig.ask(&with_priority(0), 256, 1);
            }
            rig.step();
            assert!(rig.now - began < Duration::from_secs(30));
        }
        assert!(rig.now - began > Duration::from_secs(10));
    }
}

#[test]
fn a_preempted_prompt_is_never_shut_out_by_the_pages_that_its_room_holds() {
    // The earlier prompt could not resume; both fit; the urgent one would gain nothing.
    for (pages, urgent_tokens, next_step) in [(8, 15, 4), (12, 31, 16), (12, 39, 4)] {
        let mut rig = Rig::new(pages, 16);
        let earlier = rig.prefill(vec![2; 20], with_priority(1));
        assert_eq!(rig.step(), 16);
        let urgent = rig.prefill(vec![3; urgent_tokens], with_priority(0));
        assert_eq!(rig.step(), next_step);
        let has_all =
            |updates: &[Update]| matches!(updates, [.., Update::Chunk(last)] if last.is_last);
        let mut finished = BTreeSet::new();
        for _ in 0..2 {
            rig.settle();
            // A room that has all its pages ends, and lets go of them.
            finished.extend(rig.results.extract_if(.., |_, own| has_all(own)).map(|(id, _)| id));
        }
        assert_eq!(finished, [earlier, urgent].into(), "{pages} pages, {urgent_tokens} tokens");
    }
}
