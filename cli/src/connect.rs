//! `baton connect`: the settings with which a coding agent uses a running cluster.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use serde_json::json;

use crate::remote::{Error, Remote};

/// What agents ask for at most in one reply. A quarter of the context must do if that is less.
const REPLY_TOKENS: u64 = 32_000;
/// Agents want some key, even from a server that has none.
const NO_KEY: &str = "none";

#[derive(clap::Args)]
pub struct Arguments {
    client: Client,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Client {
    ClaudeCode,
    Codex,
    Opencode,
}

struct Cluster<'a> {
    url: &'a str,
    key: &'a str,
    model: &'a str,
    context: u64,
}

/// Only the settings go to standard output, so that they can be evaluated or saved.
pub fn run(Arguments { client, remote }: Arguments) -> Result<ExitCode, Error> {
    let models = remote.get("/v1/models")?;
    let card = &models["data"][0];
    let (model, context) =
        card["id"].as_str().zip(card["max_model_len"].as_u64()).ok_or_else(|| {
            Error::Refused("the context length is not known until a decode worker is ready".into())
        })?;
    let cluster =
        Cluster { url: &remote.root(), key: remote.key().unwrap_or(NO_KEY), model, context };
    let (usage, settings) = match client {
        Client::ClaudeCode => {
            ("Run these in the shell that starts `claude`", cluster.claude_code())
        }
        Client::Codex => ("Put this at the top of ~/.codex/config.toml", cluster.codex()),
        Client::Opencode => ("Save this as ~/.config/opencode/opencode.json", cluster.opencode()),
    };
    writeln!(io::stderr(), "# {usage}:")?;
    writeln!(io::stdout(), "{settings}")?;
    Ok(ExitCode::SUCCESS)
}

impl Cluster<'_> {
    fn reply_tokens(&self) -> u64 {
        REPLY_TOKENS.min(self.context / 4)
    }

    fn claude_code(&self) -> String {
        let variables = [
            ("ANTHROPIC_BASE_URL", self.url),
            ("ANTHROPIC_AUTH_TOKEN", self.key),
            ("ANTHROPIC_MODEL", self.model),
            ("ANTHROPIC_DEFAULT_OPUS_MODEL", self.model),
            ("ANTHROPIC_DEFAULT_SONNET_MODEL", self.model),
            ("ANTHROPIC_DEFAULT_HAIKU_MODEL", self.model),
            ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &self.context.to_string()),
            ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &self.reply_tokens().to_string()),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ];
        variables
            .map(|(name, value)| format!("export {name}={}", shell_words::quote(value)))
            .join("\n")
    }

    /// With dotted keys and no heading, what follows it in a file keeps its meaning. A string of
    /// JSON is one of TOML too.
    fn codex(&self) -> String {
        let settings = [
            ("model", json!(self.model)),
            ("model_provider", json!("baton")),
            ("model_context_window", json!(self.context)),
            ("model_auto_compact_token_limit", json!(self.context - self.reply_tokens())),
            ("model_providers.baton.name", json!("Baton")),
            ("model_providers.baton.base_url", json!(format!("{}/v1", self.url))),
            ("model_providers.baton.wire_api", json!("responses")),
            ("model_providers.baton.experimental_bearer_token", json!(self.key)),
        ];
        settings.map(|(name, value)| format!("{name} = {value}")).join("\n")
    }

    fn opencode(&self) -> String {
        let limit = json!({"context": self.context, "output": self.reply_tokens()});
        let provider = json!({
            "npm": "@ai-sdk/openai-compatible",
            "name": "Baton",
            "options": {"baseURL": format!("{}/v1", self.url), "apiKey": self.key},
            "models": {self.model: {"tool_call": true, "reasoning": true, "limit": limit}},
        });
        format!(
            "{:#}",
            json!({"model": format!("baton/{}", self.model), "provider": {"baton": provider}})
        )
    }
}
