//! Finds out whether a suspected worker is at fault, and takes it out of service if it is.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use baton_proto::Diagnosis;
use tokio::sync::Mutex;

use crate::{FLUSH_PATIENCE, Worker, blocking};

/// A test that has passed stands for so many times its own duration. However many checks
/// mismatch, a sound worker thus spends little of its time on being tested.
const REST_FACTOR: u32 = 20;
const STOP_POLL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Doctor {
    /// Locked for the whole of a diagnosis.
    passed: Mutex<Passed>,
    fault: OnceLock<String>,
}

/// Until when each test need not be run again.
#[derive(Default)]
struct Passed {
    weights: Option<Instant>,
    kernels: Option<Instant>,
}

enum Failure {
    Fault(String),
    Doubt(String),
}

impl Doctor {
    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    /// Waits for the diagnosis that is under way, if there is one.
    pub async fn finish(&self) {
        drop(self.passed.lock().await);
    }
}

impl Worker {
    pub(crate) async fn diagnose(&self) -> Diagnosis {
        let mut passed = self.doctor.passed.lock().await;
        if let Some(fault) = self.doctor.fault() {
            return Diagnosis { fault: Some(fault.into()), doubt: None };
        }
        let tests = async {
            unless_passed(&mut passed.weights, self.check_weights()).await?;
            unless_passed(&mut passed.kernels, async { self.test_kernels() }).await
        };
        match tests.await {
            Ok(()) => Diagnosis::default(),
            Err(Failure::Doubt(doubt)) => Diagnosis { fault: None, doubt: Some(doubt) },
            Err(Failure::Fault(fault)) => {
                self.leave_service(&fault).await;
                Diagnosis { fault: Some(fault), doubt: None }
            }
        }
    }

    async fn check_weights(&self) -> Result<(), Failure> {
        match self.engine.check_weights().await {
            Some(found) => found.map_err(Failure::Fault),
            None => Err(Failure::Doubt("its step loop has stopped".into())),
        }
    }

    fn test_kernels(&self) -> Result<(), Failure> {
        if self.settings.compute.skip_self_test {
            return Err(Failure::Doubt("its self-test is turned off".into()));
        }
        match blocking(|| self.engine.test_kernels()) {
            Ok(None) => Ok(()),
            Ok(Some(wrong)) => Err(Failure::Fault(format!("its self-test failed at {wrong}"))),
            Err(error) => Err(Failure::Doubt(format!("its self-test could not be run: {error}"))),
        }
    }

    /// The process exits once its step loop has stopped and this has returned.
    async fn leave_service(&self, fault: &str) {
        tracing::error!(worker = self.local.identity.name, fault, "the worker leaves service");
        self.doctor.fault.get_or_init(|| fault.into());
        self.engine.stop();
        let deadline = Instant::now() + FLUSH_PATIENCE;
        while self.engine.silence().is_some() && Instant::now() < deadline {
            tokio::time::sleep(STOP_POLL).await;
        }
        if !blocking(|| self.engine.clear_caches(FLUSH_PATIENCE)) {
            tracing::error!("the disk cache was not emptied in time; remove this worker's folder");
        }
    }
}

async fn unless_passed(
    until: &mut Option<Instant>,
    test: impl Future<Output = Result<(), Failure>>,
) -> Result<(), Failure> {
    let began = Instant::now();
    if until.is_none_or(|until| began >= until) {
        test.await?;
        *until = Some(Instant::now() + REST_FACTOR * began.elapsed());
    }
    Ok(())
}
