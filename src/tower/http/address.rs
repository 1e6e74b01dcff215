//! Which address a request is from, behind proxies or not.

use alloc::sync::Arc;
use core::{
    iter,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use http::{HeaderMap, header::FORWARDED};
use ipnet::{IpNet, Ipv6Net};

use crate::bounds::{self, InvalidSetting};

/// A translator's IPv4 clients, which would all fall into one IPv6 prefix (RFC 6052).
const NAT64: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);

/// How to tell clients apart by address, for `RateLayer::by_client` or a key of your own.
///
/// The client is the peer, and no header is read, unless the peer is a [trusted](Self::trust) proxy.
/// Then `X-Forwarded-For` is walked from the right, to the first address that is not trusted. What
/// stands left of that was written by the client, and is never looked at. A proxy that names no
/// address, as with `unknown`, is itself the client.
///
/// Ports are dropped, and an IPv6 address is cut to its [prefix](Self::ipv6_prefix). One that stands for
/// an IPv4 address is that address.
///
/// ```
/// use permit_pool::tower::ClientAddress;
///
/// let clients = ClientAddress::new().trust(["10.0.0.0/8".parse()?]);
/// let request = http::Request::builder().header("x-forwarded-for", "192.0.2.66, [2001:db8::1]:443, 10.0.0.2");
/// let headers = request.headers_ref().unwrap();
/// assert_eq!(clients.resolve("10.0.0.1".parse()?, headers).to_string(), "2001:db8::");
/// assert_eq!(clients.resolve("203.0.113.9".parse()?, headers).to_string(), "203.0.113.9");
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "this only describes how to find an address"]
pub struct ClientAddress {
    trusted: Arc<[IpNet]>,
    reads_forwarded: bool,
    ipv6_prefix: u8,
}

impl ClientAddress {
    /// Trusts no proxy, and keys IPv6 by 64 bits.
    pub fn new() -> Self {
        Self {
            trusted: Arc::default(),
            reads_forwarded: false,
            ipv6_prefix: 64,
        }
    }

    /// Adds networks of your own proxies, each of which appends its peer to the header. List no network
    /// that has clients in it: they could choose their own addresses. One address is written
    /// `127.0.0.1/32` or `::1/128`.
    pub fn trust(mut self, proxies: impl IntoIterator<Item = IpNet>) -> Self {
        self.trusted = self.trusted.iter().copied().chain(proxies).collect();
        self
    }

    /// Reads `Forwarded` (RFC 7239) in place of `X-Forwarded-For`. Only one is ever read, since a
    /// proxy passes the other on as the client wrote it.
    ///
    /// ```
    /// let clients = permit_pool::tower::ClientAddress::new().trust(["10.0.0.0/8".parse()?]).use_forwarded();
    /// let request = http::Request::builder().header("forwarded", "for=192.0.2.60;proto=https");
    /// assert_eq!(clients.resolve("10.0.0.1".parse()?, request.headers_ref().unwrap()).to_string(), "192.0.2.60");
    /// # anyhow::Ok(())
    /// ```
    pub fn use_forwarded(mut self) -> Self {
        self.reads_forwarded = true;
        self
    }

    /// How many leading bits of an IPv6 address make a client. One subscriber has at least a /64.
    ///
    /// # Panics
    ///
    /// If `bits` is not from 1 to 128.
    #[track_caller]
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        bounds::owned_or_panic(self.try_ipv6_prefix(bits))
    }

    /// Like [`ipv6_prefix`](Self::ipv6_prefix), with an error in place of the panic.
    ///
    /// ```
    /// let error = permit_pool::tower::ClientAddress::new().try_ipv6_prefix(129).unwrap_err();
    /// assert_eq!(error.to_string(), "an IPv6 prefix must be from 1 to 128, but is 129");
    /// ```
    pub fn try_ipv6_prefix(mut self, bits: u8) -> Result<Self, InvalidSetting> {
        bounds::try_check("an IPv6 prefix", bits.into(), 1, 128)?;
        self.ipv6_prefix = bits;
        Ok(self)
    }

    /// The client of a request that came from `peer`, on any server.
    pub fn resolve(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        let is_trusted = |address: &IpAddr| self.trusted.iter().any(|net| net.contains(address));
        let mut client = peer.to_canonical();
        if is_trusted(&client) {
            for hop in self.hops(headers) {
                client = hop;
                if !is_trusted(&hop) {
                    break;
                }
            }
        }
        match client {
            IpAddr::V4(_) => client,
            IpAddr::V6(address) if NAT64.contains(&address) => {
                Ipv4Addr::from_bits(address.to_bits() as u32).into()
            }
            IpAddr::V6(address) => Ipv6Net::new_assert(address, self.ipv6_prefix)
                .network()
                .into(),
        }
    }

    /// The addresses in the header, from the right, for as long as they can be read. It takes bytes,
    /// so that nothing which a client puts before a proxy's entry can spoil that.
    fn hops(&self, headers: &HeaderMap) -> impl Iterator<Item = IpAddr> {
        let lines = match self.reads_forwarded {
            true => headers.get_all(FORWARDED),
            false => headers.get_all("x-forwarded-for"),
        };
        let lines = lines.into_iter().rev();
        let entries = lines.flat_map(|line| split_from_right(line.as_bytes(), b','));
        entries.map_while(|entry| match self.reads_forwarded {
            true => address_of(split_from_right(entry, b';').find_map(|pair| {
                let (name, node) = pair.split_at_checked("for=".len())?;
                name.eq_ignore_ascii_case(b"for=").then_some(node)
            })?),
            false => address_of(entry),
        })
    }
}

impl Default for ClientAddress {
    fn default() -> Self {
        Self::new()
    }
}

/// The parts between separators that are not in quotes, last first, trimmed, and without empty ones.
/// A proxy may quote a client's own text, such as its `Host`.
fn split_from_right(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    let parts = iter::from_fn(move || {
        let (text, mut is_quoted) = (rest?, false);
        let at = (0..text.len()).rfind(|&at| {
            // An opening quote follows `=`, so one after a backslash is within the string.
            is_quoted ^= text[at] == b'"' && !(is_quoted && text[..at].ends_with(b"\\"));
            text[at] == separator && !is_quoted
        });
        rest = at.map(|at| &text[..at]);
        Some(text[at.map_or(0, |at| at + 1)..].trim_ascii())
    });
    parts.filter(|part| !part.is_empty())
}

/// `192.0.2.7`, `2001:db8::1` or `[2001:db8::1]`, perhaps in quotes, and perhaps with a zone or a port.
fn address_of(node: &[u8]) -> Option<IpAddr> {
    let node = core::str::from_utf8(node).ok()?.trim_matches('"');
    let host = node.trim_start_matches('[').split([']', '%']).next()?;
    let without_port = || host.rsplit_once(':')?.0.parse().ok();
    let address: IpAddr = host.parse().ok().or_else(without_port)?;
    Some(address.to_canonical())
}
