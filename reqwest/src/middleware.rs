//! The middleware and its settings.

use std::{error::Error, fmt, sync::Arc, time::Duration};

use http::Extensions;
use permit_pool::{
    Backoff, Job, KeyedPool, Meter, Outcome, PerKey, Pool, PoolError, Report, Retry, Verdict,
    clock::TokioClock,
};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next, Result};

use crate::{
    Host,
    attempt::{self, Attempt},
    body,
};

/// A pool with a key for each [`Host`].
pub type Hosts = KeyedPool<Host, TokioClock>;

type Options = dyn Fn(Job<Hosts>, &Request) -> Job<Hosts> + Send + Sync;

/// The most that the target of a redirect is held back, which is a pool's default `max_retry_after`.
const MAX_TARGET_DELAY: Duration = Duration::from_secs(3600);

/// The middleware. Its clones share their limits, so several clients can too.
///
/// Dropping a request's future leaves the queue, or gives its slot back. [The crate's page](crate) has the rules.
///
/// ```
/// use permit_pool::PerKey;
/// use permit_pool_reqwest::HostLimits;
///
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(HostLimits::new(PerKey::new(4)))
///     .build();
/// ```
#[derive(Clone)]
#[must_use = "this limits nothing until it is given to a client"]
pub struct HostLimits {
    hosts: Hosts,
    retry: Retry,
    options: Arc<Options>,
    quotas: Vec<(Meter, String)>,
    stall_timeout: Duration,
}

impl HostLimits {
    /// Gives each host `per_host`, with no limit on all of them together.
    pub fn new(per_host: PerKey) -> Self {
        let pool = Pool::builder(Pool::MAX_LIMIT).clock(TokioClock::new());
        Self::with_pool(pool.build().keyed(per_host))
    }

    /// Uses a pool of yours, as for an overall limit or a retry budget.
    ///
    /// ```
    /// use permit_pool::{PerKey, Pool, clock::TokioClock};
    /// use permit_pool_reqwest::HostLimits;
    ///
    /// let limits = HostLimits::with_pool(Pool::builder(50).clock(TokioClock::new()).build().keyed(PerKey::new(2)));
    /// assert_eq!(limits.hosts().stats().limit, 50);
    /// ```
    pub fn with_pool(hosts: Hosts) -> Self {
        Self {
            hosts,
            retry: Retry::new(Backoff::exponential(Duration::from_millis(200))),
            options: Arc::new(|job, _| job),
            quotas: Vec::new(),
            stall_timeout: Duration::from_secs(60),
        }
    }

    /// The pool, to steer it and read its figures. Clone it to keep it.
    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    /// Replaces the three attempts, with a backoff from 200 ms, of a request that is safe to repeat.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    /// Sets each request's priority, weight, costs, second key or queue timeout. The job has its key already.
    pub fn job<F>(mut self, options: F) -> Self
    where
        F: Fn(Job<Hosts>, &Request) -> Job<Hosts> + Send + Sync + 'static,
    {
        self.options = Arc::new(options);
        self
    }

    /// Reads what remains of the server's quota `name` into `meter`, by [`Report::quota_from`]. Call it
    /// for each quota. A report for a host without that meter counts in the pool's `bad_reports`.
    pub fn quota_from(mut self, meter: Meter, name: impl Into<String>) -> Self {
        self.quotas.push((meter, name.into()));
        self
    }

    /// How long a large response keeps its slot while nobody reads it. The default is a minute.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout;
        self
    }

    /// `client`, with this as its only middleware.
    pub fn client(&self, client: reqwest::Client) -> ClientWithMiddleware {
        ClientBuilder::new(client).with(self.clone()).build()
    }

    /// Its output is an `Err` if another attempt might do better.
    async fn attempt(
        &self,
        host: &Host,
        request: Request,
        mut extensions: Extensions,
        next: Next<'_>,
    ) -> std::result::Result<Attempt, Attempt> {
        let result = next.run(request, &mut extensions).await;
        let (report, verdict) = match &result {
            Ok(response) => self.read(host, response),
            Err(error) => {
                let (outcome, verdict) = attempt::read_error(error);
                (Report::new(outcome), verdict)
            }
        };
        let attempt = Attempt {
            result,
            extensions,
            report,
            verdict,
        };
        match verdict {
            Verdict::Stop => Ok(attempt),
            _ => Err(attempt),
        }
    }

    fn read(&self, asked: &Host, response: &Response) -> (Report, Verdict) {
        let headers = response.headers();
        let report = Report::from_http(response.status(), headers);
        let verdict = attempt::verdict_on(response, &report);
        let answered = Host::from(response.url());
        if answered == *asked {
            let read = |report: Report, (meter, name): &(Meter, String)| {
                report.quota_from(*meter, name, headers)
            };
            return (self.quotas.iter().fold(report, read), verdict);
        }
        // The host that was asked gave a redirect. The headers are another's, and must not hold it back.
        if let Some(delay) = report.delay() {
            // At the cap on keys this fails, and then no request to that host can start either.
            let _ = (self.hosts).pause_key_for(&answered, delay.min(MAX_TARGET_DELAY));
        }
        (Report::new(Outcome::Success), verdict)
    }
}

#[async_trait::async_trait]
impl Middleware for HostLimits {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let host = Host::from(request.url());
        let job = (self.options)(self.hosts.job().key(&host), &request);
        let repeats = attempt::is_safe_to_repeat(&request);
        let retry = match repeats {
            true => self.retry,
            false => self.retry.attempts(1),
        };
        let mut request = Some(request);
        let send = || {
            let request = match repeats {
                true => request.as_ref().and_then(Request::try_clone),
                false => request.take(),
            };
            let request = request.expect("only a request that can be cloned has a second attempt");
            self.attempt(&host, request, extensions.clone(), next.clone())
        };
        let sent = job
            .report(
                |(Ok(attempt) | Err(attempt)): &std::result::Result<Attempt, Attempt>| {
                    attempt.report
                },
            )
            .retry(retry.when(|attempt: &Attempt| attempt.verdict), send)
            .keep_slot()
            .await;
        let (Ok(last) | Err(last), slot) =
            sent.map_err(|cause| reqwest_middleware::Error::middleware(Refused { host, cause }))?;
        *extensions = last.extensions;
        Ok(body::hold(last.result?, slot, self.stall_timeout))
    }
}

impl fmt::Debug for HostLimits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostLimits")
            .field("hosts", &self.hosts)
            .field("retry", &self.retry)
            .finish_non_exhaustive()
    }
}

/// The pool turned a request away, or its retry. Any other error is passed on as it came.
///
/// ```
/// use permit_pool::{PerKey, PoolError};
/// use permit_pool_reqwest::{HostLimits, Refused};
///
/// #[tokio::main]
/// async fn main() {
///     let limits = HostLimits::new(PerKey::new(4));
///     limits.hosts().pool().close();
///     let error = limits.client(reqwest::Client::new()).get("http://a.example").send().await.unwrap_err();
///     assert_eq!(error.to_string(), "a request to a.example was given up: the pool is closed");
///     assert_eq!(Refused::of(&error).unwrap().cause, PoolError::Closed);
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refused {
    /// Where it was to go.
    pub host: Host,
    /// Why it did not.
    pub cause: PoolError,
}

impl Refused {
    /// The refusal in a client's error, if it is one.
    pub fn of(error: &reqwest_middleware::Error) -> Option<&Self> {
        match error {
            reqwest_middleware::Error::Middleware(error) => error.downcast_ref(),
            reqwest_middleware::Error::Reqwest(_) => None,
        }
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a request to {} was given up: {}", self.host, self.cause)
    }
}

impl Error for Refused {}
