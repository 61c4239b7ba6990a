//! `/metrics`, `/healthz` and `/readyz`, on a thread of their own so that they can report a stuck agent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tiny_http::{Header, Response, Server};

use super::duty::Duties;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";

/// Starts serving, and returns the address, which says the port if `address` left it open.
pub fn serve(address: SocketAddr, metrics: Registry, duties: Arc<Duties>) -> Result<SocketAddr> {
    let server = Server::http(address)
        .map_err(|error| anyhow!("cannot listen on {address}: {error}; change --listen or --port"))?;
    let address = server.server_addr().to_ip().context("the server has no IP address")?;
    thread::Builder::new().spawn(move || {
        for request in server.incoming_requests() {
            let (status, content_type, body) = answer(request.url(), &metrics, &duties);
            let mut response = Response::from_data(body).with_status_code(status);
            if let Ok(header) = Header::from_bytes("Content-Type", content_type) {
                response.add_header(header);
            }
            // A client that has hung up needs no answer.
            _ = request.respond(response);
        }
    })?;
    Ok(address)
}

fn answer(url: &str, metrics: &Registry, duties: &Duties) -> (u16, &'static str, String) {
    let report = |problems: Vec<String>| {
        if problems.is_empty() { (200, TEXT, "ok\n".into()) } else { (503, TEXT, problems.join("\n") + "\n") }
    };
    match url.split('?').next() {
        Some("/healthz") => report(duties.stuck()),
        Some("/readyz") => report(duties.failing()),
        Some("/metrics") => {
            let mut body = String::new();
            encode(&mut body, metrics)
                .map_or_else(|error| (500, TEXT, error.to_string()), |()| (200, OPEN_METRICS, body))
        }
        _ => (404, TEXT, "try /metrics, /healthz or /readyz\n".into()),
    }
}
