//! Whose request it is.

use http::{HeaderMap, HeaderValue};
use permit_pool::tower::ClientAddress;

const PROXY: &str = "10.0.0.1";

fn behind_proxies() -> ClientAddress {
    let trust = |it: ClientAddress, net: &str| it.trust([net.parse().unwrap()]);
    ["10.0.0.0/8", "fd00::/8"]
        .into_iter()
        .fold(ClientAddress::new(), trust)
}

fn client(
    address: &ClientAddress,
    peer: &str,
    name: &'static str,
    lines: impl AsRef<[u8]>,
) -> String {
    let mut headers = HeaderMap::new();
    for line in lines.as_ref().split(|&byte| byte == b'\n') {
        headers.append(name, HeaderValue::from_bytes(line).unwrap());
    }
    address.resolve(peer.parse().unwrap(), &headers).to_string()
}

#[test]
fn the_client_is_the_first_from_the_right_that_is_not_trusted() {
    for (lines, expected) in [
        ("198.51.100.7:52241", "198.51.100.7"),
        ("[2001:db8::1]:443", "2001:db8::"),
        ("2001:db8:1:2:3:4:5:6", "2001:db8:1:2::"),
        ("2001:db8::1:52241", "2001:db8::"),
        ("::ffff:198.51.100.7", "198.51.100.7"),
        ("::ffff:198.51.100.7:5224", "198.51.100.7"),
        ("198.51.100.7, fd00::1%eth0, [fd00::2%7]:80", "198.51.100.7"),
        ("64:ff9b::198.51.100.7", "198.51.100.7"),
        (
            "192.0.2.66,198.51.100.7 ,, 10.0.0.2:80,\t[fd00::1]",
            "198.51.100.7",
        ),
        ("192.0.2.66\n198.51.100.7\n10.0.0.2", "198.51.100.7"),
        ("10.0.0.9, 198.51.100.7", "198.51.100.7"),
        ("10.0.0.3, 10.0.0.2", "10.0.0.3"),
        ("192.0.2.66, unknown, 10.0.0.2", "10.0.0.2"),
        ("", PROXY),
    ] {
        for peer in [PROXY, "::ffff:10.0.0.1"] {
            let found = client(&behind_proxies(), peer, "x-forwarded-for", lines);
            assert_eq!(found, expected, "{lines}");
        }
    }
}

#[test]
fn forwarded_is_read_by_its_grammar() {
    let address = behind_proxies().use_forwarded();
    for (lines, expected) in [
        (
            "for=192.0.2.66, for=198.51.100.7;proto=https;by=10.0.0.1",
            "198.51.100.7",
        ),
        (
            r#"proto=http; For="[2001:db8::1]:4711", for="10.0.0.2:_port""#,
            "2001:db8::",
        ),
        (
            r#"for=198.51.100.7;host="a,for=192.0.2.66;b""#,
            "198.51.100.7",
        ),
        (
            r#"for=198.51.100.7;host="\";for=192.0.2.66;\\""#,
            "198.51.100.7",
        ),
        ("for=192.0.2.66, for=_hidden", PROXY),
        ("for=192.0.2.66, proto=https", PROXY),
    ] {
        assert_eq!(
            client(&address, PROXY, "forwarded", lines),
            expected,
            "{lines}"
        );
    }
}

#[test]
fn only_the_chosen_header_is_read_and_only_from_a_trusted_peer() {
    let (listed, forwarded) = (
        ("x-forwarded-for", "192.0.2.66"),
        ("forwarded", "for=192.0.2.66"),
    );
    for (address, peer, (name, line)) in [
        (ClientAddress::new(), PROXY, listed),
        (behind_proxies(), "203.0.113.9", listed),
        (behind_proxies(), PROXY, forwarded),
        (behind_proxies().use_forwarded(), PROXY, listed),
    ] {
        assert_eq!(client(&address, peer, name, line), peer);
    }
}

#[test]
fn nothing_that_a_client_writes_changes_its_address() {
    let pieces: [&[u8]; 9] = [
        b"\"",
        b"\\",
        b",",
        b";",
        b"\n",
        b"\xff",
        b"for=",
        b"10.0.0.5",
        b"192.0.2.66",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5_000 {
        let forged =
            Vec::from_iter((0..random.u8(..9)).map(|_| pieces[random.usize(..9)])).concat();
        for (address, name, appended) in [
            (behind_proxies(), "x-forwarded-for", ", 198.51.100.7"),
            (
                behind_proxies().use_forwarded(),
                "forwarded",
                ", for=\"198.51.100.7:1\"",
            ),
        ] {
            let lines = [&forged, appended.as_bytes()].concat();
            assert_eq!(client(&address, PROXY, name, lines), "198.51.100.7");
        }
    }
}

#[test]
fn the_ipv6_prefix_can_be_set() {
    let found = |bits| {
        client(
            &ClientAddress::new().ipv6_prefix(bits),
            "2001:db8:1:2::9",
            "via",
            "",
        )
    };
    assert_eq!([48, 128].map(found), ["2001:db8:1::", "2001:db8:1:2::9"]);
    assert!(ClientAddress::new().try_ipv6_prefix(0).is_err());
}

#[test]
#[cfg(not(lean))]
fn a_request_with_no_peer_is_a_500_whose_cause_names_the_fix() {
    use axum::extract::connect_info::MockConnectInfo;
    use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock, tower::RateLayer};
    use tower::Layer;

    use crate::support::{get, hello};

    let clients = KeyedRateLimiter::new(Quota::per_hour(9), ManualClock::new());
    let service = RateLayer::by_client(clients, ClientAddress::new())
        .on_rejection(|it| it.response(it.cause().unwrap().to_string()))
        .layer(hello());
    let response = get(&service, "/");
    assert_eq!(response.status(), 500);
    assert!(
        response
            .body()
            .contains("into_make_service_with_connect_info")
    );
    let peer = MockConnectInfo(std::net::SocketAddr::from(([192, 0, 2, 7], 1)));
    assert_eq!(get(&peer.layer(service), "/").status(), 200);
}
