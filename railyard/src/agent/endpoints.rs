//! `/metrics`, `/healthz` and `/readyz`, on a thread of their own so that they can report a stuck agent.
//!
//! Anyone who reaches the node can connect, so no request's body is read, and connections are few and short.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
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

use crate::cluster::runner::Duties;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
const MAX_CONNECTIONS: usize = 256;
const CONNECTION_LIFE: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 << 10;

struct Endpoints {
    metrics: Registry,
    duties: Arc<Duties>,
}

/// Starts serving, and returns the address, which says the port if `address` left it open.
pub fn serve(address: SocketAddr, metrics: Registry, duties: Arc<Duties>) -> Result<SocketAddr> {
    let remedy = || format!("cannot listen on {address} (change --listen or --port)");
    let listener = std::net::TcpListener::bind(address).with_context(remedy)?;
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener)?
    };
    let address = listener.local_addr()?;
    thread::Builder::new().spawn(move || {
        runtime.block_on(Arc::new(Endpoints { metrics, duties }).accept(listener))
    })?;
    Ok(address)
}

impl Endpoints {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let endpoints = Arc::clone(&self);
            tokio::spawn(async move {
                // A client that hangs up or dawdles needs no answer.
                _ = timeout(CONNECTION_LIFE, endpoints.converse(stream)).await;
                drop(slot);
            });
        }
    }

    async fn converse(&self, stream: TcpStream) -> hyper::Result<()> {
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
            "/healthz" => report(self.duties.stuck()),
            "/readyz" => report(self.duties.failing()),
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
