//! Who a peer is, and whether it still exists.

use std::fs;

use rustix::{io::Errno, process::Pid};

/// One life of one worker.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Identity {
    #[prost(string, tag = 1)]
    pub name: String,
    /// Drawn at start, so that a restarted worker is a new peer.
    #[prost(fixed64, tag = 2)]
    pub incarnation: u64,
    /// The boot and the namespace in which `pid` has a meaning; empty if they are unknown.
    #[prost(string, tag = 3)]
    pub pid_space: String,
    #[prost(uint32, tag = 4)]
    pub pid: u32,
}

impl Identity {
    pub fn of_this_process(name: String) -> Self {
        let pid_space = pid_space().unwrap_or_default();
        Self { name, incarnation: rand::random(), pid_space, pid: std::process::id() }
    }

    /// True only if the process has certainly gone. One that cannot be seen from here has not.
    pub(crate) fn has_exited(&self) -> bool {
        let pid = self.pid.try_into().ok().and_then(Pid::from_raw);
        let Some(pid) = pid.filter(|_| pid_space().as_ref() == Some(&self.pid_space)) else {
            return false;
        };
        rustix::process::test_kill_process(pid) == Err(Errno::SRCH) || is_bare_zombie(self.pid)
    }
}

fn pid_space() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

/// A main thread turns zombie while others may still run, hence the count.
fn is_bare_zombie(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};

    use super::*;

    #[test]
    fn only_a_process_that_is_seen_to_be_dead_has_exited() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_child(&child);
        let peer = Identity { pid: child.id(), ..Identity::of_this_process("cat".into()) };
        kill_process(pid, Signal::STOP).unwrap();
        assert!(!peer.has_exited());

        child.kill().unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        assert!(peer.has_exited(), "its parent has not collected it yet");
        child.wait().unwrap();
        assert!(peer.has_exited());
        assert!(!Identity { pid_space: "another host".into(), ..peer }.has_exited());
    }
}
