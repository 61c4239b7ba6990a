//! A namespace of its own on the lab's API server.

use std::fs;
use std::path::{Path, PathBuf};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{lab, unique};

/// An administrator's view of one fresh Kubernetes namespace, and a kubeconfig that leads a plugin there.
pub struct Cluster {
    /// The namespace's name.
    pub namespace: String,
    /// A client, whose calls go through [`Cluster::block_on`].
    pub client: Client,
    runtime: Runtime,
    directory: TempDir,
}

impl Cluster {
    /// Makes the namespace and the kubeconfig.
    pub fn create() -> Self {
        let cluster = Self::in_namespace(&unique("test"));
        let metadata = ObjectMeta {
            name: Some(cluster.namespace.clone()),
            ..ObjectMeta::default()
        };
        let namespace = Namespace {
            metadata,
            ..Namespace::default()
        };
        cluster
            .block_on(Api::all(cluster.client.clone()).create(&PostParams::default(), &namespace))
            .unwrap();
        cluster
    }

    /// The same view of a namespace that others make.
    pub fn in_namespace(namespace: &str) -> Self {
        lab::require("LAB_CONTROL_PLANE", "the lab's etcd and kube-apiserver");
        let kubeconfig =
            fs::read_to_string(lab::require("KUBECONFIG", "the lab's kubeconfig")).unwrap();
        let runtime = crate::runtime();
        let client = runtime.block_on(Client::try_default()).unwrap();
        let cluster = Self {
            namespace: namespace.to_owned(),
            client,
            runtime,
            directory: tempfile::tempdir().unwrap(),
        };
        let kubeconfig = kubeconfig.replace(
            "namespace: railyard",
            &format!("namespace: {}", cluster.namespace),
        );
        fs::write(cluster.kubeconfig(), kubeconfig).unwrap();
        cluster
    }

    /// The kubeconfig's path.
    pub fn kubeconfig(&self) -> PathBuf {
        self.directory.path().join("kubeconfig")
    }

    /// Puts a copy of the kubeconfig where a config expects it.
    pub fn install_kubeconfig(&self, path: impl AsRef<Path>) {
        fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
        fs::copy(self.kubeconfig(), path).unwrap();
    }

    /// Waits for a call of the client.
    pub fn block_on<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }

    /// The namespace's Lease API.
    pub fn lease_api(&self) -> Api<Lease> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The namespace's Leases, by name.
    pub fn leases(&self) -> Vec<Lease> {
        self.block_on(self.lease_api().list(&ListParams::default()))
            .unwrap()
            .items
    }

    /// The Leases' `holderIdentity` values, sorted.
    pub fn holders(&self) -> Vec<String> {
        let mut holders: Vec<String> = self
            .leases()
            .into_iter()
            .filter_map(|lease| lease.spec?.holder_identity)
            .collect();
        holders.sort();
        holders
    }
}
