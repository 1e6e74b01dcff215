//! Which requests are sent again.

use std::net::Ipv4Addr;

use http::{Extensions, Method};
use permit_pool::PerKey;
use reqwest::{Body, Request, Response};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use tokio::net::TcpSocket;

use crate::{server::*, *};

#[tokio::test]
async fn only_a_request_that_is_safe_to_repeat_is_retried() {
    let stream = || Body::wrap(String::from("data"));
    for (method, key, body, attempts) in [
        (Method::GET, None, Body::default(), 3),
        (Method::PUT, None, "data".into(), 3),
        (Method::PUT, None, stream(), 1),
        (Method::POST, None, "data".into(), 1),
        (Method::PATCH, Some(""), "data".into(), 1),
        (Method::POST, Some("7"), "data".into(), 3),
        (Method::POST, Some("7"), stream(), 1),
    ] {
        let server = Server::start(|number| reply(503, &[], number.to_string())).await;
        let mut request =
            client(&limits(PerKey::new(1))).request(method.clone(), server.url.clone());
        if let Some(key) = key {
            request = request.header("Idempotency-Key", key);
        }
        let last = soon(request.body(body).send())
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        let expected = (attempts, (attempts - 1).to_string());
        assert_eq!((server.requests(), last), expected, "{method} {key:?}");
    }
}

#[tokio::test]
async fn only_a_status_that_may_pass_is_retried() {
    let retried = [408, 429, 500, 502, 503, 504, 529];
    for status in retried.into_iter().chain([200, 400, 403, 404, 501]) {
        let server = Server::start(move |_| reply(status, &[], ())).await;
        let response = get(&limits(PerKey::new(1)), &server).send().await.unwrap();
        let attempts = if retried.contains(&status) { 3 } else { 1 };
        assert_eq!(
            (response.status().as_u16(), server.requests()),
            (status, attempts)
        );
    }
}

#[tokio::test]
async fn a_failed_connection_is_retried_and_its_error_is_reqwests() {
    // Bound and not listening, so that no other program can have the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let limits = limits(PerKey::new(1));
    let url = format!("http://{}/", socket.local_addr().unwrap());
    assert!(
        client(&limits)
            .get(url)
            .send()
            .await
            .unwrap_err()
            .is_connect()
    );
    let stats = limits.hosts().stats();
    assert_eq!((stats.failed, stats.retries, stats.running), (3, 2, 0));
}

#[tokio::test]
async fn later_middleware_gets_the_requests_extensions_and_hands_back_its_own() {
    struct Increment;

    #[async_trait::async_trait]
    impl Middleware for Increment {
        async fn handle(
            &self,
            request: Request,
            extensions: &mut Extensions,
            next: Next<'_>,
        ) -> reqwest_middleware::Result<Response> {
            *extensions.get_mut::<u8>().unwrap() += 1;
            next.run(request, extensions).await
        }
    }

    let server = Server::start(|number| reply(if number == 0 { 503 } else { 200 }, &[], ())).await;
    let client = ClientBuilder::new(plain_client())
        .with(limits(PerKey::new(1)))
        .with(Increment)
        .build();
    let mut extensions = Extensions::new();
    extensions.insert(7_u8);
    let request = Request::new(Method::GET, server.url.clone());
    client
        .execute_with_extensions(request, &mut extensions)
        .await
        .unwrap();
    assert_eq!((extensions.get(), server.requests()), (Some(&8_u8), 2));
}
