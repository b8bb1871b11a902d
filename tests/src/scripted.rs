//! A real router before a decode worker that has no model, and says what a test tells it to.

use std::{
    ops::Deref,
    sync::{Arc, Mutex},
    time::Duration,
};

use baton_proto::{
    decode_server::{Decode, DecodeServer},
    worker_server::{Worker, WorkerServer},
    *,
};
use baton_service::{Files, ModelSource};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokenizers::Tokenizer;
use tokio::runtime::Runtime;
use tonic::{Request, Response, Result, Status, transport::server::TcpIncoming};

use crate::{Client, Process, eventually, program};

type Script = Box<dyn Fn(&str) -> Line + Send>;

/// What the worker does for one request. It ignores grammars.
#[derive(Clone, Default)]
pub struct Line {
    /// Its markers become their tokens, and an end token follows it.
    pub text: String,
    pub delay: Duration,
    pub cached_tokens: u64,
}

pub struct Scripted {
    client: Client,
    pub router: Process,
    worker: Arc<ScriptedWorker>,
    _runtime: Runtime,
}

struct ScriptedWorker {
    status: WorkerStatus,
    tokenizer: Tokenizer,
    script: Mutex<Script>,
    /// Each request, with its prompt as text.
    requests: Mutex<Vec<(GenerateRequest, String)>>,
}

impl Scripted {
    /// `flags` are split at spaces.
    pub fn start(model: &str, flags: &str) -> Self {
        let folder = ModelSource { id_or_folder: model, revision: None }
            .find(Files::WithoutWeights)
            .unwrap();
        let tokenizer = Tokenizer::from_bytes(folder.tokenizer().unwrap()).unwrap();
        let status = WorkerStatus {
            id: "scripted".into(),
            role: Role::Decode.into(),
            max_context: 1 << 18,
            vocabulary: tokenizer.get_vocab_size(true) as u32,
            page_tokens: 128,
            model_digest: folder.digest().into(),
            ..WorkerStatus::default()
        };
        let script = Mutex::new(Box::new(|_: &str| Line::from("</think>Fine.")) as Script);
        let worker =
            Arc::new(ScriptedWorker { status, tokenizer, script, requests: Mutex::default() });

        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let routes = tonic::transport::Server::builder()
            .add_service(WorkerServer::from_arc(worker.clone()))
            .add_service(DecodeServer::from_arc(worker.clone()));
        runtime.spawn(
            routes.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))),
        );

        let mut command = program("baton-router");
        command.args(["--port=0", "--model", model, &format!("--decode-workers={address}")]);
        let mut router = Process::start(command.args(flags.split_whitespace()));
        let client =
            Client { url: format!("http://{}", router.announcement("listening on ")), key: None };
        eventually("the router was healthy", || client.is_healthy());
        Self { client, router, worker, _runtime: runtime }
    }

    /// From now on, `script` is given each prompt as text.
    pub fn follow<L: Into<Line>>(&self, script: impl Fn(&str) -> L + Send + 'static) {
        *self.worker.script.lock().unwrap() = Box::new(move |prompt| script(prompt).into());
    }

    pub fn say(&self, line: impl Into<Line>) {
        let line = line.into();
        self.follow(move |_| line.clone());
    }

    pub fn prompts(&self) -> Vec<String> {
        self.worker.requests.lock().unwrap().iter().map(|(_, prompt)| prompt.clone()).collect()
    }

    pub fn last_request(&self) -> GenerateRequest {
        self.worker.requests.lock().unwrap().last().unwrap().0.clone()
    }

    /// The prompt that a request comes to.
    #[track_caller]
    pub fn prompt_of(&self, path: &str, body: &serde_json::Value) -> String {
        self.post(path, body);
        self.prompts().pop().unwrap()
    }
}

impl<T: AsRef<str>> From<T> for Line {
    fn from(text: T) -> Self {
        Self { text: text.as_ref().into(), ..Self::default() }
    }
}

impl Deref for Scripted {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

#[tonic::async_trait]
impl Decode for ScriptedWorker {
    type GenerateStream = BoxStream<'static, Result<GenerateReply>>;

    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>> {
        let request = request.into_inner();
        let prompt = self.tokenizer.decode(&request.prompt, false).unwrap();
        let Line { text, delay, cached_tokens } = self.script.lock().unwrap()(&prompt);
        let mut tokens = self.tokenizer.encode_fast(text, false).unwrap().get_ids().to_vec();
        tokens.extend(request.stop_tokens.first());
        let length = tokens.len().min(request.max_tokens as usize);
        let reply = |(at, &token): (usize, &u32)| {
            let end =
                if request.stop_tokens.contains(&token) { Finish::Stop } else { Finish::Length };
            let alternatives = request.sampling.as_ref().and_then(|sampling| sampling.logprobs);
            Ok(GenerateReply {
                token,
                logprob: alternatives.map(|_| -0.5),
                top: vec![Alternative { token, logprob: -0.5 }; alternatives.unwrap_or(0) as usize],
                finish: if at + 1 == length { end } else { Finish::Unspecified }.into(),
                cached_tokens: if at == 0 { cached_tokens } else { 0 },
                ..GenerateReply::default()
            })
        };
        let replies = Vec::from_iter(tokens[..length].iter().enumerate().map(reply));
        self.requests.lock().unwrap().push((request, prompt));
        tokio::time::sleep(delay).await;
        Ok(Response::new(stream::iter(replies).boxed()))
    }
}

#[tonic::async_trait]
impl Worker for ScriptedWorker {
    type WatchCacheStream = BoxStream<'static, Result<CacheChanges>>;

    async fn get_status(&self, _: Request<StatusRequest>) -> Result<Response<WorkerStatus>> {
        Ok(Response::new(self.status.clone()))
    }

    async fn watch_cache(
        &self,
        _: Request<WatchCacheRequest>,
    ) -> Result<Response<Self::WatchCacheStream>> {
        Ok(Response::new(
            stream::iter([Ok(CacheChanges::default())]).chain(stream::pending()).boxed(),
        ))
    }

    async fn get_metrics(&self, _: Request<MetricsRequest>) -> Result<Response<MetricsReply>> {
        Err(Status::unimplemented("it has no metrics"))
    }

    async fn flush_cache(
        &self,
        _: Request<FlushCacheRequest>,
    ) -> Result<Response<FlushCacheReply>> {
        Err(Status::unimplemented("it has no cache"))
    }

    async fn adjust(&self, _: Request<AdjustRequest>) -> Result<Response<AdjustReply>> {
        Err(Status::unimplemented("there is nothing to adjust"))
    }
}
