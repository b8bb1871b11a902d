//! A set of tasks that freeze and die together.

use std::{future::poll_fn, pin::pin, sync::Arc, task::ready, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::{AbortHandle, JoinHandle},
    time::{Instant, sleep_until},
};

pub struct Process {
    frozen_until: Arc<Mutex<Instant>>,
    /// `None` once it has crashed.
    tasks: Mutex<Option<Vec<AbortHandle>>>,
}

impl Process {
    pub fn new() -> Self {
        Self { frozen_until: Arc::new(Instant::now().into()), tasks: Mutex::new(Some(Vec::new())) }
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        let frozen_until = self.frozen_until.clone();
        let task = tokio::spawn(async move {
            let mut work = pin!(work);
            let mut thaw = pin!(sleep_until(Instant::now()));
            let unless_frozen = poll_fn(|context| {
                let until = *frozen_until.lock();
                if until > Instant::now() {
                    thaw.as_mut().reset(until);
                    ready!(thaw.as_mut().poll(context));
                }
                work.as_mut().poll(context)
            });
            unless_frozen.await;
        });
        match &mut *self.tasks.lock() {
            Some(tasks) => tasks.push(task.abort_handle()),
            None => task.abort(),
        }
        task
    }

    /// A freeze is never shortened, since the frozen tasks sleep until its end.
    pub fn freeze(&self, time: Duration) {
        let mut until = self.frozen_until.lock();
        *until = (Instant::now() + time).max(*until);
    }

    pub fn crash(&self) {
        for task in self.tasks.lock().take().into_iter().flatten() {
            task.abort();
        }
    }

    pub fn is_alive(&self) -> bool {
        self.tasks.lock().is_some()
    }
}
