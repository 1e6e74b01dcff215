//! A polite crawler: `cargo run --release -p permit-pool-reqwest --example crawl`.
//!
//! From one page it finds 20 hosts on loopback that link to each other. One is slow, one answers 429
//! with `Retry-After` for a while, one asks for a crawl delay, one redirects and one is down, and none
//! of them holds up the rest. Afterwards the hosts say what they counted. To see that check fail, add
//! `-- --at-once 8 --per-second 100 --ignore-crawl-delay`.

mod audit;
mod server;

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::Parser;
use futures_util::{StreamExt, stream::FuturesUnordered};
use permit_pool::{PerKey, Pool, Quota, clock::TokioClock};
use permit_pool_reqwest::{HostLimits, Hosts};
use reqwest::{Url, header::LOCATION, redirect::Policy};
use reqwest_middleware::ClientWithMiddleware;
use robotxt::Robots;
use tokio::sync::OnceCell;

const AGENT: &str = "crawl-example";
const DAY: Duration = Duration::from_secs(86_400);

/// Crawls its own hosts on loopback, each of which allows 2 requests at once and 5 a second.
#[derive(Parser)]
struct Args {
    /// The most requests to one host at once
    #[arg(long, default_value_t = audit::AT_ONCE)]
    at_once: usize,
    /// The most requests to one host in a second
    #[arg(long, default_value_t = audit::PER_SECOND)]
    per_second: u32,
    /// Take no notice of a `Crawl-delay` in robots.txt
    #[arg(long)]
    ignore_crawl_delay: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let rate = Quota::try_new(args.per_second, Duration::from_secs(1))?;
    let pool = Pool::builder(50).clock(TokioClock::new()).build();
    let hosts = pool.keyed(PerKey::try_new(args.at_once)?.rate(rate));

    let client = reqwest::Client::builder()
        .user_agent(AGENT)
        .timeout(Duration::from_secs(30))
        // A redirect is one more link, so that it waits for its own host.
        .redirect(Policy::none())
        // The hosts are on loopback, where a proxy from the environment could not reach them.
        .no_proxy();
    let crawler = Crawler {
        client: HostLimits::with_pool(hosts.clone()).client(client.build()?),
        hosts,
        args,
    };

    let web = server::start()?;
    let start = Instant::now();
    let fetched = crawler.crawl(web[0].url(0).parse()?).await;
    println!("{} pages in {:.1?}", fetched.len(), start.elapsed());
    audit::audit(&web, &fetched, start)
}

struct Crawler {
    client: ClientWithMiddleware,
    hosts: Hosts,
    args: Args,
}

impl Crawler {
    /// Returns every page that it could fetch. It asks for each link as it finds it, and the client has it wait.
    async fn crawl(&self, seed: Url) -> HashSet<String> {
        let (mut seen, mut fetched) = (HashSet::new(), HashSet::new());
        let mut robots = HashMap::<_, Rc<OnceCell<Robots>>>::new();
        let mut visits = FuturesUnordered::new();
        let mut links = vec![seed];
        loop {
            for url in links.drain(..).filter(|url| seen.insert(url.clone())) {
                let robots = robots.entry(url.origin()).or_default().clone();
                visits.push(async move { (self.visit(&url, &robots).await, url) });
            }
            match visits.next().await {
                Some((Ok(found), url)) => {
                    links = found;
                    fetched.insert(url.into());
                }
                Some((Err(error), url)) => println!("Left out {url}: {}", error.root_cause()),
                None => return fetched,
            }
        }
    }

    /// Fetches a page, and returns its links.
    async fn visit(&self, url: &Url, robots: &OnceCell<Robots>) -> Result<Vec<Url>> {
        let robots = robots.get_or_try_init(|| self.read_robots(url)).await?;
        anyhow::ensure!(robots.is_url_allowed(url), "robots.txt forbids it");
        let response = self.client.get(url.clone()).send().await?;
        if response.status().is_redirection() {
            let location = response.headers().get(LOCATION).context("no Location")?;
            return Ok(vec![url.join(location.to_str()?)?]);
        }
        let page = response.error_for_status()?.text().await?;
        Ok(page.lines().filter_map(|line| line.parse().ok()).collect())
    }

    /// Fetches the robots.txt of a page's host, and gives the host the crawl delay that it asks for.
    async fn read_robots(&self, page: &Url) -> Result<Robots> {
        let response = self.client.get(page.join("/robots.txt")?).send().await?;
        let text = match response.status() {
            reqwest::StatusCode::NOT_FOUND => String::new(),
            _ => response.error_for_status()?.text().await?,
        };
        let robots = Robots::parse(text.as_bytes(), AGENT);
        let usual = Duration::from_secs(1) / self.args.per_second;
        let delay = robots.crawl_delay().filter(|&delay| delay > usual);
        if let Some(delay) = delay.filter(|_| !self.args.ignore_crawl_delay) {
            let learned = PerKey::new(1).rate(Quota::try_new(1, delay)?);
            self.hosts.set_key_for(page.into(), learned, DAY)?;
        }
        Ok(robots)
    }
}
