//! A stand-in for `kubectl exec`, for agents that no kubelet runs. The `two-nodes` suite has the real one.
//!
//! It stands before the API server, which gets every other request, and speaks version 4 of the WebSocket protocol.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use kube::Client;
use serde_json::json;
use tempfile::NamedTempFile;
use tungstenite::Message;
use tungstenite::handshake::server::{Request, Response};

use crate::operator::{Deployment, railyard};

/// The server, which lasts until the tests end.
pub struct ExecStandIn {
    kubeconfig: NamedTempFile,
    namespace: String,
}

impl ExecStandIn {
    /// `on_node` gives the command `railyard on-node` of the pod with that name.
    pub fn start(
        deployment: &Deployment,
        on_node: impl Fn(&str) -> Command + Send + Sync + 'static,
    ) -> Self {
        let (listener, on_node) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(on_node));
        let cluster = json!({"server": format!("http://{}", listener.local_addr().unwrap())});
        let config = json!({
            "current-context": "lab", "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
        });
        let kubeconfig = NamedTempFile::new().unwrap();
        fs::write(&kubeconfig, config.to_string()).unwrap();
        thread::spawn(move || {
            for connection in listener.incoming() {
                let on_node = Arc::clone(&on_node);
                thread::spawn(move || serve(connection.unwrap(), &*on_node));
            }
        });
        Self {
            kubeconfig,
            namespace: deployment.cluster.namespace.clone(),
        }
    }

    /// `railyard` as an administrator whose requests come here.
    pub fn railyard(&self, arguments: &str) -> Command {
        let mut command = railyard(arguments);
        command
            .args(["-n", &self.namespace])
            .env("KUBECONFIG", self.kubeconfig.path());
        command
    }
}

fn serve(mut connection: TcpStream, on_node: &impl Fn(&str) -> Command) {
    let mut start = [0; 4096];
    let length = connection.peek(&mut start).unwrap();
    let start = String::from_utf8_lossy(&start[..length]).into_owned();
    let Some(path) = start.split(' ').nth(1) else {
        return;
    };
    if let Some((pod, query)) = path.split_once("/exec?") {
        assert!(
            query.contains("command=railyard&command=on-node") && query.contains("container=agent"),
            "{query}"
        );
        return exec(connection, on_node(pod.rsplit('/').next().unwrap()));
    }
    BufReader::new(&connection)
        .lines()
        .find(|line| line.as_ref().unwrap().is_empty());
    let get = async {
        Client::try_default()
            .await?
            .request_text(http::Request::get(path).body(Vec::new()).unwrap())
            .await
    };
    let body = crate::runtime().block_on(get).unwrap();
    write!(
        connection,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
}

/// The first byte of each message is its stream's number.
fn exec(connection: TcpStream, mut command: Command) {
    #[allow(clippy::result_large_err, reason = "the library's type")]
    let agree = |_: &Request, mut response: Response| {
        response.headers_mut().insert(
            "Sec-WebSocket-Protocol",
            "v4.channel.k8s.io".parse().unwrap(),
        );
        Ok(response)
    };
    let mut socket = tungstenite::accept_hdr(connection, agree).unwrap();
    let mut question = Vec::new();
    while !question.ends_with(b"\n") {
        if let Message::Binary(message) = socket.read().unwrap() {
            question.extend(&message[1..]);
        }
    }
    let mut process = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    _ = process.stdin.as_ref().unwrap().write_all(&question);
    let _still_open = process.stdin.take();
    let output = process.wait_with_output().unwrap();
    let status = json!({"status": if output.status.success() { "Success" } else { "Failure" }});
    for (stream, bytes) in [
        (1, output.stdout),
        (2, output.stderr),
        (3, status.to_string().into_bytes()),
    ] {
        socket
            .send(Message::binary([vec![stream], bytes].concat()))
            .unwrap();
    }
    _ = socket.close(None);
    while socket.read().is_ok() {}
}
