//! Leases in one namespace of the Kubernetes API.

use std::fmt::{self, Display};
use std::net::IpAddr;

use anyhow::{Context, Result};
use http::header::ACCEPT;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::Resource;
use kube::api::{DeleteParams, GetParams, ListParams, PostParams, Preconditions};
use kube::core::{Request, Status};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::object::{self, Object};
use super::{Answer, ApiServer, Deletion, Fault, Query, Store, addresses_named, list_in_pages};
use crate::deadline::Deadline;
use crate::lease::{AddressKey, Lease, Revision, Stored};
use crate::protocol::retry;
use crate::set::Span;

const VERBS: [&str; 5] = ["get", "list", "create", "update", "delete"];
const EXPIRED: u16 = 410;
/// What `kubectl get` asks for: a line for each object, with the name in the first cell.
const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

#[derive(Deserialize)]
struct NameTable {
    /// Null if no Lease matches. A plain list lacks the key, and is refused.
    #[serde(deserialize_with = "Option::deserialize")]
    rows: Option<Vec<NameRow>>,
}

#[derive(Deserialize)]
struct NameRow {
    cells: Vec<Value>,
}

/// The store of a cluster. Each request is one round trip, and a list one for each 500 Leases.
pub struct LeaseStore {
    server: ApiServer,
}

impl LeaseStore {
    /// The Leases in the server's namespace.
    pub fn new(server: ApiServer) -> Self {
        Self { server }
    }

    /// The server, for other requests on the same connection.
    pub fn server(&self) -> &ApiServer {
        &self.server
    }

    /// The verbs on Leases that the protocol needs and the credential lacks. Asking stores nothing.
    pub async fn missing_rights(&self, deadline: &Deadline) -> Result<Vec<&'static str>> {
        let mut missing = Vec::new();
        for verb in VERBS {
            if !retry(self, deadline, || self.is_allowed(verb)).await? {
                missing.push(verb);
            }
        }
        Ok(missing)
    }

    async fn is_allowed(&self, verb: &str) -> Answer<bool> {
        let namespace = self.server.namespace().await?;
        let review = json!({"spec": {"resourceAttributes": {
            "group": "coordination.k8s.io",
            "resource": "leases",
            "namespace": namespace,
            "verb": verb,
        }}});
        let body = review.to_string().into_bytes();
        let request = Request::new(SelfSubjectAccessReview::url_path(&(), None))
            .create(&PostParams::default(), body);
        match self.server.send::<SelfSubjectAccessReview>(request).await? {
            Ok(review) => Ok(review.status.is_some_and(|status| status.allowed)),
            Err(status) => Err(self
                .server
                .unexpected(&status, "see that it serves authorization.k8s.io/v1")),
        }
    }

    async fn leases(&self) -> Result<Request> {
        Ok(Request::new(Object::url_path(
            &(),
            Some(self.server.namespace().await?),
        )))
    }

    fn unexpected(&self, status: &Status) -> Fault {
        self.server.unexpected(
            status,
            "see that the kubeconfig's namespace exists and takes Leases",
        )
    }
}

fn body(lease: &Lease, revision: Option<&Revision>) -> Result<Vec<u8>> {
    serde_json::to_vec(&object::encode(lease, revision)).context("cannot encode a Lease")
}

impl Display for LeaseStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.server.fmt(formatter)
    }
}

impl Store for LeaseStore {
    async fn create(&self, lease: &Lease) -> Answer<Option<Revision>> {
        let request = self
            .leases()
            .await?
            .create(&PostParams::default(), body(lease, None)?);
        match self.server.send(request).await? {
            Ok(created) => Ok(Some(object::revision_of(&created))),
            Err(status) if status.is_already_exists() => Ok(None),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    async fn get(&self, address_key: &AddressKey) -> Answer<Option<Stored>> {
        let request = self
            .leases()
            .await?
            .get(&address_key.name(), &GetParams::default());
        match self.server.send(request).await? {
            Ok(found) => Ok(Some(object::decode_at(address_key.clone(), &found))),
            Err(status) if status.is_not_found() => Ok(None),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    // Only the UID in the body keeps a PUT from creating a Lease that is missing.
    async fn replace(&self, lease: &Lease, revision: &Revision) -> Answer<Option<Revision>> {
        let body = body(lease, Some(revision))?;
        let request =
            self.leases()
                .await?
                .replace(&lease.address_key.name(), &PostParams::default(), body);
        match self.server.send(request).await? {
            Ok(replaced) => Ok(Some(object::revision_of(&replaced))),
            Err(status) if status.is_conflict() || status.is_not_found() => Ok(None),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    async fn delete(&self, address_key: &AddressKey, revision: &Revision) -> Answer<Deletion> {
        let preconditions = Preconditions {
            uid: Some(revision.uid.clone()),
            resource_version: Some(revision.resource_version.clone()),
        };
        let parameters = DeleteParams::default().preconditions(preconditions);
        let request = self
            .leases()
            .await?
            .delete(&address_key.name(), &parameters);
        match self.server.send(request).await? {
            Ok(IgnoredAny) => Ok(Deletion::Done),
            Err(status) if status.is_not_found() => Ok(Deletion::Missing),
            Err(status) if status.is_conflict() => Ok(Deletion::Changed),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    async fn list(&self, query: &Query) -> Answer<Vec<Stored>> {
        let fetch = async |parameters: &ListParams| {
            let request = self.leases().await?.list(parameters);
            match self.server.send(request).await? {
                Ok(page) => Ok(page),
                // The token that comes with this refusal would continue in another snapshot.
                Err(status) if status.code == EXPIRED => Err(Fault::not_done(status.message)),
                Err(status) => Err(self.unexpected(&status)),
            }
        };
        let keep =
            |object: Object| object::decode(&object).filter(|stored| query.matches(&stored.lease));
        list_in_pages(
            ListParams::default().labels(&object::selector(query)),
            fetch,
            keep,
        )
        .await
    }

    // Version 0 is answered from the server's cache, so etcd is not asked.
    async fn list_cached(&self, space: &str, span: Span) -> Answer<Vec<IpAddr>> {
        let selector = object::selector(&Query::Within(space.to_owned(), span));
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([
                ("labelSelector", &*selector),
                ("resourceVersion", "0"),
                ("includeObject", "None"),
            ])
            .finish();
        let request = http::Request::get(format!("{}?{query}", self.leases().await?.url_path))
            .header(ACCEPT, AS_TABLE)
            .body(Vec::new())
            .map_err(kube::core::request::Error::BuildRequest);
        match self.server.send(request).await? {
            Ok(NameTable { rows }) => Ok(addresses_named(
                space,
                span,
                rows.iter()
                    .flatten()
                    .filter_map(|row| row.cells.first()?.as_str()),
            )),
            Err(status) => Err(self.unexpected(&status)),
        }
    }
}
