//! A proxy between the plugin and the real API server, which counts requests and breaks them on demand.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, LazyLock, Mutex, RwLock};
use std::thread;

use kube::client::Body;
use kube::{Client, Config};
use serde_json::json;
use tokio::runtime::Handle;

use crate::rig::Rig;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub accept: String,
    pub body: Vec<u8>,
}

/// What becomes of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Pass,
    /// The request lands, and the connection is dropped before the reply.
    LoseReply,
    /// The request lands, and the reply is 500.
    LandAndFail,
    /// The reply is 504, and it lands when [`Proxy::deliver`] says so.
    Delay,
    /// There is no reply, and it lands when [`Proxy::deliver`] says so.
    Stall,
    /// 429, with this many seconds in `Retry-After`.
    Throttle(u8),
    /// The request does not land, and the reply has this code and this reason.
    Refuse(u16, &'static str),
    /// The request does not land, and the reply is a load balancer's page with this code.
    Page(u16),
}

pub const EXPIRED_TOKEN: Fate = Fate::Refuse(410, "Expired");
pub const UNAUTHORIZED: Fate = Fate::Refuse(401, "Unauthorized");
pub const SERVER_ERROR: Fate = Fate::Refuse(500, "InternalError");

/// Decides each request's fate, and may rewrite it or hold it up first.
type Policy = Arc<dyn Fn(&mut Request) -> Fate + Send + Sync>;

#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

struct Shared {
    upstream: Client,
    policy: RwLock<Policy>,
    seen: Mutex<Vec<(String, Fate)>>,
    delayed: Mutex<Vec<Request>>,
}

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = support::runtime();
    let handle = runtime.handle().clone();
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

impl Proxy {
    /// Starts one before the lab's API server, and points the rig's kubeconfig at it.
    pub fn before(rig: &Rig) -> Self {
        Self::before_port(rig, 6443)
    }

    pub fn before_port(rig: &Rig, port: u16) -> Self {
        let upstream = RUNTIME.block_on(async {
            let mut config = Config::infer().await.unwrap();
            config.cluster_url = format!("https://127.0.0.1:{port}").parse().unwrap();
            config.default_retry = false;
            Client::try_from(config).unwrap()
        });
        let policy: Policy = Arc::new(|_| Fate::Pass);
        let proxy = Self(Arc::new(Shared {
            upstream,
            policy: policy.into(),
            seen: Mutex::default(),
            delayed: Mutex::default(),
        }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let kubeconfig = fs::read_to_string(rig.cluster().kubeconfig()).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        fs::write(
            rig.kubeconfig(),
            kubeconfig.replace("https://127.0.0.1:6443", &url),
        )
        .unwrap();
        let server = proxy.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.serve(&stream));
            }
        });
        proxy
    }

    pub fn set(&self, policy: impl Fn(&mut Request) -> Fate + Send + Sync + 'static) {
        *self.0.policy.write().unwrap() = Arc::new(policy);
    }

    /// Gives the next requests these fates, and all after them the last one.
    pub fn script(&self, fates: &[Fate]) {
        let (last, rest) = (
            *fates.last().unwrap(),
            Mutex::new(Vec::from(fates).into_iter()),
        );
        self.set(move |_| rest.lock().unwrap().next().unwrap_or(last));
    }

    /// The method and fate of each request since this was last asked. A GET of a collection is a LIST or CACHED_LIST.
    pub fn take_seen(&self) -> Vec<(String, Fate)> {
        std::mem::take(&mut self.0.seen.lock().unwrap())
    }

    pub fn take_methods(&self) -> Vec<String> {
        self.take_seen()
            .into_iter()
            .map(|(method, _)| method)
            .collect()
    }

    /// Lets those of the delayed requests land that `is_due` picks, and says how many did.
    pub fn deliver(&self, mut is_due: impl FnMut() -> bool) -> usize {
        let due: Vec<Request> = self
            .0
            .delayed
            .lock()
            .unwrap()
            .extract_if(.., |_| is_due())
            .collect();
        due.iter()
            .filter_map(|request| self.forward(request))
            .count()
    }

    /// The API server's reply; none while that is down.
    pub fn forward(&self, request: &Request) -> Option<(u16, Vec<u8>)> {
        let head = http::Request::builder()
            .method(request.method.as_str())
            .uri(&request.target);
        let head = head.header("accept", &request.accept);
        let request = head
            .header("content-type", "application/json")
            .body(Body::from(request.body.clone()))
            .unwrap();
        RUNTIME.block_on(async {
            let (head, body) = self.0.upstream.send(request).await.ok()?.into_parts();
            Some((
                head.status.as_u16(),
                body.collect_bytes().await.ok()?.to_vec(),
            ))
        })
    }

    fn serve(&self, mut stream: &TcpStream) -> Option<()> {
        let mut reader = BufReader::new(stream);
        loop {
            let mut request = read_request(&mut reader)?;
            let policy = self.0.policy.read().unwrap().clone();
            let fate = policy(&mut request);
            let method = match request.target.contains("labelSelector") {
                true if request.is_cached_list() => "CACHED_LIST",
                true => "LIST",
                false => &request.method,
            };
            self.0.seen.lock().unwrap().push((method.to_owned(), fate));
            if matches!(fate, Fate::Delay | Fate::Stall) {
                self.0.delayed.lock().unwrap().push(request.clone());
            }
            let (code, body) = match fate {
                Fate::Pass => self.forward(&request)?,
                Fate::LoseReply => return self.forward(&request).map(drop),
                Fate::LandAndFail => self
                    .forward(&request)
                    .map(|_| status(500, "InternalError"))?,
                Fate::Delay => status(504, "Timeout"),
                Fate::Stall => return reader.read_to_end(&mut Vec::new()).ok().map(drop),
                Fate::Throttle(_) => (429, b"Too many requests, please try again later.".into()),
                Fate::Refuse(code, reason) => status(code, reason),
                Fate::Page(code) => (code, b"<html>no backend</html>".into()),
            };
            let wait = if let Fate::Throttle(seconds) = fate {
                format!("Retry-After: {seconds}\r\n")
            } else {
                String::new()
            };
            let head = format!(
                "HTTP/1.1 {code} -\r\n{wait}Content-Length: {}\r\n\r\n",
                body.len()
            );
            stream.write_all(&[head.as_bytes(), &body].concat()).ok()?;
        }
    }
}

fn status(code: u16, reason: &str) -> (u16, Vec<u8>) {
    (
        code,
        json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason})
            .to_string()
            .into(),
    )
}

fn read_request(reader: &mut impl BufRead) -> Option<Request> {
    let head: Vec<String> = reader
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let mut words = head.first()?.split(' ').map(str::to_owned);
    let header = |name: &str| {
        head.iter()
            .find_map(|line| line.strip_prefix(name))
            .unwrap_or_default()
    };
    let mut body = vec![0; header("content-length: ").parse().unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    Some(Request {
        method: words.next()?,
        target: words.next()?,
        accept: header("accept: ").into(),
        body,
    })
}

impl Request {
    /// Makes a list come two Leases at a time, so that a few of them need the server's real tokens.
    pub fn shrink_pages(&mut self) {
        self.target = self.target.replace("limit=500", "limit=2");
    }

    pub fn is_cached_list(&self) -> bool {
        self.accept.contains("as=Table")
    }

    pub fn is_later_page(&self) -> bool {
        self.target.contains("continue=")
    }
}
