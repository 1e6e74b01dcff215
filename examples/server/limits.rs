//! All of the limiting. The rate is outermost, so a client over it takes no place in the queue.

use std::{sync::Arc, time::Duration};

use axum::{Router, extract::Request};
use permit_pool::{KeyedRateLimiter, Priority, tower::*};

use super::{App, Client, ServerClock};

pub fn guard<C: ServerClock>(routes: Router, app: &App<C>) -> Router {
    let (clients, pool, clock) = (&app.settings.clients, app.pool.clone(), app.clock.clone());
    let rates = Arc::new(KeyedRateLimiter::new(clients.free, clock).and_quota(clients.free_daily));
    for key in &clients.gold_keys {
        let (client, quotas) = (
            Client::Gold(key.clone()),
            [clients.gold, clients.gold_daily],
        );
        rates
            .set_key_quotas(client, &quotas)
            .expect("the limiter has two");
    }
    let by_client = RateLayer::new(rates.clone(), |it: &Request| Client::of(it.extensions()))
        .skip(is_monitoring)
        .metrics(&app.layers, "clients")
        .dry_run(clients.dry_run);
    let by_tier = HttpLayer::new(pool)
        .skip(is_monitoring)
        .metrics(&app.layers, "work")
        .job(|it: &Request, job| match Client::of(it.extensions()) {
            Client::Gold(_) => job.priority(Priority::High),
            Client::Free(_) => job,
        })
        .on_rejection(move |rejection| {
            if let Some(request) = rejection.request() {
                // A full pool is not the client's doing.
                rates.refund_after(&Client::of(&request.extensions), 1, Duration::ZERO);
            }
            rejection.response(axum::body::Body::from(format!("{rejection}\n")))
        });
    routes.layer(by_tier).layer(by_client)
}

/// These matter most when the pool is full.
fn is_monitoring(request: &Request<()>) -> bool {
    matches!(request.uri().path(), "/metrics" | "/stats")
}
