//! File names and arguments that are not UTF-8, carried in JSON strings.
//!
//! A stray byte `b` travels as the private-use character `U+10FF00 + b`. Those 128 characters
//! themselves travel as their four bytes, so every name comes back as it was.

const BASE: u32 = 0x10_FF00;

fn stray_byte(c: char) -> Option<u8> {
    u8::try_from(u32::from(c).checked_sub(BASE)?).ok().filter(|byte| !byte.is_ascii())
}

pub fn encode(bytes: &[u8]) -> String {
    // In UTF-8, every character that stands in for a byte begins with 0xF4.
    if let Ok(text) = str::from_utf8(bytes)
        && !bytes.contains(&0xF4)
    {
        return text.into();
    }
    let stand_in = |byte: &u8| char::from_u32(BASE + u32::from(*byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match stray_byte(c) {
                Some(_) => text.extend(c.to_string().as_bytes().iter().filter_map(stand_in)),
                None => text.push(c),
            }
        }
        text.extend(chunk.invalid().iter().filter_map(stand_in));
    }
    text
}

pub fn decode(text: &str) -> Vec<u8> {
    // Every stand-in begins with this byte.
    if !text.as_bytes().contains(&0xF4) {
        return text.into();
    }
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        match stray_byte(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_name_round_trips(
            head in any::<Vec<u8>>(),
            text in "[a雪\u{10FF41}\u{10FF80}\u{10FFFF}]*",
        ) {
            let name = [head, text.into_bytes()].concat();
            prop_assert_eq!(decode(&encode(&name)), name);
        }

        #[test]
        fn ordinary_text_is_left_alone(text in "[^\u{10FF80}-\u{10FFFF}]*") {
            prop_assert_eq!(encode(text.as_bytes()), text);
        }
    }
}
