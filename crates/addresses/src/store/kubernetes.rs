//! Leases in one namespace of the Kubernetes API.

use std::fmt::{self, Display};
use std::net::IpAddr;

use anyhow::{Context, Result};
use http::header::ACCEPT;
use kube::Resource;
use kube::api::{DeleteParams, GetParams, ListParams, PostParams, Preconditions};
use kube::core::{Request, Status};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::object::{self, Object};
use super::{Answer, ApiServer, Deletion, Fault, Query, Store, addresses_named, list_in_pages};
use crate::lease::{AddressKey, Lease, Revision, Stored};
use crate::set::Span;

const EXPIRED: u16 = 410;
/// What `kubectl get` asks for: a line for each object, of which the first cell is its name.
const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

#[derive(Deserialize)]
struct Table {
    /// Null if there are none. A list in a table's place lacks the key, and is refused.
    #[serde(deserialize_with = "Option::deserialize")]
    rows: Option<Vec<Row>>,
}

#[derive(Deserialize)]
struct Row {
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
        match self
            .server
            .send(
                self.leases()
                    .await?
                    .create(&PostParams::default(), body(lease, None)?),
            )
            .await?
        {
            Ok(created) => Ok(Some(object::revision_of(&created))),
            Err(status) if status.is_already_exists() => Ok(None),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    async fn get(&self, address_key: &AddressKey) -> Answer<Option<Stored>> {
        match self
            .server
            .send(
                self.leases()
                    .await?
                    .get(&address_key.name(), &GetParams::default()),
            )
            .await?
        {
            Ok(found) => Ok(Some(object::decode_at(address_key.clone(), &found))),
            Err(status) if status.is_not_found() => Ok(None),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    // Only the UID in the body keeps a PUT from creating a Lease that is missing.
    async fn replace(&self, lease: &Lease, revision: &Revision) -> Answer<Option<Revision>> {
        let body = body(lease, Some(revision))?;
        match self
            .server
            .send(self.leases().await?.replace(
                &lease.address_key.name(),
                &PostParams::default(),
                body,
            ))
            .await?
        {
            Ok(replaced) => Ok(Some(object::revision_of(&replaced))),
            Err(status) if status.is_conflict() || status.is_not_found() => Ok(None),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    async fn delete(&self, address_key: &AddressKey, revision: &Revision) -> Answer<Deletion> {
        let Revision {
            uid,
            resource_version,
        } = revision.clone();
        let preconditions = Preconditions {
            uid: Some(uid),
            resource_version: Some(resource_version),
        };
        let parameters = DeleteParams::default().preconditions(preconditions);
        match self
            .server
            .send(
                self.leases()
                    .await?
                    .delete(&address_key.name(), &parameters),
            )
            .await?
        {
            Ok(IgnoredAny) => Ok(Deletion::Done),
            Err(status) if status.is_not_found() => Ok(Deletion::Missing),
            Err(status) if status.is_conflict() => Ok(Deletion::Changed),
            Err(status) => Err(self.unexpected(&status)),
        }
    }

    async fn list(&self, query: &Query) -> Answer<Vec<Stored>> {
        let fetch = async |parameters: &ListParams| {
            match self
                .server
                .send(self.leases().await?.list(parameters))
                .await?
            {
                Ok(page) => Ok(page),
                // The token that comes with this refusal would go on in another snapshot.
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
            .header(ACCEPT, AS_TABLE);
        match self
            .server
            .send(
                request
                    .body(Vec::new())
                    .map_err(kube::core::request::Error::BuildRequest),
            )
            .await?
        {
            Ok(Table { rows }) => Ok(addresses_named(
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
