//! A stand-in for a language-model API. It counts requests in fixed windows and tokens in a bucket,
//! tells a request's cost only in the reply, and once makes everybody wait.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::Write,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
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

/// Shortened, so that the batch takes seconds. The windows are the minutes since 1970.
pub const MINUTE: Duration = Duration::from_millis(WINDOW);
const WINDOW: u64 = 2_000;
const REQUESTS_IN_WINDOW: usize = 300;
const TOKENS: Quota = Quota::new(90_000, MINUTE).burst(9_000);
/// After this many answers, every request is refused for a while.
const WAIT_AFTER: usize = 1_000;

/// Times are in milliseconds since 1970.
struct Account {
    /// Each prompt that was charged for, and when.
    charges: Vec<(u32, u64)>,
    /// The same, a line each. As a real server's records would, it outlasts the client.
    bill: File,
    /// How many of the charges are from earlier runs.
    earlier: usize,
    tokens: RateLimiter<StdClock>,
    wait: u64,
    over_quota: usize,
    told_to_wait: usize,
}

/// What the server has counted in this run.
pub struct Usage {
    pub answered: usize,
    pub over_quota: usize,
    pub told_to_wait: usize,
    /// Of the windows that this run had from start to end, and that the wait left alone, if any.
    pub percent_of_requests: Option<f64>,
    /// How often, in all the runs of this batch, it has charged for a prompt a second time.
    pub repeats: usize,
}

impl Account {
    fn requests_in(&self, window: u64) -> usize {
        let charges = self.charges.iter();
        charges.filter(|(_, at)| at / WINDOW == window).count()
    }

    /// Its start and its end, once it has started.
    fn wait(&self) -> Option<(u64, u64)> {
        let &(_, start) = self.charges.get(WAIT_AFTER - 1)?;
        Some((start, start + self.wait))
    }

    /// Charges both quotas, or neither. A refusal says how long to stay away.
    fn charge(&mut self, id: u32, cost: u32, now: u64) -> Result<(), Duration> {
        if let Some((_, end)) = self.wait().filter(|&(_, end)| now < end) {
            self.told_to_wait += 1;
            return Err(Duration::from_millis(end - now));
        }
        let charged = match self.requests_in(now / WINDOW) {
            REQUESTS_IN_WINDOW.. => Err(Duration::from_millis(WINDOW - now % WINDOW)),
            _ => (self.tokens.try_acquire(cost)).map_err(|no| no.retry_after().unwrap_or(MINUTE)),
        };
        match charged {
            Ok(()) => self.charges.push((id, now)),
            Err(_) => self.over_quota += 1,
        }
        charged
    }

    fn percent_of_requests(&self) -> Option<f64> {
        let own = &self.charges[self.earlier..];
        let whole = own.first()?.1 / WINDOW + 1..own.last()?.1 / WINDOW;
        let is_waited = |window: &u64| {
            (self.wait())
                .is_some_and(|(start, end)| (start / WINDOW..=end / WINDOW).contains(window))
        };
        let windows = Vec::from_iter(whole.filter(|window| !is_waited(window)));
        let used: usize = windows.iter().map(|&it| self.requests_in(it)).sum();
        let allowed = windows.len() * REQUESTS_IN_WINDOW;
        (allowed > 0).then(|| 100.0 * used as f64 / allowed as f64)
    }
}

pub struct Server {
    pub address: SocketAddr,
    account: Arc<Mutex<Account>>,
}

impl Server {
    /// Serves on loopback until the program ends. It adds to `bill` if the batch `resumes`.
    pub async fn start(bill: &Path, resumes: bool, wait: Duration) -> Result<Self> {
        let file = File::options().create(true).append(true).open(bill)?;
        if !resumes {
            fs::write(bill, "")?;
        }
        let charge = |line: &str| {
            let (id, at) = line.split_once(' ')?;
            id.parse().ok().zip(at.parse().ok())
        };
        let charges: Option<Vec<_>> = fs::read_to_string(bill)?.lines().map(charge).collect();
        let charges = charges.with_context(|| format!("{} is not a bill", bill.display()))?;
        let account = Arc::new(Mutex::new(Account {
            earlier: charges.len(),
            charges,
            bill: file,
            tokens: RateLimiter::new(TOKENS, StdClock::new()),
            wait: wait.as_millis().try_into()?,
            over_quota: 0,
            told_to_wait: 0,
        }));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let app = Router::new().route("/prompts/{id}", post(answer));
        tokio::spawn(axum::serve(listener, app.with_state(account.clone())).into_future());
        Ok(Self { address, account })
    }

    pub fn usage(&self) -> Usage {
        let account = self.account.lock().unwrap();
        let ids = HashSet::<u32>::from_iter(account.charges.iter().map(|&(id, _)| id));
        Usage {
            answered: account.charges.len() - account.earlier,
            over_quota: account.over_quota,
            told_to_wait: account.told_to_wait,
            percent_of_requests: account.percent_of_requests(),
            repeats: account.charges.len() - ids.len(),
        }
    }
}

async fn answer(
    State(account): State<Arc<Mutex<Account>>>,
    extract::Path(id): extract::Path<u32>,
    prompt: String,
) -> Result<Response, StatusCode> {
    // The prompt's tokens, and the answer's, which the client cannot know.
    let cost = prompt.len() as u32 / 4 + fastrand::u32(100..=280);
    let quota = {
        let mut account = account.lock().unwrap();
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = since_1970.as_millis() as u64;
        let charged = account.charge(id, cost, now);
        let left = REQUESTS_IN_WINDOW.saturating_sub(account.requests_in(now / WINDOW));
        let reset = WINDOW - now % WINDOW;
        let quota = [
            ("x-ratelimit-remaining-requests", left.to_string()),
            ("x-ratelimit-reset-requests", format!("{reset}ms")),
        ];
        if let Err(wait) = charged {
            // The header is in whole seconds, and rounding down would invite the client back too soon.
            let delay = [(RETRY_AFTER, wait.as_secs_f64().ceil().to_string())];
            return Ok((StatusCode::TOO_MANY_REQUESTS, quota, delay).into_response());
        }
        let billed = account.bill.write_all(format!("{id} {now}\n").as_bytes());
        billed.map_err(|_| StatusCode::INSUFFICIENT_STORAGE)?;
        quota
    };
    sleep(Duration::from_millis(fastrand::u64(20..=60))).await;
    let left = account.lock().unwrap().tokens.available();
    let tokens = [("x-ratelimit-remaining-tokens", left.to_string())];
    let body = Json(json!({ "text": prompt.to_uppercase(), "tokens_used": cost }));
    Ok((quota, tokens, body).into_response())
}
