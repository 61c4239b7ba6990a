//! `/metrics`, `/healthz` and `/readyz`, served by the main thread, which no stuck task blocks.
//!
//! Anyone who reaches the node can connect, so no request's body is read, and connections are few and short.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::task_health::TaskHealth;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
const MAX_CONNECTIONS: usize = 256;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 << 10;

struct Endpoints {
    metrics: Registry,
    health: TaskHealth,
}

/// Starts serving, and returns the address, with the port that the kernel chose if `address` has port 0.
pub fn serve(address: SocketAddr, metrics: Registry, health: TaskHealth) -> Result<SocketAddr> {
    let remedy = || format!("cannot listen on {address} (change --listen or --port)");
    let listener = std::net::TcpListener::bind(address).with_context(remedy)?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let endpoints = Arc::new(Endpoints { metrics, health });
    tokio::spawn(endpoints.accept(TcpListener::from_std(listener)?));
    Ok(address)
}

impl Endpoints {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let endpoints = Arc::clone(&self);
            tokio::spawn(async move {
                // A client that hangs up or is slow needs no answer.
                _ = timeout(CONNECTION_TIMEOUT, endpoints.serve_connection(stream)).await;
                drop(permit);
            });
        }
    }

    async fn serve_connection(&self, stream: TcpStream) -> hyper::Result<()> {
        let service = service_fn(|request| {
            let (status, content_type, body) = self.answer(request.uri().path());
            std::future::ready(
                Response::builder()
                    .status(status)
                    .header(CONTENT_TYPE, content_type)
                    .body(body),
            )
        });
        let mut server = http1::Builder::new();
        server
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST)
            .serve_connection(TokioIo::new(stream), service)
            .await
    }

    fn answer(&self, path: &str) -> (StatusCode, &'static str, String) {
        let report = |problems: Vec<String>| match problems.as_slice() {
            [] => (StatusCode::OK, TEXT, "ok\n".into()),
            _ => (
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                problems.join("\n") + "\n",
            ),
        };
        match path {
            "/healthz" => report(self.health.stuck()),
            "/readyz" => report(self.health.failing()),
            "/metrics" => {
                let mut body = String::new();
                match encode(&mut body, &self.metrics) {
                    Ok(()) => (StatusCode::OK, OPEN_METRICS, body),
                    Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
                }
            }
            _ => (
                StatusCode::NOT_FOUND,
                TEXT,
                "try /metrics, /healthz or /readyz\n".into(),
            ),
        }
    }
}
