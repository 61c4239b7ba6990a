//! One resource's socket, and its registration with whichever kubelet is running.

use std::fs;
use std::future::pending;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kubelet::Client;
use kubelet::messages::{RegisterRequest, VERSION};
use tokio::net::UnixListener;
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

use super::node_files::Host;
use super::plugin::Plugin;
use crate::resources::config::ResourceName;
use crate::resources::offer::Resource;

/// How long the kubelet has to start watching. Registering again meanwhile would make it drop the first connection.
const WATCH_TIMEOUT: Duration = Duration::from_secs(15);
/// How long an empty list is shown before the socket goes. Otherwise the Node keeps the capacity for five minutes.
const FAREWELL: Duration = Duration::from_secs(1);
const REMEDY: &str =
    "start the kubelet, name its folder in --kubelet-dir, or pass --no-device-plugin";

/// Tells one file from the next of the same name, which may get the same inode.
type FileIdentity = (u64, i64, i64);

fn identity(path: &Path) -> Option<FileIdentity> {
    path.metadata()
        .ok()
        .map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}

/// The thread that answers the kubelet, so that no sweep or rebind can hold up a pod's admission.
pub struct Server {
    runtime: Handle,
    kubelet_dir: PathBuf,
    host: Arc<Host>,
}

impl Server {
    pub fn start(kubelet_dir: &Path, host: Arc<Host>) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let server = Self {
            runtime: runtime.handle().clone(),
            kubelet_dir: kubelet_dir.to_owned(),
            host,
        };
        thread::Builder::new().spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(server)
    }

    pub fn socket(&self, name: ResourceName) -> Socket {
        // A socket's path holds 107 bytes, and a resource's name may be longer.
        let file = format!(
            "railyard-{:016x}.sock",
            sandbox::digest(&[name.as_str()]) >> 64
        );
        let path = self.kubelet_dir.join(kubelet::PLUGINS).join(&file);
        let plugin = Arc::new(Plugin::new(name, Arc::clone(&self.host)));
        Socket {
            plugin,
            file,
            path,
            listening: None,
            registered: None,
            emptied: None,
        }
    }
}

pub struct Socket {
    pub plugin: Arc<Plugin>,
    file: String,
    path: PathBuf,
    listening: Option<(AbortHandle, Option<FileIdentity>)>,
    /// With which kubelet's socket, and when.
    registered: Option<(Option<FileIdentity>, Instant)>,
    emptied: Option<Instant>,
}

impl Socket {
    /// Shows the kubelet this state of the resource, listening and registering anew if that is needed.
    pub async fn offer(&mut self, resource: Resource, server: &Server) -> Result<()> {
        self.emptied = None;
        // Now, so that no admission waits for it.
        let copied = server.host.copy_command();
        self.plugin.set(resource);
        let outcome = async {
            self.listen(server)
                .with_context(|| format!("cannot listen on {:?} ({REMEDY})", self.path))?;
            self.register(&server.kubelet_dir.join(kubelet::REGISTRATION))
                .await
        };
        outcome
            .await
            .with_context(|| self.plugin.name.clone())
            .and(copied)
    }

    /// Empties the resource. Returns whether the socket is still needed to say so.
    pub fn withdraw(&mut self) -> bool {
        self.plugin.set(Resource::default());
        self.emptied.get_or_insert_with(Instant::now).elapsed() < FAREWELL
    }

    fn is_in_place(&self) -> bool {
        self.listening
            .as_ref()
            .is_some_and(|(_, file)| file.is_some() && *file == identity(&self.path))
    }

    /// A kubelet that starts removes every socket.
    fn listen(&mut self, server: &Server) -> Result<()> {
        if self.is_in_place() {
            return Ok(());
        }
        self.close();
        _ = fs::remove_file(&self.path);
        let _inside = server.runtime.enter();
        let listener = UnixListener::bind(&self.path)?;
        fs::set_permissions(&self.path, fs::Permissions::from_mode(0o600))?;
        let task = server
            .runtime
            .spawn(kubelet::serve(listener, Arc::clone(&self.plugin)));
        self.listening = Some((task.abort_handle(), identity(&self.path)));
        Ok(())
    }

    async fn register(&mut self, kubelet: &Path) -> Result<()> {
        let present = identity(kubelet);
        let holds = |(then, when): (_, Instant)| {
            then == present && (self.plugin.is_watched() || when.elapsed() < WATCH_TIMEOUT)
        };
        if self.registered.is_some_and(holds) {
            return Ok(());
        }
        let resource_name = self.plugin.name.to_string();
        let request = RegisterRequest {
            version: VERSION.into(),
            endpoint: self.file.clone(),
            resource_name,
        };
        let client = Client::connect(kubelet)
            .await
            .with_context(|| format!("no kubelet listens ({REMEDY})"))?;
        client
            .register(request)
            .await
            .context("the kubelet did not register it")?;
        log::info!("registered {} with the kubelet", self.plugin.name);
        self.registered = Some((present, Instant::now()));
        Ok(())
    }

    fn close(&mut self) {
        if self.is_in_place() {
            _ = fs::remove_file(&self.path);
        }
        self.listening.take().inspect(|(task, _)| task.abort());
        self.registered = None;
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.close();
    }
}
