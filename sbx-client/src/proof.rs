//! What a client shows to one execution: capabilities, or where the server has no keys, a token.

use std::sync::{Arc, Mutex};

use http::HeaderMap;
use sbx_io::{lock, planted};
use sbx_protocol::capability::{Access, Claims};
use sbx_protocol::headers;
use sbx_protocol::identity::{Identity, Route};
use sbx_protocol::limits::CAPABILITY_LIFE;
use sbx_protocol::signing::Signer;
use sbx_protocol::token::Token;
use tokio::time::Instant;

use crate::server::Server;

/// Of one handle. A port's are among them.
const KEPT: usize = 8;

pub struct Proof {
    /// The stock token, which names no execution.
    pub token: Token,
    minter: Option<(Identity, Mutex<Minter>)>,
}

struct Minter {
    signer: Signer,
    /// What the server's clock said, and when. Our own wall clock is never asked.
    clock: (u64, Instant),
    /// By access and holder.
    minted: Vec<((Access, u32), Instant, Token)>,
}

impl Proof {
    pub fn new(server: &Server, token: Token, route: Option<Route>) -> Arc<Self> {
        if planted("host-token-as-sandbox-token") {
            return Arc::new(Self { token: server.greeting().token, minter: None });
        }
        let minter = route.and_then(|Route { identity, keys, now_ms }| {
            let minter = Minter {
                signer: server.signer(&keys)?,
                clock: (now_ms, Instant::now()),
                minted: Vec::new(),
            };
            Some((identity, minter.into()))
        });
        Arc::new(Self { token, minter })
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.minter.as_ref().map(|(identity, _)| identity)
    }

    /// One capability serves for half of its life, so that few are signed and few verified.
    pub fn show(&self, access: Access, holder: u32) -> Token {
        let Some((_, minter)) = &self.minter else { return self.token.clone() };
        let is_fit = |minted: &&(_, Instant, Token)| {
            minted.0 == (access, holder) && minted.1.elapsed() < CAPABILITY_LIFE / 2
        };
        if let Some((.., capability)) = lock(minter).minted.iter().rfind(is_fit) {
            return capability.clone();
        }
        let Some((capability, _)) = self.mint(access, holder) else { return self.token.clone() };
        let minted = &mut lock(minter).minted;
        minted.drain(..minted.len().saturating_sub(KEPT - 1));
        minted.push(((access, holder), Instant::now(), capability.clone()));
        capability
    }

    /// Also returns when it was issued, by the server's clock.
    pub fn mint(&self, access: Access, holder: u32) -> Option<(Token, u64)> {
        let (identity, minter) = self.minter.as_ref()?;
        let Minter { signer, clock: (then_ms, then), .. } = &*lock(minter);
        let issued_ms =
            then_ms.saturating_add(u64::try_from(then.elapsed().as_millis()).unwrap_or(0));
        Some((
            Claims { identity: identity.clone(), access, issued_ms, holder, epoch: signer.epoch }
                .sign(signer),
            issued_ms,
        ))
    }

    /// Takes the time or the keys that a denial came with. Returns whether that may help.
    pub fn correct(&self, server: &Server, denial: &HeaderMap) -> bool {
        let Some((_, minter)) = &self.minter else { return false };
        let text = |name| denial.get(name)?.to_str().ok();
        let now_ms = text(headers::TIME).and_then(|ms| ms.parse().ok());
        let signer = text(headers::KEYS).and_then(|keys| server.signer(&keys.parse().ok()?));
        let (mut minter, is_corrected) = (lock(minter), now_ms.is_some() || signer.is_some());
        minter.minted.clear();
        minter.clock = now_ms.map_or(minter.clock, |now_ms| (now_ms, Instant::now()));
        signer.into_iter().for_each(|signer| minter.signer = signer);
        is_corrected
    }
}
