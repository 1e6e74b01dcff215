use std::{
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
};

use futures_util::FutureExt;
use http::{Request, Response};
use tower::{Service, ServiceExt, service_fn, util::ServiceFn};

pub type Hello = ServiceFn<fn(Request<()>) -> Ready<Result<Response<String>, Infallible>>>;

pub fn hello() -> Hello {
    service_fn(|_| ready(Ok(Response::new("hello".to_owned()))))
}

pub fn request(path: &str) -> Request<()> {
    Request::get(path).body(()).unwrap()
}

pub fn path<B>(request: &Request<B>) -> String {
    request.uri().path().to_owned()
}

/// Makes a request whose answer needs no waiting.
pub fn get<S>(service: &S, path: &str) -> S::Response
where
    S: Service<Request<()>, Error = Infallible> + Clone,
{
    let response = service.clone().oneshot(request(path)).now_or_never();
    response.expect("it is answered at once").unwrap()
}

/// All of a header's values, as one list.
pub fn header<B>(response: &Response<B>, name: &str) -> String {
    let values = response.headers().get_all(name).iter();
    Vec::from_iter(values.map(|value| value.to_str().unwrap())).join(", ")
}

/// The status, and any `Retry-After`.
pub fn answer<B>(response: &Response<B>) -> (u16, Option<u64>) {
    let retry_after = response.headers().get("retry-after");
    let seconds = retry_after.map(|wait| wait.to_str().unwrap().parse().unwrap());
    (response.status().as_u16(), seconds)
}

/// Like `hello`, but panics unless it is called on the very instance that was made ready.
#[derive(Default)]
pub struct Strict {
    is_ready: bool,
}

impl Clone for Strict {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Service<Request<()>> for Strict {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = <Hello as Service<Request<()>>>::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.is_ready = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<()>) -> Self::Future {
        assert!(std::mem::take(&mut self.is_ready), "it was not made ready");
        hello().call(request)
    }
}
