//! Which data-parallel rank a request goes to.

use super::*;

struct Ranks {
    group: SchedulerGroup,
    arrivals: u64,
}

impl Ranks {
    /// Two ranks, each with that many pages.
    fn new(pages: usize) -> Self {
        let caches = Vec::from([(); 2].map(|()| KvCache::tiny(pages, 8).0));
        let options = Options::for_one_sequence(1, Target::Cpu { ranks: 1, threads: 1 });
        let policy = Policy::new(&options, None, &caches[0]);
        Self { group: SchedulerGroup::new(caches, &policy), arrivals: 0 }
    }

    fn reply(&mut self, prompt: Vec<u32>, max_tokens: usize) -> RequestId {
        let id = RequestId(self.arrivals);
        self.arrivals += 1;
        let generation = generation(prompt.clone(), max_tokens);
        let goal = Goal::Reply(Reply::new(&generation, None, usize::MAX).into());
        let need = need(&prompt[..prompt.len() - 1], Purpose::Compute);
        let request = Request::new("", prompt, need, goal, None, READER_SPACE, Instant::now());
        self.group.handle(Event::Arrived(id, request.into()), Instant::now());
        id
    }

    /// Runs a step, and gives each rank's tokens in it.
    fn step(&mut self) -> [usize; 2] {
        let now = Instant::now();
        let Some(plans) = self.group.plan(now) else {
            let Some(Action::LoadPrefix(ticket, prefix)) = self.group.poll_action() else {
                return [0; 2];
            };
            self.group.handle(Event::PrefixLoaded(ticket, prefix.load().map(Box::new)), now);
            return self.step();
        };
        let output = |plan: &StepPlan| StepOutput {
            drawn: vec![Ok(Sampled { token: 1, ..Sampled::default() }); plan.batch.logit_rows()],
            // Nothing writes these caches.
            checksums: plan
                .seal
                .iter()
                .map(|range| crc32fast::hash(&vec![0; range.len()]))
                .collect(),
            ..StepOutput::default()
        };
        self.group.commit(plans.iter().map(output).collect(), now);
        while let Some(action) = self.group.poll_action() {
            if let Action::LoadPrefix(ticket, prefix) = action {
                self.group.handle(Event::PrefixLoaded(ticket, prefix.load().map(Box::new)), now);
            }
        }
        [0, 1].map(|rank| plans[rank].batch.tokens())
    }

    fn settle(&mut self) -> [usize; 2] {
        let steps = std::iter::repeat_with(|| self.step()).take_while(|&tokens| tokens != [0; 2]);
        steps.fold([0; 2], |sum, more| [sum[0] + more[0], sum[1] + more[1]])
    }
}

#[test]
fn a_session_returns_to_the_rank_that_has_its_pages() {
    let mut ranks = Ranks::new(50);
    ranks.reply(vec![7; 21], 1);
    ranks.reply(vec![8; 21], 1);
    assert_eq!(ranks.settle(), [21, 21]);
    ranks.reply(vec![8; 23], 1);
    assert_eq!(ranks.settle(), [0, 3]);
    ranks.reply(vec![7; 23], 1);
    assert_eq!(ranks.settle(), [3, 0]);
}

#[test]
fn a_prefix_that_running_requests_share_draws_nobody() {
    let mut ranks = Ranks::new(200);
    ranks.reply(vec![7; 21], 99);
    (0..6).for_each(|_| _ = ranks.step());
    (0..7).for_each(|_| _ = ranks.reply(vec![7; 21], 99));
    (0..9).for_each(|_| _ = ranks.step());
    assert_eq!(ranks.step(), [4, 4]);
}

#[test]
fn a_request_that_waits_moves_to_the_rank_that_comes_free() {
    for ended in [0, 1] {
        let mut ranks = Ranks::new(10);
        let running = [7, 8].map(|token| ranks.reply(vec![token; 25], 14));
        (0..7).for_each(|_| _ = ranks.step());
        ranks.reply(vec![9; 25], 1);
        assert_eq!(ranks.step(), [1, 1]);
        ranks.group.handle(Event::Cancelled(running[ended]), Instant::now());
        assert_eq!(ranks.step()[ended], 25 / PAGE_TOKENS * PAGE_TOKENS);
    }
}
