//! Real failovers, with members in processes of their own and their jobs counted from outside.

use std::{collections::HashMap, thread::sleep, time::Duration};

use test_servers::{Server, cluster, cluster_node, wait_until};

use crate::support::{
    LEEWAY,
    journal::{Journal, now},
    millis,
    worker::{Setup, Via, Work, Worker},
};

const LEASE: Duration = millis(2000);

fn wait_for_sync(replica: &Server) {
    let status = || replica.info::<String>("master_link_status");
    wait_until("the replica is in sync", || {
        status().as_deref() == Some("up")
    });
}

/// Two busy members share a limit of 6 through `fail_over`, and then a newcomer too. Members that
/// stayed on an old primary would lose their leases on the new one, and the newcomer run 6 more.
fn members_stay_one_fleet(url: String, via: Via, fail_over: impl FnOnce()) {
    let journal = Journal::new();
    let setup = Setup {
        via,
        lease: LEASE,
        ..Setup::new(url, 6)
    };
    let busy = |on_smol| {
        let worker = Worker::join(
            &journal,
            &Setup {
                on_smol,
                ..setup.clone()
            },
        );
        worker.run(Work::endless(6, 50));
        worker.wait_for_starts(1);
        worker
    };
    let (a, b) = (busy(false), busy(true));
    fail_over();
    sleep(2 * LEEWAY);
    let (settled, newcomer) = (now(), busy(false));
    sleep(LEASE + LEEWAY);
    for worker in [&a, &b, &newcomer] {
        worker.wait_for_starts(worker.starts().len() + 10);
    }
    assert_eq!((journal.peak_since(settled), journal.errors()), (6, vec![]));
}

/// A primary, its replica and their Sentinel.
fn watched() -> [Server; 3] {
    let primary = Server::start_with(&["--repl-diskless-sync-delay", "0"]);
    let port = &primary.port().to_string();
    let replica = Server::start_with(&["--replicaof", "127.0.0.1", port]);
    wait_for_sync(&replica);
    let sentinel = Server::start_with(&["--sentinel"]);
    sentinel.run::<()>(&["SENTINEL", "MONITOR", "main", "127.0.0.1", port, "1"]);
    wait_until("Sentinel can promote the replica", || {
        let replicas: redis::Value = sentinel.run(&["SENTINEL", "REPLICAS", "main"]);
        format!("{replicas:?}").contains(r#""ok""#)
    });
    wait_for_primary(&sentinel, &primary);
    [primary, replica, sentinel]
}

/// Until Sentinel names `primary`, and has reached it.
fn wait_for_primary(sentinel: &Server, primary: &Server) {
    wait_until("Sentinel names the primary", || {
        let named: HashMap<String, String> = sentinel.run(&["SENTINEL", "MASTER", "main"]);
        named["port"] == primary.port().to_string() && named["flags"] == "master"
    });
}

#[test]
fn members_follow_a_planned_failover_while_the_old_primary_still_takes_writes() {
    let [_primary, replica, sentinel] = watched();
    members_stay_one_fleet(sentinel.url(), Via::Sentinel, || {
        sentinel.run::<()>(&["SENTINEL", "FAILOVER", "main"]);
        wait_for_primary(&sentinel, &replica);
    });
}

#[test]
fn members_follow_sentinel_when_the_primary_dies() {
    let [mut primary, replica, sentinel] = watched();
    members_stay_one_fleet(sentinel.url(), Via::Sentinel, || {
        primary.stop();
        // Only meanwhile, so that a busy machine cannot cause a failover.
        let set = |millis| {
            sentinel.run::<()>(&["SENTINEL", "SET", "main", "down-after-milliseconds", millis])
        };
        set("1000");
        wait_for_primary(&sentinel, &replica);
        set("30000");
        wait_for_primary(&sentinel, &replica);
    });
}

#[test]
fn a_primary_that_is_slow_to_state_its_role_fails_no_join() {
    let ([primary, _replica, sentinel], journal) = (watched(), Journal::new());
    let setup = Setup {
        via: Via::Sentinel,
        ..Setup::new(sentinel.url(), 6)
    };
    // Longer than redis-rs waits for it.
    primary.run::<()>(&["CLIENT", "PAUSE", "1500"]);
    Worker::join(&journal, &setup);
}

#[test]
fn members_follow_a_clusters_failover() {
    let (mut nodes, replica) = (cluster(), cluster_node());
    let slot: usize = nodes[0].run(&["CLUSTER", "KEYSLOT", "fleet:workers"]);
    nodes.swap(0, slot * 3 / 16384);
    let id: String = nodes[0].run(&["CLUSTER", "MYID"]);
    nodes.iter().for_each(|node| replica.meet(node));
    let lists = |node: &Server, text| node.run::<String>(&["CLUSTER", "NODES"]).contains(text);
    wait_until("the replica knows its primary", || lists(&replica, &*id));
    replica.run::<()>(&["CLUSTER", "REPLICATE", &id]);
    wait_for_sync(&replica);
    wait_until("all know the replica", || {
        nodes.iter().all(|node| lists(node, "slave"))
    });

    members_stay_one_fleet(nodes[1].url(), Via::Cluster, || {
        nodes[0].stop();
        let set = |millis| {
            for node in [&nodes[1], &nodes[2], &replica] {
                node.run::<()>(&["CONFIG", "SET", "cluster-node-timeout", millis]);
            }
        };
        set("1000");
        let role = || replica.info::<String>("role");
        wait_until("the replica is promoted", || {
            role().as_deref() == Some("master")
        });
        set("15000");
    });
}
