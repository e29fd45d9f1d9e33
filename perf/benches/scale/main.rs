//! Many sandboxes, many lifecycles, ten times the usual sizes, and a slow network.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod density;
mod latency;
mod sizes;
mod usage;

const PARTS: [(&str, fn()); 5] = [
    ("density", density::live_sandboxes),
    ("lifecycles", density::lifecycles),
    ("directory", sizes::directory),
    ("file", sizes::file),
    ("latency", latency::against_the_stock_client),
];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&&**name)), "the parts are {names:?}");
    for (name, measure) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            println!("\n{name}");
            measure();
        }
    }
}
