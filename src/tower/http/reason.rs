//! Why a layer turns a request away, in words of our own: they go into labels and headers.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "axum"), allow(dead_code))]
pub(super) enum Reason {
    OverRate,
    TooCostly,
    TooManyKeys,
    Unavailable,
    NoPeer,
    KeyFull,
    PoolFull,
    Paused,
    Closed,
    Timeout,
    Cancelled,
    UnknownMeter,
}

/// A label and a message for each reason, in their order.
#[rustfmt::skip]
pub(super) const REASONS: [(&str, &str); Reason::UnknownMeter as usize + 1] = [
    ("over_rate", "over the rate limit"),
    ("too_costly", "the request costs more than the limit"),
    ("too_many_keys", "too many clients"),
    ("unavailable", "the rate limiter is unavailable"),
    ("no_peer", "the request has no peer address: serve the router with `into_make_service_with_connect_info::<SocketAddr>()`"),
    ("key_full", "too many requests at once"),
    ("pool_full", "the server is busy"),
    ("paused", "the server is paused"),
    ("closed", "the server is not taking requests"),
    ("timeout", "the request timed out"),
    ("cancelled", "the server gave up on the request"),
    ("unknown_meter", "the server is misconfigured"),
];

impl Reason {
    pub(super) fn label(self) -> &'static str {
        REASONS[self as usize].0
    }

    pub(super) fn message(self) -> &'static str {
        REASONS[self as usize].1
    }
}
