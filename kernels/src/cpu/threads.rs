//! A fork-join pool for regions of a few microseconds.
//!
//! A decode step has hundreds of them, too many to pay for a wake-up each, so helpers spin between
//! regions and park only when the work stops. Tasks are claimed, never assigned: a helper that the
//! system has descheduled delays nobody unless it is in the middle of one.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::scratch::Scratch;
use crate::BackendError;

const PARK_AFTER: Duration = Duration::from_micros(500);
const LOOK_AROUND_EVERY: Duration = Duration::from_millis(1);
/// In a row-by-row operation, fewer values than this are not worth a task of their own.
const VALUES_PER_TASK: usize = 8192;

struct Region<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize, &mut Scratch) + Sync),
}

#[derive(Default)]
struct Shared {
    /// How many threads may work now.
    threads: AtomicUsize,
    region: AtomicPtr<Region<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    stop: AtomicBool,
}

pub struct Threads {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    scratch: Scratch,
    /// Whether another process wants the cores, and when that was last asked.
    neighbour: Option<(Box<dyn Fn() -> bool + Send>, Instant)>,
}

impl Threads {
    /// A pool of `threads`, of which the caller of [`run`](Self::run) is one.
    pub fn new(threads: usize) -> Result<Self, BackendError> {
        let shared = Arc::new(Shared { threads: threads.max(1).into(), ..Shared::default() });
        let mut pool =
            Self { shared, helpers: Vec::new(), scratch: Scratch::default(), neighbour: None };
        for number in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("compute-{number}"));
            pool.helpers
                .push(builder.spawn(move || shared.help(number)).map_err(BackendError::Thread)?);
        }
        Ok(pool)
    }

    /// How many threads may work now.
    pub fn count(&self) -> usize {
        self.shared.threads.load(Ordering::Relaxed)
    }

    pub fn share_cores(&mut self, are_wanted: Box<dyn Fn() -> bool + Send>) {
        self.neighbour = Some((are_wanted, Instant::now()));
    }

    fn helpers_allowed(&mut self) -> usize {
        if let Some((are_wanted, asked)) = &mut self.neighbour
            && asked.elapsed() > LOOK_AROUND_EVERY
        {
            let threads = (1 + self.helpers.len()) >> u8::from(are_wanted());
            self.shared.threads.store(threads.max(1), Ordering::Relaxed);
            *asked = Instant::now();
        }
        self.count() - 1
    }

    /// Runs each of `0..tasks` exactly once, and returns when all have finished.
    pub fn run(&mut self, tasks: usize, run: impl Fn(usize, &mut Scratch) + Sync) {
        let helpers = if tasks < 2 { 0 } else { self.helpers_allowed().min(tasks - 1) };
        if helpers == 0 {
            return (0..tasks).for_each(|task| run(task, &mut self.scratch));
        }
        let region = Region { tasks, run: &run };
        let _guard = AbortOnPanic;
        self.shared.region.store((&raw const region).cast_mut().cast(), Ordering::Relaxed);
        self.shared.unfinished.store(tasks, Ordering::Relaxed);
        self.shared.unclaimed.store(tasks, Ordering::Release);
        self.helpers[..helpers].iter().for_each(|helper| helper.thread().unpark());
        self.shared.work(&mut self.scratch);
        while !spin_until(|| self.shared.unfinished.load(Ordering::Acquire) == 0) {}
    }

    /// Runs once for each `width`-long row of `values`, with its number.
    pub fn for_rows<T: Send>(
        &mut self,
        values: &mut [T],
        width: usize,
        run: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        self.for_chunks(values, width, VALUES_PER_TASK.div_ceil(width), run);
    }

    /// Runs once for each of `items`, each of which is worth a task of its own.
    pub fn for_each<T: Send>(
        &mut self,
        items: &mut [T],
        run: impl Fn(usize, &mut T, &mut Scratch) + Sync,
    ) {
        self.for_chunks(items, 1, 1, |index, item, scratch| run(index, &mut item[0], scratch));
    }

    /// As [`for_rows`](Self::for_rows), with a chosen number of rows to a task.
    pub fn for_chunks<T: Send>(
        &mut self,
        values: &mut [T],
        width: usize,
        rows_per_task: usize,
        run: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let rows = values.len() / width;
        let values = DisjointSlice::new(values);
        self.run(rows.div_ceil(rows_per_task), |task, scratch| {
            for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
                // SAFETY: each row belongs to one task, and each task runs once.
                run(row, unsafe { values.claim(row * width..(row + 1) * width) }, scratch);
            }
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            // A helper that panics has already aborted the process.
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn help(&self, number: usize) {
        let _guard = AbortOnPanic;
        let mut scratch = Scratch::default();
        while !self.stop.load(Ordering::Acquire) {
            let may_work = number < self.threads.load(Ordering::Relaxed);
            if may_work && spin_until(|| self.unclaimed.load(Ordering::Relaxed) > 0) {
                self.work(&mut scratch);
            } else {
                thread::park();
            }
        }
    }

    /// Claims long runs of tasks first, for locality, and single ones last, to balance the load.
    fn work(&self, scratch: &mut Scratch) {
        let threads = self.threads.load(Ordering::Relaxed);
        let share = |left: usize| left.div_ceil(2 * threads);
        let claim = |left| (left > 0).then(|| left - share(left));
        let mut finished = 0;
        while let Ok(left) = self.unclaimed.fetch_update(Ordering::AcqRel, Ordering::Relaxed, claim)
        {
            // SAFETY: the claim is of the region published last, and `run` keeps that region alive
            // until these tasks are counted as finished below.
            let region = unsafe { &*self.region.load(Ordering::Relaxed) };
            (region.tasks - left..).take(share(left)).for_each(|task| (region.run)(task, scratch));
            finished += share(left);
        }
        self.unfinished.fetch_sub(finished, Ordering::Release);
    }
}

/// Waits a short while for `ready`, letting any other runnable thread have the core meanwhile.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PARK_AFTER {
            return false;
        }
        thread::yield_now();
    }
}

/// Unwinding would free a region under the threads that still run it, or leave them waiting for
/// ever.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}

/// A slice that several tasks write, each in places of its own.
#[derive(Clone, Copy)]
pub struct DisjointSlice<'a, T> {
    start: *mut T,
    len: usize,
    _borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands out disjoint `&mut [T]`, which is sending `T`.
unsafe impl<T: Send> Sync for DisjointSlice<'_, T> {}

impl<'a, T> DisjointSlice<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), _borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No other claim that overlaps `range` may be in use at the same time.
    #[inline(always)]
    pub unsafe fn claim(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_of_the_threads_rest_while_their_cores_are_wanted() {
        let mut threads = Threads::new(4).unwrap();
        let wanted = Arc::new(AtomicBool::default());
        let seen = wanted.clone();
        threads.share_cores(Box::new(move || seen.load(Ordering::Relaxed)));
        let helpers = [true, false].map(|is_wanted| {
            wanted.store(is_wanted, Ordering::Relaxed);
            thread::sleep(2 * LOOK_AROUND_EVERY);
            let mut counts = [0; 50];
            threads.for_each(&mut counts, |_, count, _| *count += 1);
            assert_eq!(counts, [1; 50]);
            threads.helpers_allowed()
        });
        assert_eq!(helpers, [1, 3]);
    }

    #[test]
    fn every_task_runs_once_in_every_region() {
        let mut threads = Threads::new(4).unwrap();
        let mut counts = [0; 50];
        for region in 0..2000 {
            threads.for_each(&mut counts[..=region % 50], |_, count, _| *count += 1);
        }
        assert_eq!(counts, std::array::from_fn(|task| 40 * (50 - task)));
    }
}
