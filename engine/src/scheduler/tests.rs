use std::convert::Infallible;

use baton_kernels::Sampled;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{
    AllocationRequest, Finish, Generation, Lookup, Purpose, Sampling, Target, Token, Updates,
};

const QUEUE_TIMEOUT: Duration = Duration::from_secs(600);

/// A scheduler on a virtual clock, whose model always answers 1.
struct Rig {
    scheduler: Scheduler,
    pool: KvCache,
    now: Instant,
    /// Stands for the MTP block.
    guesses: Box<dyn FnMut() -> u32>,
}

impl Rig {
    /// Pages hold 4 tokens.
    fn new(pages: usize, chunk_tokens: usize) -> Self {
        let (pool, _) = KvCache::tiny(pages, 8);
        let options = Options::for_one_sequence(1, Target::Cpu { ranks: 1, threads: 1 });
        let options =
            Options { chunk_tokens, max_running: 8, queue_timeout: QUEUE_TIMEOUT, ..options };
        let scheduler = Scheduler::new(pool.clone(), &options);
        Self { scheduler, pool, now: Instant::now(), guesses: Box::new(|| 1) }
    }

    /// A prompt that shares nothing with any other.
    fn reply(&mut self, prompt: usize, max_tokens: usize) -> Updates<Token> {
        self.reply_to(vec![self.scheduler.arrivals as u32 + 2; prompt], max_tokens)
    }

    fn reply_to(&mut self, prompt: Vec<u32>, max_tokens: usize) -> Updates<Token> {
        let (end, sampling, cache_salt) =
            (prompt.len() + max_tokens, Sampling::default(), String::new());
        let generation = Generation {
            prompt,
            generated: vec![],
            cache_salt,
            max_tokens,
            stop_tokens: vec![],
            sampling,
        };
        let history = need(&generation.history(), Purpose::Compute);
        let (sequence, updates) = Sequence::reply(generation, history, end, self.now);
        self.scheduler.submit(Job::Run(sequence.into()));
        updates
    }

    /// Runs a step, once all prefixes have been brought, and counts its tokens.
    fn step(&mut self) -> usize {
        let mut step = Step::default();
        let sampled = |token| Ok(Sampled { token, logprob: None, top: vec![] });
        let Ok(()) = self.scheduler.plan(self.now, &mut step, |_, draws| {
            Ok::<_, Infallible>(draws.iter().map(|_| sampled((self.guesses)())).collect())
        });
        self.scheduler.commit(&step, vec![sampled(1); step.draws.len()], self.now);
        let recalled = step
            .recalls
            .drain(..)
            .map(|(ticket, claim)| self.scheduler.recalled(ticket, claim.load()));
        if recalled.count() > 0 && step.batch.tokens() == 0 {
            self.step()
        } else {
            step.batch.tokens()
        }
    }

    /// Runs until nothing can, and gives the size of each step.
    fn settle(&mut self) -> Vec<usize> {
        (0..10_000).map(|_| self.step()).take_while(|&tokens| tokens > 0).collect()
    }
}

fn need(tokens: &[u32], purpose: Purpose) -> AllocationRequest {
    let root = baton_prefix::Key([0; 32]);
    AllocationRequest { root, keys: root.chain(tokens, 4).into(), tokens: tokens.len(), purpose }
}

fn drain<T>(updates: &mut Updates<T>) -> Vec<Result<T, RequestError>> {
    std::iter::from_fn(|| updates.try_recv().ok()).collect()
}

#[test]
fn a_long_prompt_goes_in_chunks_while_replies_continue() {
    let mut rig = Rig::new(100, 8);
    let _short = rig.reply(2, 5);
    assert_eq!(rig.step(), 2);
    let _long = rig.reply(20, 1);
    assert_eq!(rig.settle(), [9, 9, 5, 1]);
}

#[test]
fn a_short_prompt_passes_a_long_one_which_keeps_half_of_each_chunk() {
    let mut rig = Rig::new(100, 8);
    let [mut long, mut short] = [rig.reply(33, 1), rig.reply(8, 1)];
    let finished = [(); 6].map(|()| (rig.step(), drain(&mut long).len(), drain(&mut short).len()));
    assert_eq!(finished, [(8, 0, 0), (8, 0, 1), (8, 0, 0), (8, 0, 0), (8, 0, 0), (1, 1, 0)]);
}

#[test]
fn drafts_stop_at_a_page_s_end_and_a_wrong_one_is_fed_again() {
    let mut rig = Rig::new(100, 8);
    rig.scheduler.speculation = Some(Speculation::Ngram);
    let mut reply = rig.reply_to(vec![5, 6, 1, 1, 9, 0, 5, 6], 12);
    // The first draft is 1, 9, 0, of which only the 1 is right. Three tokens then go in again.
    assert_eq!(rig.settle(), [4, 4, 4, 3, 1, 4, 3]);
    assert!(drain(&mut reply).into_iter().map(|t| t.unwrap().sampled.token).eq([1; 12]));
}

#[test]
fn a_block_saves_steps_as_often_as_it_is_right_and_is_seldom_asked_if_it_is_wrong() {
    let [never, half, mostly, always] = [0.0, 0.5, 0.9, 1.0].map(|share| {
        let (mut rig, mut random) = (Rig::new(100, 8), rand_chacha::ChaCha8Rng::seed_from_u64(1));
        rig.scheduler.speculation = Some(Speculation::Mtp);
        rig.guesses = Box::new(move || random.random_bool(share).into());
        let (mut reply, steps) = (rig.reply(1, 240), rig.settle());
        assert!(drain(&mut reply).into_iter().map(|t| t.unwrap().sampled.token).eq([1; 240]));
        (steps.len(), steps.iter().sum::<usize>() - 240)
    });
    // Each is the steps taken, and the tokens fed in vain.
    assert_eq!([never.0, always.0, always.1], [240, 120, 0]);
    assert!(never.1 <= 20 && half.0 < 215 && mostly.0 < 145, "{never:?} {half:?} {mostly:?}");
}

#[test]
fn pages_are_taken_as_a_reply_grows() {
    let mut rig = Rig::new(100, 8);
    let _reply = rig.reply(3, 300);
    let in_use = [(); 7].map(|()| (rig.step(), rig.pool.usage().in_use).1);
    assert_eq!(in_use, [1, 1, 2, 2, 2, 2, 3]);
}

#[test]
fn replies_that_cannot_fit_together_all_finish() {
    let mut rig = Rig::new(8, 8);
    let replies = [(); 4].map(|()| rig.reply(2, 30));
    let computed: usize = rig.settle().iter().sum();
    assert!(computed > 4 * 31, "nothing was preempted");
    for mut reply in replies {
        let finishes: Vec<_> = drain(&mut reply).into_iter().map(|t| t.unwrap().finish).collect();
        assert_eq!((finishes.len(), finishes[29]), (30, Some(Finish::Length)));
    }
    assert_eq!(rig.pool.usage().in_use, 0);
}

#[test]
fn hanging_up_frees_a_job_by_the_next_step() {
    let mut rig = Rig::new(10, 4);
    let jobs = [rig.reply(40, 1), rig.reply(40, 1)];
    assert_eq!(rig.step(), 4);
    drop(jobs);
    assert_eq!((rig.step(), rig.pool.usage().in_use, rig.scheduler.waiting()), (0, 0, 0));
}

#[test]
fn a_slow_reader_yields_its_pages_and_loses_no_token() {
    let mut rig = Rig::new(80, 512);
    let mut slow = rig.reply(1, 300);
    rig.settle();
    let mut quick = rig.reply(1, 200);
    rig.settle();
    assert_eq!(drain(&mut quick).len(), 200);
    let first = drain(&mut slow).len();
    rig.settle();
    assert_eq!((first, drain(&mut slow).len()), (255, 45));
}

#[test]
fn every_wait_ends_in_an_error() {
    let mut rig = Rig::new(80, 512);
    let mut unread = rig.reply(1, 300);
    rig.settle();
    let _room = rig.pool.reserve(4).unwrap();
    let mut queued = rig.reply(319, 1);
    rig.now += 2 * QUEUE_TIMEOUT;
    rig.step();
    assert_eq!(drain(&mut unread).pop(), Some(Err(RequestError::Unread(UNREAD_TIMEOUT))));
    assert_eq!(drain(&mut queued), [Err(RequestError::QueueTimeout(QUEUE_TIMEOUT))]);
    assert_eq!(rig.pool.usage().in_use, 1);
}

#[test]
fn a_prefill_hands_over_exactly_the_parts_that_a_reservation_expects_cached_or_not() {
    for tokens in [1, 7, 8, 9].map(|count| vec![0; count]) {
        let (mut rig, (receiver, _)) = (Rig::new(10, 3), KvCache::tiny(10, 1));
        let wanted = receiver.allocate(&need(&tokens, Purpose::Receive), 0, Lookup::Device);
        let wanted = wanted.ok().and_then(PrefixMatch::load).unwrap().extents();
        for reused in [0, tokens.len() / 4 * 4] {
            let (sequence, mut chunks) =
                Sequence::pages(tokens.clone(), need(&tokens, Purpose::Compute), 0, rig.now);
            rig.scheduler.submit(Job::Run(sequence.into()));
            assert_eq!(rig.settle().iter().sum::<usize>(), tokens.len() - reused);
            let sealed =
                Vec::from_iter(drain(&mut chunks).into_iter().flat_map(|c| c.unwrap().sealed));
            let sent =
                sealed.iter().flat_map(|sealed| sealed.parts()).map(|(e, _)| (e.pool, e.page));
            assert!(sent.eq(wanted.iter().map(|extent| (extent.pool, extent.page))));
        }
    }
}

#[test]
fn prompts_that_arrive_together_compute_what_they_share_once() {
    let mut rig = Rig::new(200, 50);
    let replies = [5, 6, 7].map(|own| rig.reply_to([vec![0; 102], vec![own; 20]].concat(), 1));
    assert_eq!(rig.settle().iter().sum::<usize>(), 122 + 2 * 22);
    assert_eq!(
        replies.map(|mut reply| drain(&mut reply)[0].clone().unwrap().reused_tokens),
        [0, 100, 100]
    );
}

#[test]
fn a_next_turn_resumes_in_the_reply_and_a_fork_gets_a_snapshot_for_those_after_it() {
    let mut rig = Rig::new(200, 50);
    let mut computed = |parts: &[(u32, usize)], max_tokens| {
        let _reply = rig.reply_to(
            parts.iter().flat_map(|&(token, count)| vec![token; count]).collect(),
            max_tokens,
        );
        rig.settle().iter().sum::<usize>()
    };
    assert_eq!(computed(&[(0, 30)], 11), 40);
    assert_eq!(computed(&[(0, 30), (1, 11), (5, 6)], 1), 7);
    assert_eq!(computed(&[(0, 30), (6, 6)], 1), 8);
    assert_eq!(computed(&[(0, 13), (7, 10)], 1), 23);
    assert_eq!(computed(&[(0, 13), (8, 10)], 1), 11);
}
