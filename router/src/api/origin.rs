//! Keeps web pages from using the server, unless the operator has named them.
//!
//! A browser sends any page's plain POST without asking first, even to a loopback address.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, Method, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer};

use crate::{
    Router,
    error::{ApiError, clipped},
};

/// Answers the preflights of the pages that are allowed, and lets them read their replies.
pub fn cors(router: Arc<Router>) -> CorsLayer {
    let is_allowed = AllowOrigin::predicate(move |origin, _| {
        origin.to_str().is_ok_and(|origin| router.allows(origin))
    });
    let layer = CorsLayer::new().allow_origin(is_allowed).expose_headers(Any);
    layer
        .allow_headers(AllowHeaders::mirror_request())
        .allow_methods(AllowMethods::mirror_request())
}

pub async fn refuse_foreign(
    State(router): State<Arc<Router>>,
    request: Request,
    next: Next,
) -> Response {
    let only_reads = [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method());
    match text(request.headers(), header::ORIGIN.as_str()).filter(|_| !only_reads) {
        Some(origin) if router.is_foreign(origin, request.headers()) && !router.allows(origin) => {
            ApiError::ForeignOrigin(clipped(origin)).into_response()
        }
        _ => next.run(request).await,
    }
}

impl Router {
    fn allows(&self, origin: &str) -> bool {
        let mut allowed =
            self.settings.security.cors_origins.iter().map(|own| own.trim().trim_end_matches('/'));
        allowed.any(|own| own == "*" || own.eq_ignore_ascii_case(origin))
    }

    /// Editors and extensions have schemes of their own, which no web page can claim. Any page can
    /// make its origin `null`.
    fn is_foreign(&self, origin: &str, headers: &HeaderMap) -> bool {
        let origin = origin.to_ascii_lowercase();
        let Some(("http" | "https", site)) = origin.split_once("://") else {
            return origin == "null";
        };
        // A reverse proxy may have rewritten `Host`.
        let forwarded =
            text(headers, "forwarded").into_iter().flat_map(|all| all.split([',', ';']));
        let forwarded = forwarded.filter_map(|pair| pair.trim().strip_prefix("host="));
        let named = ["host", "x-forwarded-host"].into_iter().filter_map(|name| text(headers, name));
        let mut hosts = named.flat_map(|all| all.split(',')).chain(forwarded);
        let is_own = hosts.any(|host| host.trim().trim_matches('"').eq_ignore_ascii_case(site))
            || text(headers, "sec-fetch-site") == Some("same-origin");
        !is_own || self.may_be_rebound(site)
    }

    /// A page whose DNS name has been turned to this host has the server's own origin. It shows in
    /// a name with the very port of a server that only this host can reach, and that has no key.
    fn may_be_rebound(&self, site: &str) -> bool {
        let Ok(site) = site.parse::<Authority>() else { return true };
        let host = site.host().trim_matches(['[', ']']);
        let is_name =
            host.parse::<IpAddr>().is_err() && host != "localhost" && !host.ends_with(".localhost");
        let is_open = self.address.ip().is_loopback() && self.keys.is_open();
        is_name && is_open && site.port_u16() == Some(self.address.port())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
