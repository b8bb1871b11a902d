//! Lets a host's prefill and decode workers see whether the others are computing.
//!
//! A busy worker holds a shared lock on its role's file, so one that dies is at once not busy.

use std::{fs::File, io, path::Path, time::Duration};

pub struct Cores {
    own: File,
    others: File,
    /// How long replies pause for each prompt that waits, while the cores are wanted.
    pub gap_per_prompt: Duration,
}

impl Cores {
    pub fn open(folder: &Path, [own, others]: [&str; 2]) -> io::Result<Self> {
        let open =
            |role| File::options().create(true).append(true).read(true).open(folder.join(role));
        std::fs::create_dir_all(folder)?;
        Ok(Self { own: open(own)?, others: open(others)?, gap_per_prompt: Duration::ZERO })
    }

    /// Taking the lock fails while the other role is probing it. The next step tries again.
    pub(crate) fn set_busy(&self, is_busy: bool) {
        let _ = if is_busy { self.own.try_lock_shared().ok() } else { self.own.unlock().ok() };
    }

    pub(crate) fn are_wanted(&self) -> bool {
        let is_held = matches!(self.others.try_lock(), Err(std::fs::TryLockError::WouldBlock));
        let _ = self.others.unlock();
        is_held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_wanted_while_any_worker_of_the_other_role_lives_and_is_busy() {
        let folder = tempfile::tempdir().unwrap();
        let open = |roles| Cores::open(folder.path(), roles).unwrap();
        let prefill = open(["p", "d"]);
        let [first, second] = [["d", "p"]; 2].map(open);
        for decode in &[&first, &second] {
            decode.set_busy(true);
        }
        assert!(prefill.are_wanted() && !first.are_wanted());
        first.set_busy(false);
        assert!(prefill.are_wanted());
        drop(second);
        assert!(!prefill.are_wanted());
    }
}
