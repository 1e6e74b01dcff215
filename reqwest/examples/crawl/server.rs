//! A small web on loopback, with a port for each host. Every host keeps its own record of visits.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::{Path, State},
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use scopeguard::defer;
use tokio::{net::TcpSocket, time::sleep};

const HOSTS: usize = 20;
pub const PAGES: usize = 24;
/// After this many requests, the busy host refuses all for `WAIT`.
const WAIT_AFTER: usize = 8;
const WAIT: Duration = Duration::from_secs(2);
/// What the frail host asks for in its robots.txt.
pub const CRAWL_DELAY: Duration = Duration::from_millis(350);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Fast,
    Slow,
    Busy,
    Frail,
    /// Its links to other hosts go through a redirect of its own.
    Redirects,
    Down,
}

/// What a host has counted.
#[derive(Clone, Default)]
pub struct Visits {
    pub arrivals: Vec<Instant>,
    pub peak: usize,
    pub refused: usize,
    running: usize,
}

pub struct Host {
    pub kind: Kind,
    pub address: SocketAddr,
    /// Every host's address, to link to.
    web: Vec<SocketAddr>,
    index: usize,
    visits: Mutex<Visits>,
}

/// Serves until the program ends.
pub fn start() -> io::Result<Vec<Arc<Host>>> {
    let sockets: Vec<_> = (0..HOSTS).map(|_| bind()).collect::<Result<_, _>>()?;
    let addresses = sockets.iter().map(TcpSocket::local_addr);
    let web: Vec<_> = addresses.collect::<Result<_, _>>()?;

    let mut hosts = Vec::new();
    for (index, socket) in sockets.into_iter().enumerate() {
        let kind = match index {
            1 => Kind::Slow,
            2 => Kind::Busy,
            3 => Kind::Down,
            4 => Kind::Frail,
            5 => Kind::Redirects,
            _ => Kind::Fast,
        };
        let host = Arc::new(Host {
            kind,
            address: web[index],
            web: web.clone(),
            index,
            visits: Mutex::default(),
        });
        if kind == Kind::Down {
            // It never listens, and keeps its port so that no other program gets the requests.
            std::mem::forget(socket);
        } else {
            let app = Router::new().route("/{page}", get(serve));
            let server = axum::serve(socket.listen(128)?, app.with_state(host.clone()));
            tokio::spawn(server.into_future());
        }
        hosts.push(host);
    }
    Ok(hosts)
}

fn bind() -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    Ok(socket)
}

impl Host {
    pub fn url(&self, page: usize) -> String {
        format!("http://{}/{page}", self.address)
    }

    pub fn visits(&self) -> Visits {
        self.visits.lock().unwrap().clone()
    }

    /// A page is a link on each line: to as many as four pages below it, which nothing else links
    /// to, and to the front page of another host.
    fn page(&self, page: usize) -> String {
        let below = (4 * page + 1..=4 * page + 4).filter(|&page| page < PAGES);
        let mut links: Vec<_> = below.map(|page| self.url(page)).collect();
        let other = self.web[(self.index + page + 1) % HOSTS];
        links.push(match self.kind {
            Kind::Redirects if page == 0 => format!("http://{}/away", self.address),
            _ => format!("http://{other}/0"),
        });
        links.join("\n")
    }

    /// Counts a request in, and says how long it must stay away if it is refused.
    fn arrive(&self) -> Option<Duration> {
        let mut visits = self.visits.lock().unwrap();
        let now = Instant::now();
        visits.arrivals.push(now);
        visits.running += 1;
        visits.peak = visits.peak.max(visits.running);

        let until = *visits.arrivals.get(WAIT_AFTER)? + WAIT;
        let refuses = self.kind == Kind::Busy && now < until;
        visits.refused += usize::from(refuses);
        refuses.then(|| until - now)
    }
}

async fn serve(State(host): State<Arc<Host>>, Path(path): Path<String>) -> Response {
    let wait = host.arrive();
    defer! { host.visits.lock().unwrap().running -= 1 }
    if let Some(wait) = wait {
        // The header is in whole seconds, and rounding down would invite the client back too soon.
        let header = [(RETRY_AFTER, wait.as_secs_f64().ceil().to_string())];
        return (StatusCode::TOO_MANY_REQUESTS, header).into_response();
    }
    let page = match (&*path, path.parse()) {
        ("robots.txt", _) if host.kind == Kind::Frail => {
            let delay = CRAWL_DELAY.as_secs_f64();
            return format!("User-agent: *\nCrawl-delay: {delay}\n").into_response();
        }
        ("away", _) => {
            let next = host.web[host.index + 1];
            return Redirect::temporary(&format!("http://{next}/0")).into_response();
        }
        (_, Ok(page @ ..PAGES)) => page,
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let millis = match host.kind {
        Kind::Slow => 700,
        _ => fastrand::u64(10..=50),
    };
    sleep(Duration::from_millis(millis)).await;
    host.page(page).into_response()
}
