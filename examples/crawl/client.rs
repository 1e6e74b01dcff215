//! reqwest, with errors that keep what the server said.

use std::{error::Error, fmt};

use permit_pool::Report;
use reqwest::{StatusCode, Url};

#[derive(Debug)]
pub enum FetchError {
    Status(StatusCode, Report),
    Network(reqwest::Error),
}

impl fmt::Display for FetchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status, _) => write!(f, "the server answered {status}"),
            Self::Network(error) if error.is_connect() => f.write_str("cannot connect"),
            Self::Network(error) => error.fmt(f),
        }
    }
}

impl Error for FetchError {}

pub struct Client(reqwest::Client);

impl Client {
    pub fn new() -> reqwest::Result<Self> {
        // The hosts are on loopback, where a proxy from the environment could not reach them.
        reqwest::Client::builder().no_proxy().build().map(Self)
    }

    /// Fetches a page, and returns its links.
    pub async fn links(&self, url: Url) -> Result<Vec<Url>, FetchError> {
        let response = self.0.get(url).send().await.map_err(FetchError::Network)?;
        let status = response.status();
        if !status.is_success() {
            let report = Report::from_http(status, response.headers());
            return Err(FetchError::Status(status, report));
        }
        let page = response.text().await.map_err(FetchError::Network)?;
        Ok(page.lines().filter_map(|line| line.parse().ok()).collect())
    }
}
