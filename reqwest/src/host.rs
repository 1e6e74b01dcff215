//! What counts as one host.

use std::{fmt, str::FromStr};

use url::{ParseError, Url};

/// A host's name or address, and its port unless that is 80 or 443.
///
/// The scheme, the case and a trailing dot make no difference, and neither does the way in which an
/// address or an international name is written. It is made from a URL, or parsed from a URL or a name.
///
/// ```
/// use permit_pool_reqwest::Host;
///
/// let host = Host::from(&"https://Example.com.:443/page".parse()?);
/// assert_eq!(host, "example.com".parse()?);
/// assert_ne!(host, "example.com:8080".parse()?);
/// # Ok::<(), url::ParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host(Box<str>);

impl From<&Url> for Host {
    fn from(url: &Url) -> Self {
        let name = url.host_str().unwrap_or_default().trim_end_matches('.');
        Self(match url.port() {
            None | Some(80 | 443) => name.into(),
            Some(port) => format!("{name}:{port}").into(),
        })
    }
}

impl FromStr for Host {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        // `Url` normalises a host only under a scheme that it knows.
        let scheme_and_rest = text
            .split_once("://")
            .filter(|(scheme, _)| !scheme.contains('/'));
        let rest = scheme_and_rest.map_or(text, |(_, rest)| rest);
        Url::parse(&format!("http://{}", rest.trim())).map(|url| Self::from(&url))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
