use super::*;
use crate::{Finish, Generation, Sampling, Token, Updates};

const QUEUE_TIMEOUT: Duration = Duration::from_secs(600);

/// A scheduler on a virtual clock, whose model always answers 1.
struct Rig {
    scheduler: Scheduler,
    pool: PagePool,
    now: Instant,
}

impl Rig {
    /// Pages hold 4 tokens.
    fn new(pages: usize, chunk_tokens: usize) -> Self {
        let (pool, _) = PagePool::tiny(pages, 8);
        let scheduler = Scheduler::new(pool.clone(), chunk_tokens, QUEUE_TIMEOUT);
        Self { scheduler, pool, now: Instant::now() }
    }

    fn reply(&mut self, prompt: usize, max_tokens: usize) -> Updates<Token> {
        let generation = Generation {
            prompt: vec![0; prompt],
            generated: vec![],
            max_tokens,
            stop_tokens: vec![],
            sampling: Sampling::default(),
        };
        let (sequence, updates) = Sequence::reply(generation, prompt + max_tokens, None, self.now);
        self.scheduler.submit(Job::Run(sequence));
        updates
    }

    /// Runs a step and counts its tokens.
    fn step(&mut self) -> usize {
        let mut step = Step::default();
        self.scheduler.plan(self.now, &mut step);
        let one = Ok(Sampled { token: 1, logprob: None, top: vec![] });
        self.scheduler.commit(&step, vec![one; step.draws.len()], self.now);
        step.batch.tokens()
    }

    /// Runs until nothing can, and gives the size of each step.
    fn settle(&mut self) -> Vec<usize> {
        (0..10_000).map(|_| self.step()).take_while(|&tokens| tokens > 0).collect()
    }
}

fn drain<T>(updates: &mut Updates<T>) -> Vec<Result<T, JobError>> {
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
    assert_eq!(rig.pool.usage().free, 8);
}

#[test]
fn hanging_up_frees_a_job_by_the_next_step() {
    let mut rig = Rig::new(10, 4);
    let jobs = [rig.reply(40, 1), rig.reply(40, 1)];
    assert_eq!(rig.step(), 4);
    drop(jobs);
    assert_eq!((rig.step(), rig.pool.usage().free, rig.scheduler.waiting()), (0, 10, 0));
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
    let _room = rig.pool.reserve(4, 0).unwrap();
    let mut queued = rig.reply(319, 1);
    rig.now += 2 * QUEUE_TIMEOUT;
    rig.step();
    assert_eq!(drain(&mut unread).pop(), Some(Err(JobError::Unread(UNREAD_TIMEOUT))));
    assert_eq!(drain(&mut queued), [Err(JobError::QueueTimeout(QUEUE_TIMEOUT))]);
    assert_eq!(rig.pool.usage().in_use, 1);
}

#[test]
fn a_prefill_hands_over_exactly_the_parts_that_a_reservation_expects() {
    for tokens in [1, 7, 8, 9] {
        let mut rig = Rig::new(10, 3);
        let (sequence, mut chunks) = Sequence::pages(vec![0; tokens], rig.now);
        rig.scheduler.submit(Job::Run(sequence));
        rig.settle();
        let sealed: Vec<_> =
            drain(&mut chunks).into_iter().flat_map(|c| c.unwrap().sealed).collect();
        assert_eq!(rig.pool.usage().in_use, tokens.div_ceil(4));

        let sent = sealed.iter().flat_map(|sealed| sealed.parts()).map(|(e, _)| (e.pool, e.page));
        let wanted = rig.pool.reserve(tokens, 0).unwrap().extents();
        assert!(sent.eq(wanted.iter().map(|extent| (extent.pool, extent.page))));
    }
}
