use std::{collections::BTreeMap, net::TcpListener, ops::Deref, path::Path};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Client, Failpoint, Process, eventually, program, signal};

/// Daemons that the test starts and stops one by one. Nothing restarts them.
///
/// A daemon's name is its role, or its role, a dash and anything.
pub struct Fleet {
    client: Client,
    running: BTreeMap<String, Process>,
    addresses: BTreeMap<String, String>,
    flags: String,
    state: TempDir,
}

impl Fleet {
    /// Gives each worker a port, and starts only the router.
    pub fn plan(model: &str, workers: &[&str], flags: &str) -> Self {
        let client = Client { url: String::new(), key: None };
        let running = Default::default();
        let addresses = Default::default();
        let flags = format!("--model={model} --poison-pages=true {flags}");
        let mut fleet =
            Self { client, running, addresses, flags, state: tempfile::tempdir().unwrap() };
        fleet.addresses.extend(
            workers.iter().chain(&["router"]).map(|&name| (name.into(), unshared_address())),
        );
        fleet.client.url = format!("http://{}", fleet.addresses["router"]);
        fleet.restart_router("");
        fleet
    }

    pub fn restart_router(&mut self, flags: &str) {
        self.running.remove("router");
        let workers = self.addresses.iter().filter(|(name, _)| *name != "router");
        let named: String = workers
            .map(|(name, address)| format!("--{}-workers={address} ", role_of(name)))
            .collect();
        self.start("router", &(named + flags), &[]);
    }

    pub fn start(&mut self, name: &str, flags: &str, variables: &[(&str, &str)]) {
        let (host, port) = self.addresses[name].split_once(':').unwrap();
        let mut command = program(&format!("baton-{}", role_of(name)));
        command.args(self.flags.split_whitespace().chain(flags.split_whitespace()));
        command.args(["--host", host, "--port", port, "--worker-id", name]);
        command
            .arg("--state-dir")
            .arg(self.state.path().join(name))
            .envs(variables.iter().copied());
        let mut process = Process::start(&mut command);
        process.announcement("listening on ");
        self.running.insert(name.into(), process);
    }

    pub fn wait_until(&self, worker: &str, state: &str) {
        eventually(&format!("{worker} is {state}"), || self.listing(worker)["state"] == state);
    }

    pub fn listing(&self, worker: &str) -> serde_json::Value {
        self.workers()
            .into_iter()
            .find(|listed| listed["address"] == *self.addresses[worker])
            .unwrap()
    }

    pub fn signal(&self, name: &str, with: Signal) {
        signal(self.running[name].pid(), with);
    }

    /// Lets `worker` compute so many more tokens, and then pauses it.
    pub fn pause_after(&self, worker: &str, tokens: usize) -> Failpoint {
        Failpoint::arm(self, &self.states().join(worker), worker, tokens)
    }

    pub fn kill(&mut self, name: &str) {
        self.running.remove(name).unwrap().stop(Signal::KILL);
    }

    /// Waits for it to exit.
    pub fn terminate(&mut self, name: &str) -> std::process::ExitStatus {
        self.running.remove(name).unwrap().stop(Signal::TERM)
    }

    /// Gives a port to a worker that the router has not been told of.
    pub fn plan_another(&mut self, name: &str) -> String {
        self.addresses.entry(name.into()).insert_entry(unshared_address()).get().clone()
    }

    pub fn log(&self, name: &str) -> String {
        self.running[name].log()
    }

    /// Each daemon has a state folder of its own in it, as if it had a host of its own.
    pub fn states(&self) -> &Path {
        self.state.path()
    }
}

impl Deref for Fleet {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

fn role_of(name: &str) -> &str {
    name.split('-').next().unwrap()
}

/// A free port on a loopback address of its own, which no other test can take in the meantime.
fn unshared_address() -> String {
    let [a, b, c] = rand::random::<[u8; 3]>().map(|byte| 1 + byte % 250);
    TcpListener::bind(format!("127.{a}.{b}.{c}:0")).unwrap().local_addr().unwrap().to_string()
}
