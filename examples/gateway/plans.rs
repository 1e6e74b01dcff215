//! What the gateway has sold to its tenants, and what it has bought from its upstreams.

use std::time::Duration;

use permit_pool::{Meter, PerKey, Quota};

pub const TOKENS: Meter = Meter::new("tokens");
pub const DAILY: Meter = Meter::new("daily");

/// The most tokens that a reply can use. The gateway takes this many, and gets the rest back.
pub const MAX_TOKENS: u32 = 120;

/// So many a second, and `burst` more in any span.
#[derive(Clone, Copy)]
pub struct Bucket {
    pub per_second: u32,
    pub burst: u32,
}

impl Bucket {
    const fn quota(self) -> Quota {
        Quota::per_second(self.per_second).burst(self.burst)
    }
}

pub struct Plan {
    pub name: &'static str,
    pub at_once: usize,
    pub requests: Bucket,
    pub tokens: Bucket,
    /// The most requests that are served in a day.
    pub daily: u32,
    pub share: u16,
}

impl Plan {
    pub const fn per_key(&self) -> PerKey {
        let day = Duration::from_secs(86_400);
        PerKey::new(self.at_once)
            .rate(self.requests.quota())
            .meter(TOKENS, self.tokens.quota())
            .meter(DAILY, Quota::fixed_window(self.daily, day))
            .share(self.share)
    }
}

// A different limit binds each plan: the daily cap, the tokens, and what the upstreams have left.
pub const FREE: Plan = Plan {
    name: "free",
    at_once: 1,
    requests: Bucket {
        per_second: 4,
        burst: 2,
    },
    tokens: Bucket {
        per_second: 500,
        burst: 250,
    },
    daily: 20,
    share: 1,
};
pub const PRO: Plan = Plan {
    name: "pro",
    at_once: 2,
    requests: Bucket {
        per_second: 30,
        burst: 10,
    },
    tokens: Bucket {
        per_second: 1_000,
        burst: 500,
    },
    daily: 5_000,
    share: 2,
};
pub const SCALE: Plan = Plan {
    name: "scale",
    at_once: 12,
    requests: Bucket {
        per_second: 300,
        burst: 100,
    },
    tokens: Bucket {
        per_second: 20_000,
        burst: 10_000,
    },
    daily: 100_000,
    share: 4,
};

pub const TENANTS: [(&str, &Plan); 5] = [
    ("ada", &FREE),
    ("bo", &FREE),
    ("acme", &PRO),
    ("initech", &PRO),
    ("globex", &SCALE),
];

/// What each API key allows.
pub const KEY_AT_ONCE: usize = 4;
pub const KEY_TOKENS: Bucket = Bucket {
    per_second: 3_000,
    burst: 3_600,
};

/// A quota holds where requests start, and they may bunch on the way. So the gateway leaves a key's
/// burst room for the requests that can be under way.
pub const KEY_MARGIN: u32 = KEY_AT_ONCE as u32 * MAX_TOKENS;
