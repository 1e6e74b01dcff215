//! A request's way through the gateway, and tenants who send all that they can.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use permit_pool::{
    Backoff, KeyedPool, Outcome, PerKey, PoolError, Report, Retry, Upstreams, clock::TokioClock,
};

use crate::plans::{DAILY, MAX_TOKENS, Plan, TENANTS, TOKENS};

const RETRY: Retry = Retry::new(Backoff::exponential(Duration::from_millis(20)));

type Tenants = KeyedPool<String, TokioClock>;

pub struct Gateway {
    tenants: Tenants,
    api_keys: Upstreams<TokioClock>,
    urls: Vec<String>,
    client: reqwest::Client,
}

/// The tokens that were used.
type Reply = Result<u32, Failure>;

struct Failure {
    error: anyhow::Error,
    report: Report,
}

impl Gateway {
    /// Each of the `urls` has an API key, with the limits of `api_key`.
    pub fn new(tenants: &Tenants, api_key: PerKey, urls: &[String]) -> Result<Self> {
        Ok(Self {
            api_keys: tenants.upstreams(urls.iter().map(|_| api_key)),
            tenants: tenants.clone(),
            urls: urls.to_vec(),
            // The upstreams are on loopback, where a proxy from the environment could not reach them.
            client: reqwest::Client::builder().no_proxy().build()?,
        })
    }

    /// Each tenant has twice as many callers as its plan lets run.
    pub async fn serve_all(&self) -> Result<()> {
        let callers = (TENANTS.into_iter())
            .flat_map(|(tenant, plan)| (0..2 * plan.at_once).map(move |_| self.call(tenant, plan)));
        try_join_all(callers).await.map(drop)
    }

    /// Sends one request after another until the gateway shuts down. None may fail, even in the outage.
    async fn call(&self, tenant: &str, plan: &Plan) -> Result<()> {
        loop {
            match self.complete(tenant, plan).await {
                Ok(Ok(_)) => {}
                Ok(Err(failure)) => return Err(failure.error),
                Err(PoolError::Closed) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Waits for the tenant's plan and any one API key together, and fails over to another key.
    async fn complete(&self, tenant: &str, plan: &Plan) -> Result<Reply, PoolError> {
        let job = self.tenants.job().key(tenant).key_settings(plan.per_key());
        let job = job
            .cost(TOKENS, MAX_TOKENS)
            .report(|reply: &Reply| match reply {
                Ok(used) => Report::new(Outcome::Success).cost(TOKENS, *used),
                Err(failure) => failure.report,
            });
        job.via(&self.api_keys)
            .retry(RETRY, |key| self.send(key, tenant))
            .await
    }

    async fn send(&self, key: usize, tenant: &str) -> Reply {
        let response = self
            .client
            .post(format!("{}{tenant}", self.urls[key]))
            .send()
            .await?;
        let status = response.status();
        if !status.is_success() {
            // A refusal is free, and its delay holds back this API key alone.
            let report = Report::from_http(status, response.headers());
            return Err(Failure {
                error: anyhow!("API key {key} answered {status}"),
                report: report.cost(TOKENS, 0).cost(DAILY, 0),
            });
        }
        Ok(response.text().await?.parse()?)
    }
}

/// With no reply to say otherwise, the estimate stands.
impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self {
            error: error.into(),
            report: Report::new(Outcome::Failure),
        }
    }
}
