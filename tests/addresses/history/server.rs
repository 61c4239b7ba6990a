//! A second API server on the lab's etcd, which a test may kill without disturbing the others.

use std::process::{Child, Command, Stdio};

use support::{lab, wait_until};

use crate::proxy::{Proxy, Request};

pub struct SpareServer(Child);

impl SpareServer {
    pub const PORT: u16 = 6444;

    pub fn start() -> Self {
        let mut command = Command::new(lab::require("LAB_APISERVER", "the lab's control plane"));
        command.arg(format!("--secure-port={}", Self::PORT)).stdout(Stdio::null()).stderr(Stdio::null());
        Self(command.spawn().unwrap())
    }

    /// `kill -9`, and a new process.
    pub fn restart(&mut self) {
        self.stop();
        *self = Self::start();
    }

    pub fn wait_until_ready(&mut self, proxy: &Proxy) {
        let request = Request { method: "GET".into(), target: "/readyz".into(), ..Request::default() };
        wait_until("the second API server is ready", || {
            assert_eq!(self.0.try_wait().unwrap(), None, "the second API server has exited");
            proxy.forward(&request).is_some_and(|(code, _)| code == 200)
        });
    }

    fn stop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Drop for SpareServer {
    fn drop(&mut self) {
        self.stop();
    }
}
