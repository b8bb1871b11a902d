//! One conversation, which in turn plants a fact, asks for a tool and asks for a fact back.

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use super::{Arguments, recall::Fact, reply::Reply};

const FILLER: [&str; 16] = [
    "build", "branch", "cache", "check", "commit", "error", "file", "index", "merge", "module",
    "patch", "queue", "review", "server", "test", "value",
];

pub struct Session<'a> {
    arguments: &'a Arguments,
    random: StdRng,
    seed: u32,
    messages: Vec<Value>,
    /// Each vault's number, its code, and the index of the message that ends with it.
    facts: Vec<(usize, String, usize)>,
    turn: usize,
}

fn filler(random: &mut StdRng, words: u16) -> String {
    Vec::from_iter((0..words).filter_map(|_| FILLER.choose(random).copied())).join(" ")
}

impl<'a> Session<'a> {
    /// All sessions of one `run` have the same system prompt, as agents do.
    pub fn new(arguments: &'a Arguments, run: u32, seed: u32) -> Self {
        let notes = filler(&mut StdRng::seed_from_u64(run.into()), arguments.words);
        let system = format!(
            "You are a coding agent. Keep your answers short, and remember what you are told. Project notes: {notes}"
        );
        let random = StdRng::seed_from_u64(seed.into());
        let messages = vec![json!({"role": "system", "content": system})];
        Self { arguments, random, seed, messages, facts: Vec::new(), turn: 0 }
    }

    /// The next request, and the fact that its reply should hold if it asks for one.
    pub fn next_request(&mut self) -> (Value, Option<Fact>) {
        let Arguments { model, words, max_tokens, logprobs, no_tools, .. } = self.arguments;
        let mut wanted = None;
        let question = match (self.turn % 3, self.facts.choose(&mut self.random)) {
            (1, _) if !no_tools => "Use your tool to list the files".into(),
            (2, Some((vault, code, message))) => {
                wanted = Some((code.clone(), *message));
                format!("What is the code of vault {vault}?")
            }
            _ => {
                let vault = self.turn + 1;
                let code = self.random.random_range(10_000..100_000).to_string();
                self.facts.push((vault, code.clone(), self.messages.len()));
                format!("The code of vault {vault} is {code}. Remember it, and say hello")
            }
        };
        self.turn += 1;
        let content = format!("Log: {}\n\n{question}", filler(&mut self.random, *words));
        self.messages.push(json!({"role": "user", "content": content}));
        let mut request = json!({
            "model": model, "messages": self.messages, "max_tokens": max_tokens, "temperature": 0, "seed": self.seed,
            "stream": true, "stream_options": {"include_usage": true}, "logprobs": logprobs,
        });
        if !no_tools {
            let parameters = json!({"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]});
            request["tools"] = json!([{"type": "function", "function": {"name": "bash", "description": "Run a shell command.", "parameters": parameters}}]);
        }
        let bytes = |messages: &[Value]| {
            messages.iter().map(|message| message.to_string().len()).sum::<usize>() as f64
        };
        let depth = |message| bytes(&self.messages[..=message]) / bytes(&self.messages);
        (request, wanted.map(|(code, message)| Fact { code, depth: depth(message) }))
    }

    /// Adds the reply to the conversation. If the request failed, a short stand-in is added.
    pub fn add_reply(&mut self, reply: Option<&Reply>) {
        let Some(output) = reply.map(|reply| &reply.output) else {
            return self.messages.push(json!({"role": "assistant", "content": "OK."}));
        };
        // A call that was cut short cannot be sent back.
        let whole = output.calls.values().filter(|call| {
            serde_json::from_str::<Value>(&call.arguments).is_ok_and(|own| own.is_object())
        });
        let call = |(call, nth): (&super::reply::Call, usize)| json!({"id": format!("call_{}_{nth}", self.turn), "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        let calls = Vec::from_iter(whole.zip(0..).map(call));
        let mut message = json!({"role": "assistant", "content": output.content});
        if !output.reasoning.is_empty() {
            message["reasoning_content"] = output.reasoning.clone().into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.clone().into();
        }
        self.messages.push(message);
        self.messages.extend(calls.iter().map(
            |call| json!({"role": "tool", "tool_call_id": call["id"], "content": "a.txt\nb.txt"}),
        ));
    }
}
