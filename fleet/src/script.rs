//! The two scripts, put together from the files in `lua/`.

use std::sync::LazyLock;

use redis::Value;

use crate::FleetError;

const CLOCK: &str = include_str!("lua/clock.lua");

pub(crate) const CHECK_BODY: &str = concat!(
    include_str!("lua/common.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/check.lua")
);

pub(crate) const EXCHANGE_BODY: &str = concat!(
    include_str!("lua/common.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/fleet/store.lua"),
    include_str!("lua/fleet/settings.lua"),
    include_str!("lua/fleet/key.lua"),
    include_str!("lua/fleet/inspect.lua"),
    include_str!("lua/fleet/slots.lua"),
    include_str!("lua/fleet/tokens.lua"),
    include_str!("lua/fleet/exchange.lua"),
);

pub(crate) static CHECK: LazyLock<Script> = LazyLock::new(|| Script::new(CHECK_BODY));
pub(crate) static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(EXCHANGE_BODY));

pub(crate) struct Script {
    pub(crate) source: String,
    pub(crate) hash: String,
}

impl Script {
    fn new(body: &str) -> Self {
        let source = [CLOCK, body].concat();
        let hash = redis::Script::new(&source).get_hash().to_owned();
        Self { source, hash }
    }
}

/// Splits a reply into the word that it starts with and the rest, unless it is one of the errors
/// that both scripts have. `key` is the script's first.
pub(crate) fn split<'a>(
    reply: &'a Value,
    key: &str,
) -> Result<(&'a [u8], &'a [Value]), FleetError> {
    match reply.as_sequence() {
        Some([Value::BulkString(word), rest @ ..]) => match (word.as_slice(), rest) {
            (b"too old", _) => Err(FleetError::ServerTooOld),
            (b"format", [format]) => Err(FleetError::UnknownFormat {
                key: key.to_owned(),
                format: redis::from_redis_value_ref(format).ok(),
            }),
            parts => Ok(parts),
        },
        _ => Err(FleetError::unreadable(reply)),
    }
}

/// A script that takes the time from its last argument, and is otherwise the real one.
#[cfg(test)]
pub(crate) fn on_injected_time(body: &str) -> String {
    ["local now = tonumber(ARGV[#ARGV])\n", body].concat()
}
