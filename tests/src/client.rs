use std::io::{BufRead, BufReader};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::PATIENCE;

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub key: Option<String>,
}

/// A reply's tokens and all their logprobs, for comparing bit by bit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Vec<(u32, f64)>>,
}

impl Client {
    /// A POST if there is a body. Any status is an answer.
    pub fn send(&self, path: &str, body: Option<&[u8]>) -> ureq::Response {
        self.send_with(path, body, &[])
    }

    pub fn send_with(
        &self,
        path: &str,
        body: Option<&[u8]>,
        headers: &[(&str, &str)],
    ) -> ureq::Response {
        let method = if body.is_some() { "POST" } else { "GET" };
        let mut request = ureq::request(method, &format!("{}{path}", self.url)).timeout(PATIENCE);
        for (name, value) in headers {
            request = request.set(name, value);
        }
        if let Some(key) = &self.key {
            request = request.set("authorization", &format!("Bearer {key}"));
        }
        ureq::OrAnyStatus::or_any_status(request.send_bytes(body.unwrap_or_default())).unwrap()
    }

    pub fn get(&self, path: &str) -> Value {
        self.send(path, None).into_json().unwrap()
    }

    pub fn try_post(&self, path: &str, body: &Value) -> (u16, Value) {
        let response = self.send(path, Some(body.to_string().as_bytes()));
        (response.status(), response.into_json().unwrap())
    }

    /// Sends a request under the id `id`.
    pub fn post_as(&self, id: &str, path: &str, body: &Value) -> ureq::Response {
        self.send_with(path, Some(body.to_string().as_bytes()), &[("x-request-id", id)])
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.try_post(path, body);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// Sends a request and waits for nothing. Dropping the connection hangs up.
    pub fn send_unread(&self, path: &str, body: &Value) -> std::net::TcpStream {
        use std::io::Write;
        let host = self.url.trim_start_matches("http://");
        let mut connection = std::net::TcpStream::connect(host).unwrap();
        let body = body.to_string();
        let head = format!(
            "POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        connection.write_all((head + &body).as_bytes()).unwrap();
        connection
    }

    /// The events before `[DONE]`, which must come. Dropping the iterator hangs up.
    pub fn stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let response = self.send(path, Some(body.to_string().as_bytes()));
        assert_eq!(response.status(), 200, "{}", response.into_string().unwrap());
        let lines = BufReader::new(response.into_reader()).lines().map(Result::unwrap);
        let data = lines.filter_map(|line| line.strip_prefix("data: ").map(String::from));
        data.chain(std::iter::repeat_with(|| panic!("the stream ended without [DONE]")))
            .take_while(|data| data != "[DONE]")
            .map(|data| serde_json::from_str(&data).unwrap())
    }

    pub fn complete(&self, body: &Value) -> Output {
        Output::default().with(&self.post("/v1/completions", body))
    }

    /// With how many of the prompt's tokens were cached.
    pub fn complete_counted(&self, body: &Value) -> (Output, usize) {
        let reply = self.post("/v1/completions", body);
        let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        (Output::default().with(&reply), cached as usize)
    }

    /// The `top` logprobs at each token of `reply`, from one pass over it and its prompt.
    pub fn score_reply(&self, prompt: &[u32], reply: &[u32], top: usize) -> Vec<Vec<(u32, f64)>> {
        let mut request = Output::request(&[prompt, reply].concat(), 0, None);
        request["echo"] = true.into();
        request["logprobs"] = top.into();
        let mut echoed = self.post("/v1/completions", &request);
        echoed["choices"][0]["logprobs"]["top_logprobs"]
            .as_array_mut()
            .unwrap()
            .drain(..prompt.len());
        Output::default().with(&echoed).logprobs
    }

    pub fn is_healthy(&self) -> bool {
        self.send("/health", None).status() == 200
    }

    pub fn workers(&self) -> Vec<Value> {
        self.get("/workers")["workers"].as_array().unwrap().clone()
    }

    pub fn worker(&self, id: &str) -> Value {
        self.workers().into_iter().find(|worker| worker["id"] == id).unwrap()
    }

    /// The sum of the series of `name` whose labels contain `labels`. There must be one, so that a
    /// test of a metric that has been renamed cannot pass.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &str) -> f64 {
        let Some(sum) = self.try_metric(name, labels) else {
            panic!("no series of {name} has {labels:?} in its labels")
        };
        sum
    }

    /// For a counter that has no series until its first event.
    pub fn try_metric(&self, name: &str, labels: &str) -> Option<f64> {
        let text = self.send("/metrics", None).into_string().unwrap();
        let series = text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
        let values =
            series.filter(|line| line.contains(labels)).map(|line| line.rsplit(' ').next());
        values.map(|value| value.unwrap().parse::<f64>().unwrap()).reduce(|sum, value| sum + value)
    }

    /// Whether every worker is ready and holds no page.
    pub fn is_settled(&self) -> bool {
        self.workers().iter().all(|worker| {
            let pages = &worker["pages"];
            worker["state"] == "ready" && pages["in_use"] == 0 && pages["quarantined"] == 0
        })
    }

    #[track_caller]
    pub fn settle(&self) {
        crate::eventually("all pages came back", || self.is_settled());
    }

    /// Waits for a decode worker that is ready and running a reply, and gives its id.
    pub fn busy_decode_worker(&self) -> String {
        let is_busy = |worker: &Value| {
            worker["role"] == "decode"
                && worker["state"] == "ready"
                && worker["pages"]["in_use"] != 0
        };
        let mut found = None;
        crate::eventually("a decode worker was busy", || {
            found = self.workers().into_iter().find(is_busy);
            found.is_some()
        });
        found.unwrap()["id"].as_str().unwrap().into()
    }
}

impl Output {
    /// A request whose reply [`Self::with`] can read. It is greedy unless it has a seed.
    pub fn request(prompt: &[u32], tokens: usize, seed: Option<usize>) -> Value {
        json!({
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": if seed.is_some() { 1 } else { 0 },
            "seed": seed,
            "frequency_penalty": seed.map(|_| 0.3),
            "ignore_eos": true,
            "logprobs": 5,
            "return_token_ids": true,
            "return_tokens_as_token_ids": true,
        })
    }

    /// The same request, with a salt that keeps it from any cached page.
    pub fn cold(request: &Value) -> Value {
        let mut request = request.clone();
        request["cache_salt"] = rand::random::<u64>().to_string().into();
        request
    }

    /// Adds a whole completion, or one event of a stream.
    pub fn with(mut self, reply: &Value) -> Self {
        let choice = &reply["choices"][0];
        let tokens = choice["token_ids"].as_array().unwrap_or_else(|| panic!("{reply}"));
        self.tokens.extend(tokens.iter().map(|id| id.as_u64().unwrap() as u32));
        for top in choice["logprobs"]["top_logprobs"].as_array().unwrap() {
            let entry = |(name, logprob): (&String, &Value)| {
                (name["token_id:".len()..].parse().unwrap(), logprob.as_f64().unwrap())
            };
            self.logprobs.push(top.as_object().unwrap().iter().map(entry).collect());
        }
        self
    }
}
