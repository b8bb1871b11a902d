//! Generates replies, from pages that a prefill worker wrote or that it computed itself.

mod peer;
mod rooms;
mod wire;

use std::{pin::Pin, process::ExitCode, sync::Arc};

use baton_proto::{
    GenerateReply, GenerateRequest, MESSAGE_BYTES, Role,
    decode_server::{Decode, DecodeServer},
};
use baton_worker::{Worker, status_of};
use futures::{Stream, StreamExt};
use rooms::Rooms;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Result, service::Routes};

struct Replies {
    worker: Arc<Worker>,
    rooms: Rooms,
}

fn main() -> ExitCode {
    baton_worker::run(Role::Decode, "Generates replies for Baton's router", |worker| {
        let replies = Replies { rooms: Rooms::new(worker.clone()), worker };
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
        let (request, engine) = (request.get_ref(), &self.worker.engine);
        let generation = wire::generation(request)?;
        engine.check(&generation).map_err(status_of)?;
        let fetched =
            self.rooms.fetch(generation.history(), &request.prefill_workers, &request.request_id);
        let history = fetched.await.map_err(status_of)?;
        let tokens = ReceiverStream::new(engine.generate(generation, history).map_err(status_of)?);
        Ok(Response::new(Box::pin(tokens.map(|token| token.map(wire::reply).map_err(status_of)))))
    }
}
