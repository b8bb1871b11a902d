//! `baton chat`.

use std::{
    io::{self, BufRead, BufReader, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use serde_json::{Value, json};

use crate::printable;

/// The router sends a keep-alive every few seconds, however long a reply takes.
const SILENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// One message to send. Without it, each line of standard input is a turn
    message: Vec<String>,
    /// The router [default: http://127.0.0.1:PORT]
    #[arg(long)]
    url: Option<String>,
    /// The router's port on this machine
    #[arg(long, env = "BATON_PORT", default_value_t = baton_service::ROUTER_PORT)]
    port: u16,
    /// The router's key
    #[arg(long, env = "BATON_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// A system message to begin with
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 always takes the likeliest token [default: the model's own]
    #[arg(long)]
    temperature: Option<f64>,
    /// The most tokens in each reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the router; is `baton up` running? {0}")]
    Unreachable(Box<ureq::Transport>),
    #[error("{}", printable(.0))]
    Refused(String),
    #[error("the reply was cut off")]
    CutOff,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let system = arguments.system.iter().map(|text| json!({"role": "system", "content": text}));
    let mut messages: Vec<Value> = system.collect();
    let mut turn = |text: &str| {
        messages.push(json!({"role": "user", "content": text}));
        let reply = arguments.ask(&messages)?;
        messages.push(json!({"role": "assistant", "content": reply}));
        Ok::<_, Error>(())
    };
    if !arguments.message.is_empty() {
        return turn(&arguments.message.join(" ")).map(|()| ExitCode::SUCCESS);
    }
    loop {
        if io::stdin().is_terminal() {
            write!(io::stderr(), "> ")?;
        }
        match io::stdin().lines().next().transpose()? {
            None => return Ok(ExitCode::SUCCESS),
            Some(line) if line.trim().is_empty() => {}
            Some(line) => turn(&line)?,
        }
    }
}

impl Arguments {
    /// Prints the reply as it comes, and returns it. Reasoning goes to standard error.
    fn ask(&self, messages: &[Value]) -> Result<String, Error> {
        let (mut reply, mut out, mut has_thought) = (String::new(), io::stdout(), false);
        for line in BufReader::new(self.post(messages)?.into_reader()).lines() {
            let line = line?;
            let Some(data) = line.strip_prefix("data: ") else { continue };
            if data == "[DONE]" {
                writeln!(out)?;
                return Ok(reply);
            }
            let event: Value = serde_json::from_str(data).map_err(io::Error::from)?;
            if let Some(message) = event["error"]["message"].as_str() {
                return Err(Error::Refused(message.into()));
            }
            if let Some(reasoning) = event["choices"][0]["delta"]["reasoning_content"].as_str() {
                write!(io::stderr(), "{}", printable(reasoning))?;
                has_thought = true;
            }
            let text = event["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
            if !text.is_empty() && std::mem::take(&mut has_thought) {
                writeln!(io::stderr(), "\n")?;
            }
            write!(out, "{}", printable(text))?;
            out.flush()?;
            reply += text;
        }
        Err(Error::CutOff)
    }

    fn post(&self, messages: &[Value]) -> Result<ureq::Response, Error> {
        let url = self.url.clone().unwrap_or_else(|| format!("http://127.0.0.1:{}", self.port));
        let root = url.trim_end_matches('/').trim_end_matches("/v1");
        let agent = ureq::builder().timeout_read(SILENCE).build();
        let mut request = agent.post(&format!("{root}/v1/chat/completions"));
        if let Some(key) = &self.api_key {
            request = request.set("authorization", &format!("Bearer {key}"));
        }
        let body = json!({
            "messages": messages,
            "stream": true,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
        });
        request.send_json(body).map_err(|error| match error {
            ureq::Error::Transport(transport) => Error::Unreachable(transport.into()),
            ureq::Error::Status(status, response) => {
                let body: Value = response.into_json().unwrap_or_default();
                let message = body["error"]["message"].as_str().unwrap_or("no reason was given");
                Error::Refused(format!("the router answered {status}: {message}"))
            }
        })
    }
}
