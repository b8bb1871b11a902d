//! `baton chat`.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use serde_json::{Value, json};

use crate::{
    printable,
    remote::{Error, Remote},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// One message to send. Without it, each line of standard input is a turn
    message: Vec<String>,
    #[command(flatten)]
    remote: Remote,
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
        let mut reply = String::new();
        let mut out = io::stdout();
        let mut has_thought = false;
        let body = json!({"messages": messages, "stream": true, "temperature": self.temperature, "max_tokens": self.max_tokens});
        self.remote.chat(&body, |event| {
            if let Some(reasoning) = event["choices"][0]["delta"]["reasoning_content"].as_str() {
                write!(io::stderr(), "{}", printable(reasoning))?;
                has_thought = true;
            }
            let text = event["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
            if !text.is_empty() && std::mem::take(&mut has_thought) {
                writeln!(io::stderr(), "\n")?;
            }
            write!(out, "{}", printable(text))?;
            reply += text;
            out.flush()
        })?;
        writeln!(out)?;
        Ok(reply)
    }
}
