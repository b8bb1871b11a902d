//! `baton soak`: many agents at once against any OpenAI-compatible server, and then a few alone.

mod recall;
mod reply;
mod report;
mod session;

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};
use reply::Reply;
use report::Tally;
use serde_json::json;
use session::Session;

use crate::{Failure, printable, remote::Remote};

/// A session whose request has failed waits this long, so that a server that is down is not
/// flooded.
const AFTER_ERROR: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    remote: Remote,
    /// The model's name [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// Conversations at once
    #[arg(long, value_name = "N", default_value_t = 80, value_parser = value_parser!(u16).range(1..=4096))]
    sessions: u16,
    /// The turns of a conversation
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = value_parser!(u16).range(1..))]
    turns: u16,
    /// Begin new conversations for this long. With 0, each session has one
    #[arg(long, value_name = "N", default_value_t = 0)]
    seconds: u32,
    /// The words of filler by which each turn grows
    #[arg(long, value_name = "N", default_value_t = 150)]
    words: u16,
    /// The most tokens in each reply
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// How many turns are asked again, alone, at the end
    #[arg(long, value_name = "N", default_value_t = 50)]
    replays: u16,
    /// Fail unless this share of facts is recalled, at every length and depth that is asked for
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = baton_service::up_to(1.0))]
    min_recall: f64,
    /// Require the same logprobs too, which only a batch-invariant server gives
    #[arg(long)]
    logprobs: bool,
    /// Declare no tools, for a model that has none
    #[arg(long)]
    no_tools: bool,
    /// Send no cache_salt with a replay, for a server that refuses it. The replay may then be
    /// cached
    #[arg(long)]
    no_salt: bool,
    /// Gives the same conversations again [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// Write the report there as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(mut arguments: Arguments) -> Result<ExitCode, Failure> {
    if arguments.model.is_none() {
        let listed =
            arguments.remote.get("/v1/models")?["data"][0]["id"].as_str().map(String::from);
        arguments.model = Some(listed.ok_or("the server lists no model; name one with --model")?);
    }
    let unwritable = |path: &PathBuf, error| format!("cannot write {}: {error}", path.display());
    // A report that cannot be written is found out now, rather than when the run is over.
    let file = arguments
        .report
        .as_ref()
        .map(|path| fs::File::create(path).map_err(|error| unwritable(path, error)))
        .transpose()?;
    let seed = arguments.seed.unwrap_or_else(rand::random);
    let tally = Mutex::new(Tally::new(arguments.replays.into(), seed));
    let began = Instant::now();
    arguments.load(seed, &tally, began)?;
    let mut tally = tally.into_inner();
    let seconds = began.elapsed().as_secs_f64();

    let sample = tally.take_sample();
    let bar = bar("alone", sample.len() as u64);
    for (mut request, first) in bar.wrap_iter(sample.into_iter()) {
        if !arguments.no_salt {
            request["cache_salt"] = format!("{:032x}", rand::random::<u128>()).into();
        }
        tally.note_replay(&first, Reply::ask(&arguments.remote, &request));
    }
    bar.finish_and_clear();

    let run = json!({"url": arguments.remote.root(), "model": arguments.model, "sessions": arguments.sessions, "seed": seed, "seconds": seconds});
    let report = tally.report(run, arguments.min_recall);
    file.map(|file| serde_json::to_writer_pretty(file, &report)).transpose()?;
    writeln!(
        io::stdout(),
        "{}",
        if arguments.json { report.to_string() } else { printable(&report::prose(&report)) }
    )?;
    Ok(if report["passed"] == true { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn bar(stage: &'static str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:30}] {pos}/{len} {elapsed} {msg}");
    ProgressBar::new(length)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_prefix(stage)
}

impl Arguments {
    fn load(&self, seed: u32, tally: &Mutex<Tally>, began: Instant) -> io::Result<()> {
        let duration = Duration::from_secs(self.seconds.into());
        let turns = u64::from(self.sessions) * u64::from(self.turns);
        let bar = bar("under load", if self.seconds > 0 { self.seconds.into() } else { turns });
        let is_over = || self.seconds > 0 && began.elapsed() >= duration;
        let converse = |number: u16| {
            let mut random = StdRng::seed_from_u64(u64::from(seed) << 16 | u64::from(number));
            loop {
                let mut session = Session::new(self, seed, random.random());
                for _ in (0..self.turns).take_while(|_| !is_over()) {
                    let (request, fact) = session.next_request();
                    let reply = Reply::ask(&self.remote, &request);
                    session.add_reply(reply.as_ref().ok());
                    let failed = reply.is_err();
                    let (done, faults) = tally.lock().note(request, fact, reply);
                    bar.set_position(if self.seconds > 0 {
                        began.elapsed().as_secs()
                    } else {
                        done
                    });
                    bar.set_message(format!("{done} turns, {faults} bad"));
                    thread::sleep(if failed { AFTER_ERROR } else { Duration::ZERO });
                }
                if self.seconds == 0 || is_over() {
                    return;
                }
            }
        };
        thread::scope(|scope| {
            (0..self.sessions).try_for_each(|number| {
                thread::Builder::new().spawn_scoped(scope, move || converse(number)).map(drop)
            })
        })?;
        bar.finish_and_clear();
        Ok(())
    }
}
