//! The README and the pages under `docs/`, so that their Rust blocks run as doctests.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/configuration.md")]
struct Configuration;

#[doc = include_str!("../docs/embedded.md")]
struct Embedded;

#[doc = include_str!("../docs/jobs.md")]
struct Jobs;

#[doc = include_str!("../docs/keys.md")]
struct Keys;

#[doc = include_str!("../docs/quotas.md")]
struct Quotas;

#[doc = include_str!("../docs/migration.md")]
struct Migration;

#[doc = include_str!("../docs/pitfalls.md")]
struct Pitfalls;

#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[doc = include_str!("../docs/service.md")]
struct Service;

#[doc = include_str!("../docs/tenants.md")]
struct Tenants;

#[doc = include_str!("../docs/time.md")]
struct Time;

#[doc = include_str!("../docs/tuning.md")]
struct Tuning;
