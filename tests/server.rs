//! The `server` example over loopback, with a real client.
#![cfg(not(any(loom, lean)))]

#[path = "../examples/server/app.rs"]
mod app;

use std::{io, net::SocketAddr, time::Duration};

use app::{ServerClock, Settings};
use clap::Parser;
use futures_util::future::join_all;
use permit_pool::clock::{Clock, ManualClock, TokioClock};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    task::{JoinHandle, JoinSet},
};
use tokio_util::sync::CancellationToken;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(30);

const FREE: &str = "";
const GOLD: &str = "gold";

#[derive(Debug)]
struct Answer {
    status: u16,
    retry_after: Option<u64>,
    body: String,
}

/// What a test changes in the example's own file.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 8)]
    limit: u32,
    #[arg(long, default_value_t = 16)]
    max_queued: u32,
    #[arg(long, default_value_t = 100)]
    work_ms: u32,
    #[arg(long, default_value_t = 60)]
    per_minute: u32,
    #[arg(long, default_value_t = 10)]
    burst: u32,
    #[arg(long)]
    trust: Vec<String>,
    #[arg(long)]
    dry_run: bool,
}

impl Options {
    fn settings(&self) -> Settings {
        let quota = |times| {
            format!(
                "{}/min, burst {}",
                self.per_minute * times,
                self.burst * times
            )
        };
        let mut file: toml::Value =
            toml::from_str(include_str!("../examples/server/server.toml")).unwrap();
        file["listen"] = "127.0.0.1:0".into();
        file["work_ms"] = self.work_ms.into();
        file["pool"]["limit"] = self.limit.into();
        file["pool"]["max_queued"] = self.max_queued.into();
        file["clients"]["free"] = quota(1u32).into();
        file["clients"]["gold"] = quota(10).into();
        file["clients"]["gold_keys"] = vec![GOLD].into();
        file["clients"]["trusted_proxies"] = self.trust.clone().into();
        file["clients"]["dry_run"] = self.dry_run.into();
        file.try_into().unwrap()
    }
}

struct Server {
    address: SocketAddr,
    client: reqwest::Client,
    shutdown: CancellationToken,
    task: JoinHandle<io::Result<()>>,
}

impl Server {
    async fn start(clock: impl ServerClock, options: &str) -> Self {
        let command = format!("server {options}");
        let settings = Options::parse_from(command.split_whitespace()).settings();
        let listener = TcpListener::bind(settings.listen).await.unwrap();
        let shutdown = CancellationToken::new();
        let signal = shutdown.clone().cancelled_owned();
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE);
        Self {
            address: listener.local_addr().unwrap(),
            client: client.build().unwrap(),
            shutdown,
            task: tokio::spawn(app::serve(listener, settings, clock, signal)),
        }
    }

    fn get(&self, path: &str, key: &str) -> impl Future<Output = Answer> + use<> {
        let mut request = self.client.get(format!("http://{}{path}", self.address));
        if key != FREE {
            request = request.header("x-api-key", key);
        }
        async {
            let response = request.send().await.expect("every request is answered");
            let retry_after = response.headers().get("retry-after");
            Answer {
                status: response.status().as_u16(),
                retry_after: retry_after.map(|wait| wait.to_str().unwrap().parse().unwrap()),
                body: response.text().await.unwrap(),
            }
        }
    }

    fn work(&self, key: &str) -> impl Future<Output = Answer> + use<> {
        self.get("/work", key)
    }

    async fn stats(&self) -> Value {
        serde_json::from_str(&self.get("/stats", FREE).await.body).unwrap()
    }

    /// Waits until `/stats` shows all of these fields.
    async fn shows(&self, fields: Value) {
        let (fields, since) = (fields.as_object().unwrap(), std::time::Instant::now());
        loop {
            let stats = self.stats().await;
            if fields.iter().all(|(name, value)| stats[name] == *value) {
                return;
            }
            assert!(since.elapsed() < PATIENCE, "{stats} never had {fields:?}");
        }
    }
}

/// Awaits `future`, and meanwhile ends each piece of work as soon as it has begun.
async fn while_working<T>(clock: &ManualClock, future: impl Future<Output = T>) -> T {
    let work = async {
        loop {
            if let Some(deadline) = clock.next_deadline() {
                clock.advance(deadline.saturating_sub(clock.now()));
            }
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        output = tokio::time::timeout(PATIENCE, future) => output.expect("nothing hangs"),
        never = work => never,
    }
}

fn count(answers: &[Answer], status: u16) -> usize {
    answers.iter().filter(|it| it.status == status).count()
}

#[tokio::test]
async fn ten_times_the_capacity_at_once_is_answered_or_refused() {
    let clock = ManualClock::new();
    let server = Server::start(clock.clone(), "--limit 4 --max-queued 8 --burst 1000").await;
    let requests: JoinSet<_> = (0..120).map(|_| server.work(FREE)).collect();

    // No time passes, so the refusals do not wait for any work to end.
    let full = json!({ "running": 4, "queued": 8, "refused": 108, "completed": 0 });
    server.shows(full).await;
    let answers = while_working(&clock, requests.join_all()).await;
    assert_eq!([200, 503].map(|status| count(&answers, status)), [12, 108]);

    let stats = server.stats().await;
    assert_eq!([&stats["running"], &stats["completed"]], [0, 12]);
    // The last four waited for two rounds of 100 ms.
    let ms = |times: &str| stats[times]["max"].as_f64().unwrap();
    assert!((93.0..=107.0).contains(&ms("running_ms")), "{stats}");
    assert!((186.0..=214.0).contains(&ms("queued_ms")), "{stats}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn ten_times_the_capacity_on_real_time_leaves_nothing_behind() {
    let options = "--limit 4 --max-queued 8 --work-ms 20 --burst 40 --per-minute 600";
    let server = Server::start(TokioClock::new(), options).await;
    let caller = async |key| {
        let mut answers = Vec::new();
        for _ in 0..10 {
            answers.push(server.work(key).await);
        }
        answers
    };
    let callers = [FREE, GOLD].into_iter().cycle().take(120).map(caller);
    let answers: Vec<_> = join_all(callers).await.into_iter().flatten().collect();

    let [served, limited, shed] = [200, 429, 503].map(|status| count(&answers, status));
    assert_eq!(served + limited + shed, 1200);
    assert!(served >= 12 && limited + shed > 0, "{served} were served");
    let books = json!({
        "running": 0, "queued": 0, "completed": served, "refused": shed, "cancelled": 0,
    });
    server.shows(books).await;
    assert_eq!(server.work(GOLD).await.status, 200);
}

#[tokio::test]
async fn retry_after_is_rounded_up_and_is_enough() {
    let clock = ManualClock::new();
    // A token each 2.4 seconds.
    let server = Server::start(clock.clone(), "--work-ms 0 --per-minute 25 --burst 1").await;
    let mut answers = Vec::new();
    for wait_ms in [0, 0, 400, 1999, 1] {
        clock.advance(Duration::from_millis(wait_ms));
        let answer = server.work(FREE).await;
        answers.push((answer.status, answer.retry_after));
    }
    let refused = |seconds| (429, Some(seconds));
    let served = (200, None);
    assert_eq!(
        answers,
        [served, refused(3), refused(2), refused(1), served]
    );
    // The pool never saw those three.
    server.shows(json!({ "completed": 2, "refused": 0 })).await;
}

#[tokio::test]
async fn each_tier_has_its_own_rate_and_an_unknown_key_has_none() {
    let server = Server::start(ManualClock::new(), "--work-ms 0 --burst 2 --max-queued 99").await;
    for (key, served) in [(FREE, 2), ("made-up", 0), (GOLD, 20)] {
        let answers = join_all((0..30).map(|_| server.work(key))).await;
        let counts = [200, 429].map(|status| count(&answers, status));
        assert_eq!(counts, [served, 30 - served], "with the key {key:?}");
    }
}

#[tokio::test]
async fn only_a_trusted_proxy_is_believed_and_a_dry_run_only_counts() {
    for (options, last, counter, count) in [
        ("", 429, "refused", 2),
        ("--trust 127.0.0.0/8", 429, "refused", 1),
        ("--dry-run", 200, "would_refuse", 2),
    ] {
        let options = format!("--work-ms 0 --burst 1 {options}");
        let (server, mut status) = (Server::start(ManualClock::new(), &options).await, 0);
        for client in ["192.0.2.1", "192.0.2.2", "192.0.2.2:80"] {
            let request = server.client.get(format!("http://{}/work", server.address));
            let response = request.header("x-forwarded-for", client).send().await;
            status = response.unwrap().status().as_u16();
        }
        assert_eq!(status, last);
        let page = server.get("/metrics", FREE).await.body;
        let series = format!(r#"_{counter}_total{{layer="clients",reason="over_rate"}} {count}"#);
        assert!(page.lines().any(|line| line.ends_with(&series)), "{page}");
    }
}

#[tokio::test]
async fn a_503_costs_the_client_no_token() {
    let clock = ManualClock::new();
    let server = Server::start(clock.clone(), "--limit 1 --max-queued 0 --burst 1").await;
    let _running = tokio::spawn(server.work(GOLD));
    server.shows(json!({ "running": 1 })).await;
    for _ in 0..3 {
        assert_eq!(server.work(FREE).await.status, 503);
    }
}

#[tokio::test]
async fn gold_overtakes_the_free_tier_in_the_queue() {
    let clock = ManualClock::new();
    let server = Server::start(clock.clone(), "--limit 1").await;
    let mut requests = JoinSet::new();
    for (queued, key) in [FREE, FREE, FREE, GOLD].into_iter().enumerate() {
        requests.spawn(server.work(key));
        let placed = json!({ "running": 1, "queued": queued });
        server.shows(placed).await;
    }
    for (completed, tier) in (1..).zip(["free", "gold", "free", "free"]) {
        clock.advance(Duration::from_millis(100));
        let answer = requests.join_next().await.unwrap().unwrap();
        assert_eq!(answer.body, format!("done, on the {tier} tier\n"));
        server.shows(json!({ "completed": completed })).await;
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_gives_its_place_back() {
    let server = Server::start(ManualClock::new(), "--limit 1").await;
    let requests: JoinSet<_> = (0..3).map(|_| server.work(FREE)).collect();
    server.shows(json!({ "running": 1, "queued": 2 })).await;
    drop(requests);
    let empty = json!({ "running": 0, "queued": 0, "cancelled": 3 });
    server.shows(empty).await;
}

#[tokio::test]
async fn shutdown_finishes_what_was_accepted_and_refuses_the_rest() {
    let clock = ManualClock::new();
    let server = Server::start(clock.clone(), "--limit 2").await;
    let accepted: JoinSet<_> = (0..5).map(|_| server.work(FREE)).collect();
    server.shows(json!({ "running": 2, "queued": 3 })).await;

    server.shutdown.cancel();
    server.shows(json!({ "closed": true })).await;
    let late = server.work(FREE).await;
    assert_eq!((late.status, &*late.body), (503, "the pool is closed\n"));
    assert!(!server.task.is_finished());

    let answers = while_working(&clock, accepted.join_all()).await;
    assert_eq!(count(&answers, 200), 5);
    while_working(&clock, server.task).await.unwrap().unwrap();
}
