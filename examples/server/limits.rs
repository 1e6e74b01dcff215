//! All of the limiting. The rate is outermost, so a client over it takes no place in the queue.

use axum::{extract::Request, routing::MethodRouter};
use permit_pool::{KeyedRateLimiter, Priority, tower::*};

use super::{App, Client, ServerClock};

pub fn guard<C: ServerClock>(route: MethodRouter, app: &App<C>) -> MethodRouter {
    let (clients, pool, clock) = (&app.settings.clients, app.pool.clone(), app.clock.clone());
    let rates = std::sync::Arc::new(KeyedRateLimiter::new(clients.free, clock));
    for key in &clients.gold_keys {
        rates.set_key_quota(Client::Gold(key.clone()), clients.gold);
    }
    let by_client = RateLayer::new(rates.clone(), |it: &Request| Client::of(it.extensions()));
    let by_tier = HttpLayer::new(pool).job(|it: &Request, job| match Client::of(it.extensions()) {
        Client::Gold(_) => job.priority(Priority::High),
        Client::Free(_) => job,
    });
    let by_tier = by_tier.on_rejection(move |rejection| {
        if let Some(request) = rejection.request() {
            // A full pool is not the client's doing.
            rates.refund(&Client::of(&request.extensions), 1);
        }
        rejection.response(axum::body::Body::from(format!("{rejection}\n")))
    });
    route.route_layer(by_tier).route_layer(by_client)
}
