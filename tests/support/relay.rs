//! Showing the API server at another address, as kube-proxy or a load balancer does.

use std::io::copy;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

/// Joins each connection that `listener` accepts to `target`, for ever.
pub fn relay(listener: &TcpListener, target: &str) {
    for client in listener.incoming() {
        let (client, server) = (client.unwrap(), TcpStream::connect(target).unwrap());
        for (mut from, mut to) in [
            (client.try_clone().unwrap(), server.try_clone().unwrap()),
            (server, client),
        ] {
            thread::spawn(move || {
                _ = copy(&mut from, &mut to);
                _ = to.shutdown(Shutdown::Write);
            });
        }
    }
}
