//! A stand-in for a language-model API. It enforces two quotas, tells a request's cost only in the
//! reply, and once makes everybody wait.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    extract::{self, State},
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
    routing::post,
};
use permit_pool::{Quota, RateLimiter, clock::StdClock};
use serde_json::json;
use tokio::{net::TcpListener, time::sleep};

/// Shortened, so that the batch takes seconds.
pub const MINUTE: Duration = Duration::from_millis(2_500);
const REQUESTS: Quota = Quota::new(500, MINUTE).burst(50);
const TOKENS: Quota = Quota::new(90_000, MINUTE).burst(9_000);
/// After this many answers, every request is refused for a while.
const WAIT_AFTER: usize = 1_000;

struct Account {
    requests: RateLimiter<StdClock>,
    tokens: RateLimiter<StdClock>,
    /// The id of each prompt that was charged for, a line each. As a real server's records would, it
    /// outlasts the client.
    bill: File,
    /// With those of earlier runs.
    answers: usize,
    wait: Duration,
    waits_until: Option<Instant>,
    usage: Usage,
}

/// What the server has counted in this run.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub over_quota: u32,
    pub told_to_wait: u32,
    requests: u32,
    tokens: u32,
    first_charge: Option<Instant>,
    /// From the first charge to the last, less the wait.
    span: Duration,
    /// How often the quotas were full: at the start, and after the wait.
    bursts: u32,
}

impl Usage {
    pub fn percent_of_requests(&self) -> f64 {
        self.percent(self.requests, REQUESTS)
    }

    pub fn percent_of_tokens(&self) -> f64 {
        self.percent(self.tokens, TOKENS)
    }

    fn percent(&self, used: u32, quota: Quota) -> f64 {
        let refilled = f64::from(quota.tokens()) * self.span.div_duration_f64(quota.period());
        let allowed = f64::from(self.bursts.max(1) * quota.burst_size()) + refilled;
        100.0 * f64::from(used) / allowed
    }
}

impl Account {
    /// Charges both quotas, or neither. A refusal says how long to stay away.
    fn charge(&mut self, cost: u32) -> Result<(), Duration> {
        let now = Instant::now();
        if let Some(until) = self.waits_until.filter(|&until| now < until) {
            self.usage.told_to_wait += 1;
            return Err(until - now);
        }
        let charged = self.requests.try_acquire(1).and_then(|()| {
            let tokens = self.tokens.try_acquire(cost);
            tokens.inspect_err(|_| self.requests.refund(1))
        });
        if let Err(refusal) = charged {
            self.usage.over_quota += 1;
            return Err(refusal.retry_after().unwrap_or(MINUTE));
        }

        self.usage.requests += 1;
        self.usage.tokens += cost;
        let waited = self.waits_until.map_or(Duration::ZERO, |_| self.wait);
        self.usage.bursts = 1 + u32::from(!waited.is_zero());
        self.usage.span = now - *self.usage.first_charge.get_or_insert(now) - waited;
        self.answers += 1;
        if self.answers == WAIT_AFTER {
            self.waits_until = Some(now + self.wait);
        }
        Ok(())
    }
}

pub struct Server {
    pub address: SocketAddr,
    account: Arc<Mutex<Account>>,
    bill: PathBuf,
}

impl Server {
    /// Serves on loopback until the program ends. It adds to `bill` if the batch `resumes`.
    pub async fn start(bill: &Path, resumes: bool, wait: Duration) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(bill)?;
        if !resumes {
            fs::write(bill, "")?;
        }
        let account = Arc::new(Mutex::new(Account {
            requests: RateLimiter::new(REQUESTS, StdClock::new()),
            tokens: RateLimiter::new(TOKENS, StdClock::new()),
            bill: file,
            answers: fs::read_to_string(bill)?.lines().count(),
            wait,
            waits_until: None,
            usage: Usage::default(),
        }));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let app = Router::new().route("/prompts/{id}", post(answer));
        tokio::spawn(axum::serve(listener, app.with_state(account.clone())).into_future());
        Ok(Self {
            address,
            account,
            bill: bill.to_owned(),
        })
    }

    pub fn usage(&self) -> Usage {
        self.account.lock().unwrap().usage
    }

    /// How often, in all the runs of this batch, it has charged for a prompt a second time.
    pub fn repeats(&self) -> io::Result<usize> {
        let bill = fs::read_to_string(&self.bill)?;
        let mut seen = HashSet::new();
        Ok(bill.lines().filter(|id| !seen.insert(*id)).count())
    }
}

async fn answer(
    State(account): State<Arc<Mutex<Account>>>,
    extract::Path(id): extract::Path<u32>,
    prompt: String,
) -> Result<Response, StatusCode> {
    // The prompt's tokens, and the answer's, which the client cannot know.
    let cost = prompt.len() as u32 / 4 + fastrand::u32(100..=280);
    {
        let mut account = account.lock().unwrap();
        if let Err(wait) = account.charge(cost) {
            // The header is in whole seconds, and rounding down would invite the client back too soon.
            let header = [(RETRY_AFTER, wait.as_secs_f64().ceil().to_string())];
            return Ok((StatusCode::TOO_MANY_REQUESTS, header).into_response());
        }
        let billed = account.bill.write_all(format!("{id}\n").as_bytes());
        billed.map_err(|_| StatusCode::INSUFFICIENT_STORAGE)?;
    }
    sleep(Duration::from_millis(fastrand::u64(20..=60))).await;
    let left = account.lock().unwrap().tokens.available();
    let text = prompt.to_uppercase();
    Ok(Json(json!({ "text": text, "tokens_used": cost, "tokens_left": left })).into_response())
}
