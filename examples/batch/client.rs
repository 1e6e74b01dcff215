//! The API's client. It knows nothing of limits, and only passes on what each reply said.

use std::net::SocketAddr;

use anyhow::{Context, Error};
use permit_pool::{Meter, Report};
use serde_json::Value;

pub const REQUESTS: Meter = Meter::new("requests");
pub const TOKENS: Meter = Meter::new("tokens");

pub struct Answer {
    pub text: String,
    pub report: Report,
}

#[derive(Debug)]
pub enum AskError {
    /// The server turned the request away, and charged nothing.
    Refused(reqwest::StatusCode, Box<Report>),
    /// There is no usable reply, so the request may have been charged.
    Lost(Error),
}

impl From<AskError> for Error {
    fn from(error: AskError) -> Self {
        match error {
            AskError::Refused(status, _) => anyhow::anyhow!("the server answered {status}"),
            AskError::Lost(error) => error,
        }
    }
}

pub struct Client {
    http: reqwest::Client,
    server: SocketAddr,
}

impl Client {
    pub fn new(server: SocketAddr) -> reqwest::Result<Self> {
        // The server is on loopback, where a proxy from the environment could not reach it.
        let http = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { http, server })
    }

    pub async fn ask(&self, id: u32, prompt: String) -> Result<Answer, AskError> {
        let url = format!("http://{}/prompts/{id}", self.server);
        let response = self.http.post(url).body(prompt).send().await;
        let response = response.map_err(|error| AskError::Lost(error.into()))?;
        let (status, headers) = (response.status(), response.headers());
        let report = Report::from_http(status, headers)
            .quota_from(REQUESTS, "requests", headers)
            .quota_from(TOKENS, "tokens", headers);
        if !status.is_success() {
            let report = report.cost(REQUESTS, 0).cost(TOKENS, 0);
            return Err(AskError::Refused(status, report.into()));
        }
        read(response, report).await.map_err(AskError::Lost)
    }
}

async fn read(response: reqwest::Response, report: Report) -> Result<Answer, Error> {
    let mut reply: Value = serde_json::from_slice(&response.bytes().await?)?;
    let mut field = |name| reply.get_mut(name).map(Value::take).context(name);
    Ok(Answer {
        text: serde_json::from_value(field("text")?)?,
        report: report.cost(TOKENS, serde_json::from_value(field("tokens_used")?)?),
    })
}
