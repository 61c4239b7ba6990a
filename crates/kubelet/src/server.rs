//! Serving one resource to the kubelet.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::{Stream, StreamExt};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::Method;
use crate::messages::{Allocation, Choice, Device, Ids, List, Options};

/// What a resource answers. An error's text reaches the pod's status or its events.
pub trait DevicePlugin: Send + Sync + 'static {
    /// The whole list, at once and after each change. The kubelet takes its end for the plugin's.
    fn devices(&self) -> impl Stream<Item = Vec<Device>> + Send + 'static;

    /// The devices that one container had best be given. It cannot fail, since that would fail the pod.
    fn prefer(&self, choice: &Choice) -> Vec<String>;

    /// What one container needs to use these devices. It is asked when the pod is admitted, before any CNI call.
    fn allocate(&self, ids: &[String]) -> impl Future<Output = Result<Allocation>> + Send;

    /// Whether a container with these devices may start. It is asked after the CNI's ADD, and at each restart.
    fn pre_start(&self, ids: &[String]) -> Result<()>;
}

/// Serves until it is dropped, which also ends its connections.
pub async fn serve(listener: UnixListener, plugin: Arc<impl DevicePlugin>) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let plugin = Arc::clone(&plugin);
        let service = hyper::service::service_fn(move |request| {
            let plugin = Arc::clone(&plugin);
            async move { Ok::<_, Infallible>(route(plugin, request).await) }
        });
        connections.spawn(
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

async fn route(
    plugin: Arc<impl DevicePlugin>,
    request: http::Request<Incoming>,
) -> http::Response<Body> {
    let (plugin, path) = (&*plugin, request.uri().path());
    if path == Method::OPTIONS.0 {
        let options = Options {
            pre_start_required: true,
            get_preferred_allocation_available: true,
        };
        answer(request, |(): ()| ready(Ok(options))).await
    } else if path == Method::LIST_AND_WATCH.0 {
        let lists = |_: Request<()>| {
            ready(Ok(Response::new(
                plugin.devices().map(|items| Ok(List { items })),
            )))
        };
        Grpc::new(ProstCodec::default())
            .server_streaming(service_fn(lists), request)
            .await
    } else if path == Method::PREFER.0 {
        let each = |choice: &Choice| Ids {
            ids: plugin.prefer(choice),
        };
        answer(request, |asked: List<Choice>| {
            ready(Ok(List::from_iter(asked.items.iter().map(each))))
        })
        .await
    } else if path == Method::ALLOCATE.0 {
        answer(request, |asked: List<Ids>| allocate_each(plugin, asked)).await
    } else if path == Method::PRE_START.0 {
        answer(request, |asked: Ids| ready(plugin.pre_start(&asked.ids))).await
    } else {
        Status::unimplemented(path).into_http()
    }
}

async fn allocate_each(
    plugin: &impl DevicePlugin,
    containers: List<Ids>,
) -> Result<List<Allocation>> {
    let mut items = Vec::new();
    for container in containers.items {
        items.push(plugin.allocate(&container.ids).await?);
    }
    Ok(List { items })
}

async fn answer<Q, A, F>(
    request: http::Request<Incoming>,
    work: impl Fn(Q) -> F,
) -> http::Response<Body>
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    F: Future<Output = Result<A>>,
{
    let method = service_fn(|request: Request<Q>| {
        let outcome = work(request.into_inner());
        async {
            outcome
                .await
                .map(Response::new)
                .map_err(|error| Status::failed_precondition(format!("{error:#}")))
        }
    });
    Grpc::new(ProstCodec::default())
        .unary(method, request)
        .await
}
