//! Real servers on loopback, which end when they are dropped.
//!
//! The program is `$FLEET_SERVER`, or else `valkey-server` or `redis-server` from the PATH.

mod ports;
mod proxy;

use std::{
    env, fs, io,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

pub use ports::free_port;
pub use proxy::Proxy;
use redis::{Connection, FromRedisValue, InfoDict};
use tempfile::TempDir;

const HOW_TO_INSTALL: &str = "neither valkey-server nor redis-server is on the PATH. Install one, as with \
    `apt install valkey-server`, `apt install redis-server`, `dnf install valkey` or `brew install valkey`";

pub struct Server {
    program: PathBuf,
    options: Vec<String>,
    folder: TempDir,
    port: u16,
    child: Option<Child>,
}

/// The server's program, or an error that says how to get one.
pub fn program() -> io::Result<PathBuf> {
    let names = ["valkey-server", "redis-server"];
    let chosen = env::var_os("FLEET_SERVER").map(PathBuf::from);
    let found = chosen.or_else(|| names.iter().find_map(|name| which::which(name).ok()));
    found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, HOW_TO_INSTALL))
}

/// Panics unless `condition` comes true within 20 s.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(options: &[&str]) -> Self {
        let started = program().and_then(|program| Self::try_start(program, options));
        started.unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn try_start(program: PathBuf, options: &[&str]) -> io::Result<Self> {
        let mut server = Self {
            program,
            options: options.iter().map(|&option| option.to_owned()).collect(),
            folder: tempfile::tempdir()?,
            port: 0,
            child: None,
        };
        // Another process can take the port between our finding it and the server's binding it.
        let mut attempts = 1..5;
        loop {
            server.port = free_port()?;
            match server.launch() {
                Ok(()) => return Ok(server),
                Err(error) if attempts.next().is_none() => return Err(error),
                Err(_) => {}
            }
        }
    }

    fn launch(&mut self) -> io::Result<()> {
        let log = self.folder.path().join("log");
        let mut command = Command::new(&self.program);
        command
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stdout(fs::File::create(&log)?);
        let is_sentinel = self.options.iter().any(|option| option == "--sentinel");
        if is_sentinel {
            // It insists on a file to keep its state in.
            fs::write(self.folder.path().join("sentinel.conf"), "")?;
            command.arg("sentinel.conf");
        }
        command.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &self.port.to_string(),
            "--save",
            "",
        ]);
        if self
            .options
            .iter()
            .any(|option| option == "--cluster-enabled")
        {
            command.args(["--cluster-port", &free_port()?.to_string()]);
        }
        let child = self.child.insert(command.args(&self.options).spawn()?);
        // Its own log, and not a connection, which could reach someone else on that port.
        let deadline = Instant::now() + Duration::from_secs(20);
        let ready = match is_sentinel {
            true => "Sentinel ID is",
            false => "Ready to accept connections",
        };
        while !fs::read_to_string(&log)?.contains(ready) {
            if child.try_wait()?.is_some() || Instant::now() > deadline {
                self.stop();
                let log = fs::read_to_string(&log)?;
                return Err(io::Error::other(format!(
                    "the server did not start:\n{log}"
                )));
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Kills the server, which loses its data.
    pub fn stop(&mut self) {
        if let Some(mut child) = self.child.take() {
            // It fails only if the server has ended already.
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Starts it again on the same port, with no data.
    pub fn restart(&mut self) {
        self.stop();
        wait_until("the server's port is free", || self.launch().is_ok());
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> Connection {
        redis::Client::open(self.url())
            .unwrap()
            .get_connection()
            .unwrap()
    }

    /// Runs one command, given as its words.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        redis::cmd(words[0])
            .arg(&words[1..])
            .query(&mut self.connection())
            .unwrap()
    }

    /// Introduces two nodes of a cluster.
    pub fn meet(&self, other: &Self) {
        let [_, bus]: [String; 2] = other.run(&["CONFIG", "GET", "cluster-port"]);
        self.run(&[
            "CLUSTER",
            "MEET",
            "127.0.0.1",
            &other.port.to_string(),
            &bus,
        ])
    }

    /// One field of `INFO everything`.
    pub fn info<T: FromRedisValue>(&self, field: &str) -> Option<T> {
        self.run::<InfoDict>(&["INFO", "everything"]).get(field)
    }

    /// How many times a script has been called.
    pub fn script_calls(&self) -> u64 {
        let calls = |command| {
            let figures: String = self.info(command)?;
            figures
                .strip_prefix("calls=")?
                .split(',')
                .next()?
                .parse::<u64>()
                .ok()
        };
        ["cmdstat_evalsha", "cmdstat_eval"]
            .into_iter()
            .filter_map(calls)
            .sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A node that has yet to meet a cluster.
pub fn cluster_node() -> Server {
    let options =
        "--cluster-enabled yes --cluster-require-full-coverage no --repl-diskless-sync-delay 0";
    Server::start_with(&Vec::from_iter(options.split(' ')))
}

/// Three primaries, with a third of the slots each.
pub fn cluster() -> [Server; 3] {
    let nodes = [(); 3].map(|()| cluster_node());
    for (index, node) in nodes.iter().enumerate() {
        let [first, next] = [index, index + 1].map(|index| index * 16384 / 3);
        node.run::<()>(&[
            "CLUSTER",
            "ADDSLOTSRANGE",
            &first.to_string(),
            &(next - 1).to_string(),
        ]);
        nodes[..index].iter().for_each(|other| other.meet(node));
    }
    let is_ready = |node: &Server| {
        let info: String = node.run(&["CLUSTER", "INFO"]);
        info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
    };
    wait_until("the cluster is up", || nodes.iter().all(is_ready));
    nodes
}
