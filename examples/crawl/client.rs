//! reqwest, with errors that keep the server's `Retry-After`.

use std::{error::Error, fmt, time::Duration};

use reqwest::{Response, StatusCode, header::RETRY_AFTER};

#[derive(Debug)]
pub enum FetchError {
    Status {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    Network(reqwest::Error),
}

impl fmt::Display for FetchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status { status, .. } => write!(f, "the server answered {status}"),
            Self::Network(error) => error.fmt(f),
        }
    }
}

impl Error for FetchError {}

pub struct Client(reqwest::Client);

impl Client {
    pub fn new() -> reqwest::Result<Self> {
        // The server is on loopback, where a proxy from the environment could not reach it.
        reqwest::Client::builder().no_proxy().build().map(Self)
    }

    pub async fn get(&self, url: &str) -> Result<String, FetchError> {
        let response = self.0.get(url).send().await.map_err(FetchError::Network)?;
        let status = response.status();
        if !status.is_success() {
            let retry_after = retry_after(&response);
            return Err(FetchError::Status {
                status,
                retry_after,
            });
        }
        response.text().await.map_err(FetchError::Network)
    }
}

/// Reads a number of seconds. The header's other form, a date, is left to the backoff.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}
