use std::{any::Any, error::Error, fmt, sync::Arc, time::Duration};

use redis::{ErrorKind, RedisError, ServerErrorKind};

/// Why the server could not be used.
///
/// ```
/// use permit_pool::Quota;
/// use permit_pool_fleet::{FleetError, FleetRateLimiter};
///
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let limiter = FleetRateLimiter::new("clients", "localhost", Quota::per_second(5)).await;
/// assert!(matches!(limiter, Err(FleetError::BadUrl { .. })));
/// # });
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum FleetError {
    /// The URL cannot be parsed, needs a feature of redis-rs that is off, or names one node of a cluster.
    #[non_exhaustive]
    BadUrl {
        /// What is wrong with it. The URL is left out, since it may hold a password.
        reason: String,
    },
    /// An outage: no connection, no reply in time, or a server that cannot take writes just now.
    #[non_exhaustive]
    Unavailable {
        /// What went wrong last.
        cause: Arc<dyn Error + Send + Sync>,
    },
    /// The server is older than Redis 7.0.
    ServerTooOld,
    /// The server refused the password or a command.
    #[non_exhaustive]
    CommandRefused {
        /// The server's own words, unless they could repeat the password.
        cause: Arc<dyn Error + Send + Sync>,
    },
    /// A key holds what this version cannot read, as when a newer one wrote it. It was left alone.
    #[non_exhaustive]
    UnknownFormat {
        /// The key, as the server names it.
        key: String,
        /// The format that it states, if any.
        format: Option<u64>,
    },
    /// The fleet is running with other settings than the builder's.
    #[non_exhaustive]
    SettingsDiffer {
        /// The builder's, in words.
        ours: String,
        /// The fleet's, in words.
        theirs: String,
    },
    /// A name, a number or a quota is out of range.
    #[non_exhaustive]
    InvalidSetting {
        /// Names the value and the limit.
        reason: String,
    },
    /// The pool has joined a fleet before. It can do so once.
    AlreadyJoined,
    /// An [`Admin`](crate::Admin) found nothing under the name. A fleet with no member, no delay, no
    /// live change and full buckets is not stored.
    #[non_exhaustive]
    NoSuchFleet {
        /// The key, as the server names it.
        key: String,
    },
    /// TLS goes through rustls, and the program has not installed a `CryptoProvider`.
    NoCryptoProvider,
}

impl FleetError {
    pub(crate) fn invalid(reason: String) -> Self {
        Self::InvalidSetting { reason }
    }

    pub(crate) fn unavailable(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Unavailable {
            cause: cause.into().into(),
        }
    }

    pub(crate) fn timed_out(timeout: Duration) -> Self {
        Self::unavailable(format!("no reply within {timeout:?}"))
    }

    pub(crate) fn unreadable(reply: impl fmt::Debug) -> Self {
        Self::unavailable(format!("a reply that cannot be read: {reply:?}"))
    }

    /// For an error from a call. A cluster client connects to nodes during calls too.
    pub(crate) fn from_redis(error: RedisError) -> Self {
        match error.to_string().contains("AUTH") {
            true => Self::from_connecting(error),
            false => Self::classify(&error, Arc::new(error.clone())),
        }
    }

    /// For an error from connecting, which sends the password. Whatever the server said is left out.
    pub(crate) fn from_connecting(error: RedisError) -> Self {
        let is_local = error.code().is_none() && error.detail().is_none();
        let text = error.to_string();
        let cause: Box<dyn Error + Send + Sync> = match is_local {
            true => error.clone().into(),
            false => in_our_words(&text).into(),
        };
        // A cluster client makes an I/O error of whatever its nodes said.
        let refusals = [
            "WRONGPASS",
            "NOAUTH",
            "without any password",
            "support disabled",
        ];
        match refusals.iter().any(|sign| text.contains(sign)) {
            true => Self::CommandRefused {
                cause: cause.into(),
            },
            false => Self::classify(&error, cause.into()),
        }
    }

    /// For a panic while connecting. redis-rs does not ask rustls first, and we cannot.
    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Option<Self> {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(payload.downcast_ref::<&str>().copied())?;
        (message.contains("CryptoProvider")).then_some(Self::NoCryptoProvider)
    }

    /// redis-rs puts a part of the URL after its description.
    pub(crate) fn bad_url(error: &RedisError) -> Self {
        let text = error.to_string();
        Self::BadUrl {
            reason: text.split(" - ").next().unwrap_or_default().to_owned(),
        }
    }

    fn classify(error: &RedisError, cause: Arc<dyn Error + Send + Sync>) -> Self {
        use ServerErrorKind::{CrossSlot, Moved, NoPerm, ResponseError};
        let passing = ["OOM", "BUSY", "MISCONF", "NOREPLICAS"];
        let refused = match error.kind() {
            ErrorKind::RESP3NotSupported => return Self::ServerTooOld,
            ErrorKind::InvalidClientConfig => return Self::bad_url(error),
            ErrorKind::Server(ResponseError) => {
                !error.to_string().contains("max number of clients")
            }
            ErrorKind::AuthenticationFailed | ErrorKind::Server(NoPerm | CrossSlot | Moved) => true,
            ErrorKind::Extension => !error.code().is_some_and(|code| passing.contains(&code)),
            _ => false,
        };
        if refused {
            Self::CommandRefused { cause }
        } else {
            Self::Unavailable { cause }
        }
    }

    pub(crate) fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable { .. })
    }
}

/// Says why a connection failed, without quoting `text`. A server may repeat a password there, escaped
/// or cut short, and a cluster client does not tell us its password, so it cannot be searched for.
///
/// It goes by text, because a cluster client keeps no more than that of a node's error.
fn in_our_words(text: &str) -> &'static str {
    #[rustfmt::skip]
    const CAUSES: [(&str, &str); 15] = [
        ("unknown command", "it does not know HELLO or AUTH"),
        ("support HELLO", "it does not know HELLO or AUTH"),
        ("WRONGPASS", "the user or the password is wrong"),
        ("NOAUTH", "it needs a password"),
        ("without any password configured", "it takes no password"),
        ("has no permissions", "the user's ACL does not allow a command or a key"),
        ("protected mode", "it is in protected mode"),
        ("max number of clients", "it has too many clients"),
        ("switch database", "it has no database of that number for this user"),
        ("cluster support disabled", "it is not a cluster"),
        ("not found in sentinel", "Sentinel knows no working primary of that name"),
        ("Connection refused", "the connection was refused"),
        ("timed out", "the connection timed out"),
        ("failed to lookup address", "its name was not found"),
        ("certificate", "a TLS certificate was not accepted"),
    ];
    let known = CAUSES.iter().find(|(sign, _)| text.contains(sign));
    known.map_or(
        "connecting failed, and the reason is left out since it could repeat the password",
        |(_, cause)| cause,
    )
}

impl fmt::Display for FleetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadUrl { reason } => write!(
                f,
                "bad server URL ({reason}); one looks like redis://127.0.0.1:6379"
            ),
            Self::Unavailable { cause } => write!(f, "the server is unavailable: {cause}"),
            Self::ServerTooOld => {
                f.write_str("the server is too old: it must be Valkey, or Redis 7.0 or later")
            }
            Self::CommandRefused { cause } => write!(f, "the server refused a command: {cause}"),
            Self::UnknownFormat {
                key,
                format: Some(format),
            } => write!(
                f,
                "{key} is stored in format {format}, and this version of permit-pool-fleet reads only formats 1 and 2"
            ),
            Self::UnknownFormat { key, format: None } => {
                write!(f, "{key} holds data that permit-pool-fleet did not write")
            }
            Self::SettingsDiffer { ours, theirs } => write!(
                f,
                "the fleet runs with {theirs}, but this member asks for {ours}; \
                 join with the same, or call `overwrite` on the builder"
            ),
            Self::InvalidSetting { reason } => f.write_str(reason),
            Self::AlreadyJoined => f.write_str("the pool has already joined a fleet"),
            Self::NoSuchFleet { key } => write!(
                f,
                "the server has no fleet at {key}; one with no member and nothing spent is not stored"
            ),
            Self::NoCryptoProvider => f.write_str(
                "rustls has no CryptoProvider; call `install_default` on one before connecting",
            ),
        }
    }
}

impl Error for FleetError {}

/// Fails unless `min <= value <= max`. `what` names the value, as in "a fleet's limit".
pub(crate) fn check_range<T: PartialOrd + fmt::Debug>(
    what: &str,
    value: T,
    min: T,
    max: T,
) -> Result<T, FleetError> {
    if value < min || value > max {
        return Err(FleetError::invalid(format!(
            "{what} must be from {min:?} to {max:?}, but is {value:?}"
        )));
    }
    Ok(value)
}
