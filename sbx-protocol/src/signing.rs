//! The keys of capabilities. Clients derive the secret ones, and servers hold only public ones.

use std::fmt;
use std::str::FromStr;

use ed25519_dalek::{SigningKey, VerifyingKey};

use crate::ids::serde_as_text;
use crate::json::Invalid;
use crate::limits;
use crate::token::Token;

#[derive(Clone)]
pub struct Signer {
    pub epoch: u32,
    pub(crate) key: SigningKey,
}

impl Signer {
    /// `scope` is a pool's id, or a dedicated sandbox's nonce. No job token leads to the result.
    pub fn derive(hf_token: &Token, scope: &str, epoch: u32) -> Self {
        Self {
            epoch,
            key: SigningKey::from_bytes(
                &hf_token.mac(format!("sbx-signing:{epoch}:{scope}").as_bytes()),
            ),
        }
    }

    pub fn public(&self) -> KeySet {
        KeySet(vec![(self.epoch, self.key.verifying_key().to_bytes())])
    }
}

/// Verification keys by epoch, oldest first. Written `EPOCH=HEX,EPOCH=HEX`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeySet(Vec<(u32, [u8; 32])>);

serde_as_text!(KeySet);

impl KeySet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn epochs(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.0.iter().map(|(epoch, _)| *epoch)
    }

    pub fn has(&self, signer: &Signer) -> bool {
        self.0.contains(&(signer.epoch, signer.key.verifying_key().to_bytes()))
    }

    pub(crate) fn get(&self, epoch: u32) -> Option<VerifyingKey> {
        VerifyingKey::from_bytes(&self.0.iter().find(|key| key.0 == epoch)?.1).ok()
    }

    /// Adds the keys of `new` that are newer than all of ours, then drops those before the epoch
    /// `from`, but never the newest. So a late copy of an earlier rotation undoes nothing.
    pub fn rotate(&mut self, new: &Self, from: u32) {
        for key in &new.0 {
            if self.0.last().is_none_or(|newest| newest.0 < key.0) {
                self.0.push(*key);
            }
        }
        let revoked = self
            .0
            .iter()
            .filter(|key| key.0 < from)
            .count()
            .max(self.0.len().saturating_sub(limits::VERIFICATION_KEYS));
        self.0.drain(..revoked.min(self.0.len().saturating_sub(1)));
    }
}

impl FromStr for KeySet {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut keys = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let parse = || {
                let ((epoch, digits), mut key) = (pair.split_once('=')?, [0; 32]);
                hex::decode_to_slice(digits, &mut key).ok()?;
                Some((epoch.parse().ok()?, key))
            };
            let key = parse().filter(|key| keys.0.last().is_none_or(|last| last.0 < key.0));
            keys.0.push(key.ok_or_else(|| {
                Invalid("expected EPOCH=KEY pairs, oldest first, with 64 hex digits each".into())
            })?);
        }
        Ok(keys)
    }
}

impl fmt::Display for KeySet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (epoch, key)) in self.0.iter().enumerate() {
            write!(f, "{}{epoch}={}", if index == 0 { "" } else { "," }, hex::encode(key))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(epoch: u32) -> KeySet {
        Signer::derive(&Token::new("hf"), "pool", epoch).public()
    }

    #[test]
    fn a_late_rotation_brings_no_key_back_and_the_newest_always_stays() {
        let mut keys = key(0);
        for (new, from, left) in
            [(1, 0, vec![0, 1]), (2, 2, vec![2]), (1, 0, vec![2]), (2, 9, vec![2])]
        {
            keys.rotate(&key(new), from);
            assert_eq!(keys.epochs().collect::<Vec<_>>(), left);
            assert_eq!(keys.to_string().parse(), Ok(keys.clone()));
        }
        (3..100).for_each(|epoch| keys.rotate(&key(epoch), 0));
        assert_eq!(keys.epochs().count(), limits::VERIFICATION_KEYS);
    }

    #[test]
    fn a_key_depends_on_the_token_the_scope_and_the_epoch() {
        let nonce = crate::ids::Nonce::from_random([0; 16]);
        let others = [("hf2", "pool", 0), ("hf", "pool2", 0), ("hf", "pool", 1)];
        let of_the_job = Signer::derive(&Token::new("hf").for_job(&nonce), "pool", 0);
        for other in others
            .map(|(token, scope, epoch)| Signer::derive(&Token::new(token), scope, epoch))
            .into_iter()
            .chain([of_the_job])
        {
            assert!(!key(0).has(&Signer { epoch: 0, ..other }));
        }
    }
}
