//! `baton replay`.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use baton_records::{
    Capture, ChoiceRecord, DRY_RUN, Drawn, Order, Replay, ReplayEvent, RequestRecord, hash,
};
use serde::Deserialize;

use crate::{Failure, printable, remote::Remote};

#[derive(clap::Args)]
pub struct Arguments {
    /// Any id that the request's client saw
    id: String,
    /// The router's state folder
    #[arg(long, env = "BATON_STATE_DIR", value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// The request's JSON body, for a reply that was not captured
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    #[command(flatten)]
    remote: Remote,
    /// The router's key for administrators [default: --api-key]
    #[arg(long, env = "BATON_ADMIN_KEY", hide_env_values = true, value_name = "KEY")]
    admin_key: Option<String>,
}

/// The worst of all choices counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Finding {
    Same,
    Unknown,
    Different,
}

/// The tokens of one pass, and who computed them.
#[derive(Default)]
struct Pass {
    reply: Vec<Drawn>,
    workers: BTreeSet<String>,
    fingerprints: BTreeSet<String>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let id = &arguments.id;
    let state_dir = arguments.state_dir();
    let records = RequestRecord::find(&state_dir, id)?;
    if records.is_empty() {
        return Err(format!("no request in {} has the id {id:?}", state_dir.display()).into());
    }
    let mut worst = None;
    for record in &records {
        let given = record.completion_tokens > 0;
        let orders = given.then(|| arguments.orders(record)).transpose()?.flatten();
        for choice in record.choices.iter().filter(|choice| choice.completion_tokens > 0) {
            let compared = arguments.compare(record, choice, orders.as_deref());
            let (finding, why) = compared.unwrap_or_else(|why| (Finding::Unknown, why.to_string()));
            let line = format!("{} choice {}: {why}", record.time, choice.index);
            writeln!(io::stdout(), "{}", printable(&line))?;
            worst = worst.max(Some(finding));
        }
    }
    let (verdict, code) =
        match worst.ok_or("the request got no token, so there is nothing to compare")? {
            Finding::Same => ("identical", 0),
            Finding::Different => ("differs", 1),
            Finding::Unknown => ("cannot tell", 2),
        };
    writeln!(io::stdout(), "{verdict}")?;
    Ok(code.into())
}

impl Arguments {
    fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(baton_service::default_state_dir)
    }

    /// What the router makes of `--body`.
    fn orders(&self, record: &RequestRecord) -> Result<Option<Vec<Order>>, Failure> {
        let Some(path) = &self.body else { return Ok(None) };
        let body =
            fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        if !record.route.starts_with("/v1/") {
            return Err(format!(
                "the log has the route {:?}, which gives no replies",
                record.route
            )
            .into());
        }
        Ok(Some(self.remote.post(&record.route, &body, &[DRY_RUN])?))
    }

    fn compare(
        &self,
        record: &RequestRecord,
        choice: &ChoiceRecord,
        orders: Option<&[Order]>,
    ) -> Result<(Finding, String), Failure> {
        let capture = Capture::read(&self.state_dir(), record, choice);
        let (order, captured) = match (orders, capture) {
            (Some(orders), capture) => {
                (order_of(choice, orders)?, capture.ok().flatten().map(|own| own.reply))
            }
            (None, capture) => {
                let missing = "it has no capture; give the request's body with --body FILE";
                let Capture { order, reply } = capture?.ok_or(missing)?;
                (order, Some(reply))
            }
        };
        let replay = replay_of(choice, order);
        let again = self.pass(&replay)?;
        let workers = Vec::from_iter(again.workers.iter().cloned()).join(" and ");
        let logged = record.system_fingerprint.as_deref().unwrap_or("none");
        if let Some(other) = again.fingerprints.iter().find(|own| *own != logged) {
            return Err(format!(
                "it was computed under {logged}, and {workers} has {other}: other weights, kernels \
                 or settings"
            )
            .into());
        }
        if let Some(difference) = difference(choice, captured.as_deref(), &again.reply) {
            return Ok((Finding::Different, format!("on {workers}, {difference}")));
        }
        if choice.logits_hash.is_none() {
            return Err("its tokens are the same, but its worker gave no logits to compare".into());
        }
        let same = format!("{workers} computes the same {} tokens and logits", again.reply.len());
        match choice.authors().iter().any(|author| again.workers.contains(author)) {
            true => self.second_opinion(choice, replay, &again, &same),
            false => Ok((Finding::Same, same)),
        }
    }

    /// A faulty worker agrees with itself, so any other is asked for a teacher-forced pass.
    fn second_opinion(
        &self,
        choice: &ChoiceRecord,
        replay: Replay,
        again: &Pass,
        same: &str,
    ) -> Result<(Finding, String), Failure> {
        let avoid = choice.authors().into_iter().chain(again.workers.iter().cloned()).collect();
        let replay = Replay { avoid, forced: Some(Drawn::tokens(&again.reply)), ..replay };
        let forced = self.pass(&replay)?;
        let other = forced.workers.first().filter(|_| forced.fingerprints == again.fingerprints);
        let first = Drawn::first_unconfirmed(&again.reply, &forced.reply, &replay.order.rules);
        Ok(match (other, first) {
            (None, _) => (Finding::Same, format!("{same}; there is no other worker to ask")),
            (Some(other), None) => (Finding::Same, format!("{same}, and so does {other}")),
            (Some(other), Some(at)) => (
                Finding::Different,
                format!("on {other}, {}", at_token(at, &again.reply, &forced.reply)),
            ),
        })
    }

    fn pass(&self, replay: &Replay) -> Result<Pass, Failure> {
        let mut pass = Pass::default();
        self.remote.with_key(self.admin_key.as_deref()).stream("/replay", replay, |event| {
            let ReplayEvent { drawn, worker, system_fingerprint } =
                ReplayEvent::deserialize(event)?;
            pass.reply.push(drawn);
            pass.workers.insert(worker);
            pass.fingerprints.insert(system_fingerprint);
            Ok(())
        })?;
        Ok(pass)
    }
}

/// The order of `choice` among those of a body, which must be the request's own.
fn order_of(choice: &ChoiceRecord, orders: &[Order]) -> Result<Order, Failure> {
    let order = orders.get(choice.index).ok_or("--body asks for fewer choices than the request")?;
    if hash(&order.prompt) != choice.prompt_hash {
        return Err("--body gives another prompt than the one in the log".into());
    }
    if order.rules.hash() != choice.rules_hash {
        return Err("--body gives other sampling, end tokens or grammar than the log has".into());
    }
    Ok(Order { seed: choice.seed, ..order.clone() })
}

fn replay_of(choice: &ChoiceRecord, mut order: Order) -> Replay {
    order.rules.grammar = order.rules.grammar(choice.is_grammar_loosened);
    order.rules.loose_grammar = None;
    let prefill = choice.workers.iter().filter_map(|leg| leg.prefill.clone());
    Replay {
        order,
        max_tokens: choice.completion_tokens,
        interjection: choice.interjection.clone(),
        avoid: choice.authors().into_iter().chain(prefill).collect(),
        forced: None,
    }
}

fn difference(
    choice: &ChoiceRecord,
    captured: Option<&[Drawn]>,
    again: &[Drawn],
) -> Option<String> {
    let Some(captured) = captured else {
        let what = if hash(&Drawn::tokens(again)) != choice.reply_hash {
            "tokens"
        } else if choice.logits_hash.is_some() && Drawn::logits_hash(again) != choice.logits_hash {
            "logits"
        } else {
            return None;
        };
        return Some(format!("its {what} are others; only a capture could show where they part"));
    };
    let is_same = |at: usize| again.get(at).is_some_and(|own| captured[at].agrees_with(own));
    (0..captured.len()).find(|&at| !is_same(at)).map(|at| at_token(at, captured, again))
}

fn at_token(at: usize, first: &[Drawn], again: &[Drawn]) -> String {
    let show = |reply: &[Drawn]| match reply.get(at) {
        None => "missing".into(),
        Some(Drawn { token, logprob, logits_checksum }) => format!(
            "{token} (logprob {}, logits {:08x})",
            logprob.map_or("none".into(), |own| own.to_string()),
            logits_checksum.unwrap_or(0)
        ),
    };
    format!("token {at} is {}, and was {}", show(again), show(first))
}
