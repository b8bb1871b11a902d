//! Spans, as an OTLP receiver gets them.

use std::sync::mpsc::{Sender, channel};

use baton_tests::*;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::ResourceSpans,
};
use tonic::{
    Request, Response, Result,
    transport::{Server, server::TcpIncoming},
};

struct Receiver(Sender<Vec<ResourceSpans>>);

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>> {
        self.0.send(request.into_inner().resource_spans).unwrap();
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[test]
fn one_trace_goes_on_from_the_clients_through_router_decode_room_and_prefill() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _entered = runtime.enter();
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let flags = format!("--otlp-endpoint {}", incoming.local_addr().unwrap());
    let (sender, exports) = channel();
    let service = TraceServiceServer::new(Receiver(sender));
    runtime.spawn(Server::builder().serve_with_incoming(service, incoming));

    let cluster = Cluster::up(&fixture(TINY_V4), &flags);
    let body = Output::request(&prompt(0, 200), 3, None).to_string();
    let traceparent = format!("00-{}-{}-01", "ab".repeat(16), "cd".repeat(8));
    let headers = [("traceparent", &*traceparent)];
    assert_eq!(cluster.send_with("/v1/completions", Some(body.as_bytes()), &headers).status(), 200);
    // Each process sends what it has left when it stops.
    drop(cluster);

    let mut spans = Vec::new();
    for ResourceSpans { resource, scope_spans, .. } in exports.try_iter().flatten() {
        let all = scope_spans.into_iter().flat_map(|scope| scope.spans);
        spans.extend(all.map(|span| (format!("{resource:?}"), span)));
    }
    let mut parent = vec![0xcd; 8];
    for (process, name) in [
        ("router", "/v1/completions"),
        ("decode", "decode"),
        ("decode", "room"),
        ("prefill", "prefill"),
    ] {
        let (resource, span) = spans.iter().find(|(_, span)| span.name == name).expect(name);
        assert!(resource.contains(&format!("baton-{process}")), "{resource}");
        assert_eq!((&span.trace_id, &span.parent_span_id), (&vec![0xab; 16], &parent), "{name}");
        parent = span.span_id.clone();
    }
    assert_eq!(spans.len(), 4);
}
