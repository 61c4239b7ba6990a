//! What the protocol relies on, asked of both stores alike.

use addresses::lease::{AddressKey, Holder, Lease, PodHolder, Revision, Stored};
use addresses::store::{AnyStore, Deletion, Query, Store};
use sandbox::Owner;
use support::{in_parallel, wait_until};

use crate::rig::{Rig, ip};

fn lease(space: &str, address: &str, container: &str, node: &str) -> Lease {
    let (container_id, ifname, network) = (
        container.parse().unwrap(),
        "net1".parse().unwrap(),
        "n".parse().unwrap(),
    );
    let pod = Some(model::Pod {
        namespace: "a b".into(),
        name: "ü,=\n".repeat(60),
        uid: None,
    });
    let pod_holder = PodHolder {
        owner: Owner {
            container_id,
            ifname,
            network,
        },
        pod,
        node: node.into(),
        machine_id: None,
        product_uuid: None,
        sandbox: None,
    };
    Lease::new(
        AddressKey::new(space, ip(address)),
        Holder::Pod(Box::new(pod_holder)),
    )
}

fn on_both(test: impl AsyncFn(&AnyStore)) {
    for rig in Rig::both() {
        rig.session(async |session| test(session.store).await);
    }
}

async fn created(store: &AnyStore, lease: &Lease) -> Revision {
    store.create(lease).await.unwrap().unwrap()
}

#[test]
fn a_lease_is_created_once_and_read_back_as_it_was_written() {
    on_both(async |store| {
        for (space, address) in [
            ("", "10.0.0.1"),
            ("", "::1"),
            ("Not/Valid", "fd00::"),
            ("blue", "10.0.0.1"),
        ] {
            let first = lease(space, address, &"c".repeat(255), &"n".repeat(253));
            assert_eq!(store.get(&first.address_key).await.unwrap(), None);
            let revision = created(store, &first).await;
            assert_eq!(
                store
                    .create(&lease(space, address, "other", "b"))
                    .await
                    .unwrap(),
                None
            );
            assert_eq!(
                store.get(&first.address_key).await.unwrap(),
                Some(Stored {
                    lease: first,
                    revision
                })
            );
        }
    });
}

#[test]
fn a_write_to_an_earlier_revision_misses() {
    on_both(async |store| {
        let first = lease("", "10.0.0.1", "a", "n");
        let (address_key, adopted) = (
            &first.address_key,
            Lease {
                adoptions: 1,
                ..first.clone()
            },
        );
        let old = created(store, &first).await;
        let new = store.replace(&adopted, &old).await.unwrap().unwrap();
        assert_eq!(store.replace(&first, &old).await.unwrap(), None);
        assert_eq!(
            store.delete(address_key, &old).await.unwrap(),
            Deletion::Changed
        );
        assert_eq!(
            store.get(address_key).await.unwrap().unwrap().lease,
            adopted
        );
        assert_eq!(
            store.delete(address_key, &new).await.unwrap(),
            Deletion::Done
        );

        assert_eq!(
            store.delete(address_key, &new).await.unwrap(),
            Deletion::Missing
        );
        assert_eq!(store.replace(&adopted, &new).await.unwrap(), None);
        assert_eq!(store.get(address_key).await.unwrap(), None);

        let successor = created(store, &first).await;
        for stale in [
            old,
            new.clone(),
            Revision {
                uid: new.uid,
                ..successor
            },
        ] {
            assert_eq!(
                store.delete(address_key, &stale).await.unwrap(),
                Deletion::Changed
            );
            assert_eq!(store.replace(&adopted, &stale).await.unwrap(), None);
        }
    });
}

#[test]
fn a_list_has_exactly_what_was_asked_for() {
    on_both(async |store| {
        let all = [
            lease("", "10.0.0.255", "a", "one"),
            lease("", "10.0.1.0", "b", "one"),
            lease("", "10.0.1.9", "a", "two"),
            lease("blue", "10.0.1.0", "c", "two"),
            lease("", "::a00:100", "c", "two"),
        ];
        for lease in &all {
            created(store, lease).await;
        }
        let within = |space: &str, span: &str| Query::Within(space.into(), span.parse().unwrap());
        for (query, expected) in [
            (Query::All, &[0, 1, 2, 3, 4][..]),
            (within("", "10.0.0.255-10.0.1.8"), &[0, 1]),
            (within("", "10.0.0.0/8"), &[0, 1, 2]),
            (within("blue", "10.0.0.0/18"), &[3]),
            (within("", "::/0"), &[4]),
            (Query::Node("one".into()), &[0, 1]),
            (
                Query::Owner(all[0].pod_holder().unwrap().owner.clone()),
                &[0, 2],
            ),
        ] {
            let listed = store.list(&query).await.unwrap();
            let positions = (0..all.len())
                .filter(|&position| listed.iter().any(|stored| stored.lease == all[position]));
            assert_eq!(
                (Vec::from_iter(positions).as_slice(), listed.len()),
                (expected, expected.len()),
                "{query:?}"
            );
        }
    });
}

#[test]
fn a_cached_list_comes_to_show_the_taken_addresses_of_its_space_and_span() {
    let taken = [
        ("", "10.0.0.9"),
        ("", "10.0.1.9"),
        ("", "fd00::a"),
        ("blue", "10.0.0.8"),
        ("Not/Valid", "fd00::b"),
    ];
    for rig in Rig::both() {
        for (space, address) in taken {
            rig.session(async |session| {
                created(session.store, &lease(space, address, "a", "n")).await
            });
        }
        let spans = [
            "10.0.0.0/25",
            "10.0.1.9-10.9.0.0",
            "fd00::/64",
            "10.0.0.0/8",
            "::/0",
        ];
        for ((space, address), span) in taken.into_iter().zip(spans) {
            let cached_list = || {
                rig.session(async |session| {
                    session
                        .list_cached(space, span.parse().unwrap())
                        .await
                        .unwrap()
                        .unwrap()
                })
            };
            wait_until("the server's cache has the Lease", || {
                !cached_list().is_empty()
            });
            assert_eq!(cached_list(), [ip(address)], "{span} of {space:?}");
        }
    }
}

#[test]
fn among_many_writers_at_once_exactly_one_wins() {
    for rig in Rig::both() {
        let own = |writer: u32| Lease {
            adoptions: writer,
            ..lease("", "10.0.0.1", "a", "n")
        };
        let winners =
            |outcomes: Vec<Option<Revision>>| Vec::from_iter(outcomes.into_iter().flatten());
        let create =
            |writer| rig.session(async |session| session.store.create(&own(writer)).await.unwrap());
        let created = winners(in_parallel(16, 0..16, create));
        assert_eq!(created.len(), 1);
        let replace = |writer| {
            rig.session(async |session| {
                session
                    .store
                    .replace(&own(writer), &created[0])
                    .await
                    .unwrap()
            })
        };
        assert_eq!(winners(in_parallel(16, 16..32, replace)).len(), 1);
    }
}
