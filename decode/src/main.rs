//! Generates replies, from pages that a prefill worker wrote or that it computed itself.

mod compiler;
mod grammar;
mod trial;

use std::{pin::Pin, process::ExitCode, sync::Arc};

use baton_proto::{
    GenerateReply, GenerateRequest, MESSAGE_BYTES, Role,
    decode_server::{Decode, DecodeServer},
};
use baton_worker::{Worker, status_of, wire};
use compiler::Compiler;
use futures::{Stream, StreamExt};
use tonic::{Request, Response, Result, service::Routes};

struct Replies {
    worker: Arc<Worker>,
    compiler: Arc<Compiler>,
}

fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq([trial::ARGUMENT]) {
        return trial::main();
    }
    baton_worker::run(Role::Decode, "Generates replies for Baton's router", |worker| {
        let replies = Replies { compiler: Compiler::new(worker.clone()), worker };
        Routes::new(DecodeServer::new(replies).max_decoding_message_size(MESSAGE_BYTES))
    })
}

#[tonic::async_trait]
impl Decode for Replies {
    type GenerateStream = Pin<Box<dyn Stream<Item = Result<GenerateReply>> + Send>>;

    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>> {
        let mut request = request.into_inner();
        let span = wire::span("decode", &mut request.claim, &request.request_id);
        let intake = self.worker.engine.intake();
        let call = self.worker.drain.admit()?;
        let generation = wire::generation(&request)?;
        let mask = match request.grammar.clone() {
            Some(grammar) => {
                intake.check(&generation).map_err(status_of)?;
                Some(self.compiler.first_mask(grammar, generation.clone()).await?)
            }
            None => None,
        };
        let peers =
            if self.worker.data_plane.is_some() { &request.prefill_workers[..] } else { &[] };
        let tokens =
            intake.generate(&request.request_id, generation, mask, peers).map_err(status_of)?;
        Ok(Response::new(Box::pin(tokens.map(move |token| {
            let _held = &call;
            token.map(wire::reply).inspect_err(|error| span.fail(error)).map_err(status_of)
        }))))
    }
}
