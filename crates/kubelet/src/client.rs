//! Calling the kubelet, or a device plugin as the kubelet does.

use std::marker::PhantomData;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::Uri;
use http::uri::PathAndQuery;
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;
use tower::util::BoxService;

use crate::messages::{
    Allocation, Choice, Device, Ids, List, Options, PodResources, RegisterRequest,
};

const PATIENCE: Duration = Duration::from_secs(30);

/// A method's path, with the types of its question and its answer.
#[derive(Debug)]
pub struct Method<Question = (), Answer = ()>(
    pub(crate) &'static str,
    PhantomData<fn(Question) -> Answer>,
);

#[allow(missing_docs, reason = "the names are the protocol's")]
impl Method {
    pub const REGISTER: Method<RegisterRequest> = at("/v1beta1.Registration/Register");
    pub const LIST_POD_RESOURCES: Method<(), List<PodResources>> =
        at("/v1.PodResourcesLister/List");
    pub const OPTIONS: Method<(), Options> = at("/v1beta1.DevicePlugin/GetDevicePluginOptions");
    pub const LIST_AND_WATCH: Method<(), List<Device>> = at("/v1beta1.DevicePlugin/ListAndWatch");
    pub const PREFER: Method<List<Choice>, List<Ids>> =
        at("/v1beta1.DevicePlugin/GetPreferredAllocation");
    pub const ALLOCATE: Method<List<Ids>, List<Allocation>> = at("/v1beta1.DevicePlugin/Allocate");
    pub const PRE_START: Method<Ids> = at("/v1beta1.DevicePlugin/PreStartContainer");
}

const fn at<Question, Answer>(path: &'static str) -> Method<Question, Answer> {
    Method(path, PhantomData)
}

type Transport = BoxService<http::Request<Body>, http::Response<Incoming>, hyper::Error>;

/// One connection, which ends with the value and its streams.
#[derive(Debug)]
pub struct Client(SendRequest<Body>);

impl Client {
    /// Connects to a socket.
    pub async fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket)
            .await
            .with_context(|| format!("cannot connect to {socket:?}"))?;
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// Calls a method that answers once.
    pub async fn call<Q, A>(&self, method: Method<Q, A>, question: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let answer = async {
            self.watch(method, question)
                .await?
                .message()
                .await
                .map_err(explain)
        };
        timeout(PATIENCE, answer)
            .await
            .ok()
            .context("no answer came in time")??
            .context("the answer is empty")
    }

    /// Calls a method that answers with a stream.
    pub async fn watch<Q, A>(&self, method: Method<Q, A>, question: Q) -> Result<Streaming<A>>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let mut sender = self.0.clone();
        let transport = Transport::new(service_fn(move |request| sender.send_request(request)));
        let mut grpc = Grpc::with_origin(transport, Uri::from_static("http://localhost"));
        let path = PathAndQuery::from_static(method.0);
        let answer = grpc
            .server_streaming(Request::new(question), path, ProstCodec::default())
            .await;
        Ok(answer.map_err(explain)?.into_inner())
    }
}

fn explain(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}
