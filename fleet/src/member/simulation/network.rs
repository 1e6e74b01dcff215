//! The real script on injected time, and the way to it and back.

use std::{sync::mpsc, time::Duration};

use redis::{Connection, PushInfo, Value};
use test_servers::Server;

use crate::{
    names::FleetNames,
    script,
    wire::{Reply, Request},
};

/// Where the server's clock starts, in microseconds.
pub(super) const SERVER_ORIGIN: u64 = 1_800_000_000_000_000;

/// A message arrives once, or on a faulty network, late, never or more than once.
pub(super) fn delays(random: &mut fastrand::Rng, is_faulty: bool) -> Vec<Duration> {
    let copies = match random.u8(..100) {
        0..2 if is_faulty => 0,
        2..10 if is_faulty => 3,
        _ => 1,
    };
    let delay = |_| {
        let longest = match random.u8(..100) {
            0..2 if is_faulty => 2_000_000,
            2..20 if is_faulty => 20_000,
            _ => 400,
        };
        Duration::from_micros(random.u64(100..longest))
    };
    (0..copies).map(delay).collect()
}

pub(super) struct Exchange {
    pub(super) subscriber: Connection,
    pub(super) stale_requests: u64,
    connection: Connection,
    pushes: mpsc::Receiver<PushInfo>,
    script_hash: String,
}

impl Exchange {
    /// Empties the server.
    pub(super) fn new(server: &Server) -> Self {
        server.run::<()>(&["FLUSHALL"]);
        let client = redis::Client::open(server.url() + "?protocol=3").unwrap();
        let mut subscriber = client.get_connection().unwrap();
        let (sender, pushes) = mpsc::channel();
        subscriber.set_push_sender(sender);
        let source = script::on_injected_time(script::EXCHANGE_BODY);
        Self {
            subscriber,
            stale_requests: 0,
            connection: server.connection(),
            pushes,
            script_hash: server.run(&["SCRIPT", "LOAD", &source]),
        }
    }

    /// Runs the script while the server's clock reads `time`.
    pub(super) fn call(&mut self, names: &FleetNames, request: &Request, time: u64) -> Reply {
        let mut command = redis::cmd("EVALSHA");
        request.write(names, command.arg(&self.script_hash));
        command.arg(time);
        let mut commands = redis::pipe();
        commands.atomic().add_command(command);
        // Expiry runs on real time.
        for key in &names.0 {
            commands.persist(key).ignore();
        }
        let (reply,): (Value,) = commands.query(&mut self.connection).unwrap();
        let reply = request.read(names, &reply).unwrap();
        self.stale_requests += u64::from(matches!(reply, Reply::Stale));
        reply
    }

    /// All that the subscriber has been sent since this was last called.
    pub(super) fn take_pushes(&mut self) -> Vec<PushInfo> {
        // Its reply comes after any notices that the script published.
        redis::cmd("PING").exec(&mut self.subscriber).unwrap();
        self.pushes.try_iter().collect()
    }
}
