//! A batch client whose estimates are 25% too low, against an API with two quotas, on virtual time.
//! `cargo test --test batch -- --nocapture` prints the figures that are in `docs/quotas.md`.
//!
//! It sends 5,000 prompts of 150 to 450 tokens and 1 to 3 s, 20 at a time. The server has a token bucket
//! for 500 requests a minute, and one for 90,000 tokens. It charges as a request arrives, charges
//! nothing for a refusal, and says what remains as it replies. Every client retries after the server's
//! `Retry-After`.
#![cfg(not(loom))]

use std::{cell::RefCell, time::Duration};

use permit_pool::{
    Backoff, Meter, Outcome, Pool, Quota, Report, Retry, Verdict, clock::TokioClock,
};
use tokio::time::{Instant, sleep};

const TOKENS: Meter = Meter::new("tokens");
const PROMPTS: usize = 5_000;
const REQUESTS_A_MINUTE: u32 = 500;
const REQUEST_BURST: u32 = 50;
const TOKENS_A_MINUTE: u32 = 90_000;
const TOKEN_BURST: u32 = 9_000;

/// The server's own arithmetic, so that the crate does not mark its own work.
struct Bucket {
    per_second: f64,
    burst: f64,
    level: f64,
    filled_at: Instant,
    taken: f64,
}

impl Bucket {
    fn new(per_minute: u32, burst: u32) -> Self {
        Self {
            per_second: f64::from(per_minute) / 60.0,
            burst: burst.into(),
            level: burst.into(),
            filled_at: Instant::now(),
            taken: 0.0,
        }
    }

    fn refill(&mut self) -> f64 {
        let gained = self.per_second * self.filled_at.elapsed().as_secs_f64();
        self.filled_at = Instant::now();
        self.level = self.burst.min(self.level + gained);
        self.level
    }

    fn seconds_until(&mut self, cost: u32) -> f64 {
        (f64::from(cost) - self.refill()) / self.per_second
    }

    fn take(&mut self, cost: u32) {
        self.level -= f64::from(cost);
        self.taken += f64::from(cost);
    }

    /// What was taken, as a percentage of the most that could have been.
    fn percent_used(&self, span: Duration) -> f64 {
        100.0 * self.taken / (self.burst + self.per_second * span.as_secs_f64())
    }
}

struct Api {
    requests: Bucket,
    tokens: Bucket,
    refused: u32,
}

#[derive(Clone, Copy)]
struct Prompt {
    cost: u32,
    latency: Duration,
}

struct Answer {
    used: u32,
    left: u32,
}

struct Busy {
    wait: Duration,
}

/// The API charges the true cost as a request arrives, and tells it only in the reply.
async fn ask(api: &RefCell<Api>, prompt: Prompt) -> Result<Answer, Busy> {
    let wait = {
        let api = &mut *api.borrow_mut();
        let wait = (api.requests.seconds_until(1)).max(api.tokens.seconds_until(prompt.cost));
        if wait > 0.0 {
            api.refused += 1;
        } else {
            api.requests.take(1);
            api.tokens.take(prompt.cost);
        }
        wait
    };
    if wait > 0.0 {
        sleep(Duration::from_millis(50)).await;
        // As in `Retry-After`, whole seconds.
        let wait = Duration::from_secs_f64(wait.ceil());
        return Err(Busy { wait });
    }
    sleep(prompt.latency).await;
    Ok(Answer {
        used: prompt.cost,
        left: api.borrow_mut().tokens.refill() as u32,
    })
}

#[derive(Clone, Copy, Debug)]
struct Client {
    /// True costs, and delays.
    reports: bool,
    reports_remaining: bool,
    empties_when_refused: bool,
    token_burst: u32,
}

const REPORTING: Client = Client {
    reports: true,
    reports_remaining: false,
    empties_when_refused: false,
    token_burst: TOKEN_BURST / 2,
};

/// Percentages: of each quota over the whole run, and of the requests that were sent.
#[derive(Debug)]
struct Figures {
    requests_used: f64,
    tokens_used: f64,
    refused: f64,
}

/// Runs prompts that cost from half of `mean_cost` to one and a half times it, and take 1 to 3 s.
async fn run(client: Client, mean_cost: u32, seed: u64) -> Figures {
    let mut random = fastrand::Rng::with_seed(seed);
    let prompts = (0..PROMPTS).map(|_| Prompt {
        cost: random.u32(mean_cost / 2..=mean_cost * 3 / 2),
        latency: Duration::from_millis(random.u64(1_000..=3_000)),
    });
    let api = RefCell::new(Api {
        requests: Bucket::new(REQUESTS_A_MINUTE, REQUEST_BURST),
        tokens: Bucket::new(TOKENS_A_MINUTE, TOKEN_BURST),
        refused: 0,
    });

    let tokens = Quota::per_minute(TOKENS_A_MINUTE).burst(client.token_burst);
    let pool = Pool::builder(20)
        .clock(TokioClock::new())
        .rate(Quota::per_minute(REQUESTS_A_MINUTE).burst(REQUEST_BURST / 2))
        .meter(TOKENS, tokens)
        .build();
    let report = |reply: &Result<Answer, Busy>| match reply {
        Ok(answer) if client.reports_remaining => Report::new(Outcome::Success)
            .cost(TOKENS, answer.used)
            .remaining(TOKENS, answer.left),
        Ok(answer) if client.reports => Report::new(Outcome::Success).cost(TOKENS, answer.used),
        Err(busy) if client.empties_when_refused => Report::new(Outcome::Overload)
            .cost(TOKENS, 0)
            .remaining(TOKENS, 0)
            .retry_after(busy.wait),
        Err(busy) if client.reports => Report::new(Outcome::Overload)
            .cost(TOKENS, 0)
            .retry_after(busy.wait),
        // Only what the pool would read from a `Result` anyway.
        Ok(_) => Report::new(Outcome::Success),
        Err(_) => Report::new(Outcome::Failure),
    };
    let retry = Retry::new(Backoff::exponential(Duration::from_secs(1)))
        .attempts(100)
        .when(|busy: &Busy| Verdict::After(busy.wait));

    let start = Instant::now();
    let results = pool
        .job()
        .report(report)
        .map(prompts, |prompt| ask(&api, prompt))
        .cost_by(TOKENS, |prompt| prompt.cost * 3 / 4)
        .retry(retry)
        .await;
    let span = start.elapsed();

    let answered = results.iter().filter(|it| matches!(it, Ok(Ok(_))));
    assert_eq!(answered.count(), PROMPTS);
    let api = api.borrow();
    let refused = f64::from(api.refused);
    let figures = Figures {
        requests_used: api.requests.percent_used(span),
        tokens_used: api.tokens.percent_used(span),
        refused: 100.0 * refused / (refused + api.requests.taken),
    };
    println!("{client:?}, mean cost {mean_cost}, seed {seed}: {figures:.2?}");
    figures
}

#[tokio::test(start_paused = true)]
async fn reports_fill_the_quota_of_tokens_with_few_refusals() {
    for seed in 0..3 {
        let figures = run(REPORTING, 300, seed).await;
        assert!(figures.tokens_used >= 95.0, "{figures:?}");
        assert!(figures.refused < 0.5, "{figures:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn cheap_prompts_fill_the_quota_of_requests_with_few_refusals() {
    let figures = run(REPORTING, 100, 0).await;
    assert!(figures.requests_used >= 95.0, "{figures:?}");
    assert!(figures.refused < 0.5, "{figures:?}");
}

#[tokio::test(start_paused = true)]
async fn without_reports_a_fifth_of_requests_or_more_are_refused() {
    let client = Client {
        reports: false,
        ..REPORTING
    };
    let figures = run(client, 300, 0).await;
    assert!(figures.refused >= 20.0, "{figures:?}");
}

/// Requests that are in flight have been charged more by the server than by the pool.
#[tokio::test(start_paused = true)]
async fn a_burst_as_large_as_the_servers_needs_reports_of_what_remains() {
    let client = Client {
        token_burst: TOKEN_BURST,
        ..REPORTING
    };
    let without = run(client, 300, 0).await;
    for (reports_remaining, empties_when_refused) in [(true, false), (false, true)] {
        let client = Client {
            reports_remaining,
            empties_when_refused,
            ..client
        };
        let with = run(client, 300, 0).await;
        assert!(with.tokens_used >= 95.0 && with.refused < 0.5, "{with:?}");
        assert!(without.refused > with.refused, "{without:?}");
    }
}
