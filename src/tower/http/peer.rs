//! The peer's address, as axum records it.

use core::{
    error::Error,
    fmt,
    net::{IpAddr, SocketAddr},
};

use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use http::Request;

use super::{
    ClientAddress, RateCheck, RateLayer,
    rate::{KeyOf, SealedKey},
};
use crate::tower::BoxError;

impl ClientAddress {
    /// The client of a request that axum is serving. In a test, `MockConnectInfo` stands for the peer.
    ///
    /// ```
    /// use std::net::SocketAddr;
    ///
    /// let peer = axum::extract::ConnectInfo(SocketAddr::from(([192, 0, 2, 7], 4000)));
    /// let request = http::Request::builder().extension(peer).body(())?;
    /// assert_eq!(permit_pool::tower::ClientAddress::new().of(&request)?, peer.ip());
    /// # anyhow::Ok(())
    /// ```
    pub fn of<B>(&self, request: &Request<B>) -> Result<IpAddr, NoPeer> {
        let extensions = request.extensions();
        let real = extensions.get::<ConnectInfo<SocketAddr>>().map(|it| it.0);
        let mock = || Some(extensions.get::<MockConnectInfo<SocketAddr>>()?.0);
        let peer = real.or_else(mock).ok_or(NoPeer)?;
        Ok(self.resolve(peer.ip(), request.headers()))
    }
}

/// A request has no `ConnectInfo<SocketAddr>`. The message says how to serve the app so that it has.
///
/// ```
/// let error = permit_pool::tower::ClientAddress::new().of(&http::Request::new(())).unwrap_err();
/// assert!(error.to_string().contains("into_make_service_with_connect_info"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NoPeer;

impl fmt::Display for NoPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(super::reason::Reason::NoPeer.message())
    }
}

impl Error for NoPeer {}

impl<L: RateCheck<IpAddr>, B> RateLayer<L, ClientAddress, fn(&Request<B>) -> u32> {
    /// Charges one token a request to its client's address. A request with [no peer](NoPeer) gets a 500,
    /// whose header `x-rate-limit-error` names the fix. So do the rejection's cause and a `tracing`
    /// event.
    ///
    /// ```
    /// use axum::{Router, routing::get};
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::{ClientAddress, RateLayer}};
    ///
    /// let clients = KeyedRateLimiter::new(Quota::per_minute(60), StdClock::new());
    /// let app: Router = Router::new().route("/", get("hello")).layer(RateLayer::by_client(clients, ClientAddress::new()));
    /// let service = app.into_make_service_with_connect_info::<std::net::SocketAddr>();
    /// ```
    ///
    /// To let an allow-list through, [`skip`](Self::skip) by the same address:
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::TokioClock, tower::{ClientAddress, IpNet, RateLayer}};
    ///
    /// let address = ClientAddress::new().trust(["10.0.0.0/8".parse().unwrap()]);
    /// let (office, is_from): (IpNet, _) = ("192.0.2.0/24".parse().unwrap(), address.clone());
    /// let clients = KeyedRateLimiter::new(Quota::per_minute(60), TokioClock::new());
    /// let layer = RateLayer::by_client(clients, address).skip(move |request| is_from.of(request).is_ok_and(|ip| office.contains(&ip)));
    /// let app: axum::Router = axum::Router::new().layer(layer);
    /// ```
    ///
    /// To count only failed logins, give the route a limiter of its own. Its layer charges each attempt
    /// first, so that guesses at once cannot all pass, and the handler refunds a good one. A `reset`
    /// there would let a client with one account wipe out its guesses at the others.
    ///
    /// ```
    /// use axum::{Router, extract::Request, http::StatusCode, routing::post};
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::TokioClock, tower::{ClientAddress, RateLayer}};
    /// use std::sync::Arc;
    ///
    /// async fn is_right(form: Request) -> bool {
    ///     false // your check goes here
    /// }
    ///
    /// let address = ClientAddress::new();
    /// let failures = Arc::new(KeyedRateLimiter::new(Quota::per_hour(5), TokioClock::new()));
    /// let layer = RateLayer::by_client(failures.clone(), address.clone());
    /// let log_in = move |form: Request| async move {
    ///     let client = address.of(&form);
    ///     if !is_right(form).await {
    ///         return StatusCode::UNAUTHORIZED;
    ///     }
    ///     if let Ok(client) = client {
    ///         failures.refund(&client, 1);
    ///     }
    ///     StatusCode::OK
    /// };
    /// let app: Router = Router::new().route("/login", post(log_in).route_layer(layer));
    /// ```
    pub fn by_client(limiter: L, address: ClientAddress) -> Self {
        Self::with_key(limiter, address)
    }
}

impl<B> SealedKey<B> for ClientAddress {}

impl<B> KeyOf<B> for ClientAddress {
    type Key = IpAddr;

    fn key_of(&self, request: &Request<B>) -> Result<IpAddr, BoxError> {
        self.of(request).map_err(|error| {
            #[cfg(feature = "tracing")]
            tracing::error!(target: "permit_pool", reason = %error, "a request has no client");
            error.into()
        })
    }
}
