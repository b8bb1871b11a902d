//! Generates replies, from pages that a prefill worker wrote or that it computed itself.

mod grammar;
mod wire;

use std::{pin::Pin, process::ExitCode, sync::Arc};

use baton_engine::{Generation, TokenMask};
use baton_proto::{
    GenerateReply, GenerateRequest, Grammar, MESSAGE_BYTES, Role,
    decode_server::{Decode, DecodeServer},
};
use baton_worker::{Worker, status_of};
use futures::{Stream, StreamExt};
use grammar::Compiler;
use tokio::sync::{Semaphore, oneshot};
use tonic::{Request, Response, Result, Status, service::Routes};

/// Grammars that may be compiled at once, beside the model's own threads.
const COMPILER_THREADS: usize = 2;
/// The compiler recurses through references and their nesting. Only what it touches is resident.
const COMPILER_STACK_BYTES: usize = 1 << 30;

struct Replies {
    worker: Arc<Worker>,
    compiler: Arc<Compiler>,
    compiling: Arc<Semaphore>,
}

fn main() -> ExitCode {
    baton_worker::run(Role::Decode, "Generates replies for Baton's router", |worker| {
        let compiling = Semaphore::new(COMPILER_THREADS).into();
        let replies = Replies { compiler: Arc::default(), compiling, worker };
        Routes::new(DecodeServer::new(replies).max_decoding_message_size(MESSAGE_BYTES))
    })
}

impl Replies {
    async fn compile(&self, grammar: Grammar, generation: Generation) -> Result<TokenMask> {
        let worker = self.worker.clone();
        let compiler = self.compiler.clone();
        let turn = self.compiling.clone().acquire_owned().await;
        let (answer, compiled) = oneshot::channel();
        let compile = move || {
            let _turn = turn;
            let _ = answer.send(compiler.first_mask(&worker, grammar, &generation));
        };
        let thread =
            std::thread::Builder::new().name("grammar".into()).stack_size(COMPILER_STACK_BYTES);
        thread.spawn(compile).map_err(|error| Status::resource_exhausted(error.to_string()))?;
        compiled.await.unwrap_or_else(|_| Err(Status::failed_precondition("the compiler failed")))
    }
}

#[tonic::async_trait]
impl Decode for Replies {
    type GenerateStream = Pin<Box<dyn Stream<Item = Result<GenerateReply>> + Send>>;

    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>> {
        let request = request.get_ref();
        let intake = self.worker.engine.intake();
        let call = self.worker.drain.admit()?;
        let generation = wire::generation(request)?;
        let mask = match request.grammar.clone() {
            Some(grammar) => {
                intake.check(&generation).map_err(status_of)?;
                Some(self.compile(grammar, generation.clone()).await?)
            }
            None => None,
        };
        let peers =
            if self.worker.data_plane.is_some() { &request.prefill_workers[..] } else { &[] };
        let tokens =
            intake.generate(&request.request_id, generation, mask, peers).map_err(status_of)?;
        Ok(Response::new(Box::pin(tokens.map(move |token| {
            let _held = &call;
            token.map(wire::reply).map_err(status_of)
        }))))
    }
}
