//! OpenTelemetry spans. They are exported in batches, and dropped if the collector falls behind.

use std::{collections::HashMap, sync::OnceLock, time::Duration};

use opentelemetry::{
    Context, KeyValue, Value,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};
use url::Url;

use crate::{ServiceError, Settings};

const TRACEPARENT: &str = "traceparent";
const HTTP_PATH: &str = "/v1/traces";
const HTTP_PORT: u16 = 4318;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Dropping it sends the spans that are left.
pub struct SpanExport(SdkTracerProvider);

/// A span that ends when it is dropped. Without `--otlp-endpoint` it does nothing.
#[derive(Default)]
pub struct Span(Option<Context>);

/// vLLM and SGLang take a bare `HOST:PORT` too.
pub(crate) fn parse_endpoint(text: &str) -> Result<Url, &'static str> {
    let address = text.strip_prefix("http://").or(text.strip_prefix("grpc://")).unwrap_or(text);
    let url = Url::parse(&format!("http://{address}")).ok().filter(|_| !address.contains("://"));
    url.ok_or("it must be like http://HOST:4317; for TLS, put a collector on this host")
}

impl SpanExport {
    /// Must be called within a runtime, which must outlive the result.
    pub fn start(
        settings: &Settings,
        role: &str,
        name: &str,
    ) -> Result<Option<Self>, ServiceError> {
        let Some(mut url) = settings.process.otlp_endpoint.clone() else { return Ok(None) };
        if url.port() == Some(HTTP_PORT) && url.path() == "/" {
            url.set_path(HTTP_PATH);
        }
        let exporter = match url.path() {
            "/" => SpanExporter::builder().with_tonic().with_endpoint(url).build(),
            _ => SpanExporter::builder().with_http().with_endpoint(url).build(),
        };
        let resource = Resource::builder().with_service_name(format!("baton-{role}"));
        let instance = KeyValue::new("service.instance.id", name.to_owned());
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.map_err(std::io::Error::other)?)
            .with_resource(resource.with_attribute(instance).build())
            .build();
        let _ = TRACER.set(provider.tracer("baton"));
        Ok(Some(Self(provider)))
    }
}

impl Drop for SpanExport {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_PATIENCE) {
            tracing::warn!(%error, "the last spans were not exported");
        }
    }
}

impl Span {
    /// It begins a trace if `traceparent` names none.
    pub fn begin(name: &str, traceparent: &str, request_id: &str) -> Self {
        Self(TRACER.get().map(|tracer| {
            let carrier = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
            let parent = TraceContextPropagator::new().extract(&carrier);
            let span = tracer.span_builder(name.to_owned()).with_kind(SpanKind::Server);
            let span =
                span.with_attributes([KeyValue::new("baton.request_id", request_id.to_owned())]);
            parent.with_span(span.start_with_context(tracer, &parent))
        }))
    }

    /// A worker's part of a trace, if the router began one. It takes the place of `traceparent`.
    pub fn within(name: &str, traceparent: &mut String, request_id: &str) -> Self {
        if traceparent.is_empty() || TRACER.get().is_none() {
            return Self::default();
        }
        let span = Self::begin(name, traceparent, request_id);
        *traceparent = span.traceparent();
        span
    }

    pub fn traceparent(&self) -> String {
        let mut carrier = HashMap::new();
        if let Some(context) = &self.0 {
            TraceContextPropagator::new().inject_context(context, &mut carrier);
        }
        carrier.remove(TRACEPARENT).unwrap_or_default()
    }

    pub fn set(&self, name: &'static str, value: impl Into<Value>) {
        if let Some(context) = &self.0 {
            context.span().set_attribute(KeyValue::new(name, value));
        }
    }

    pub fn fail(&self, why: &impl ToString) {
        if let Some(context) = &self.0 {
            context.span().set_status(Status::error(why.to_string()));
        }
    }
}
