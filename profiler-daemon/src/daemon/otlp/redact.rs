//! Takes secrets out of what a receiver says, which may quote a token that it does not know.

use std::cmp::Reverse;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use profiler_profile::terminal::wording::escaped;

use super::settings::{PATH, Settings};

const MAX_CHARS: usize = 300;

/// A shorter word is no secret, and is a part of too many others.
const MIN_WORD_BYTES: usize = 4;

pub fn redacted(mut message: String, Settings { url, headers, .. }: &Settings) -> String {
    let decoded = |it: &str| percent_decode_str(it).decode_utf8_lossy().into_owned();
    let login = url.authority().and_then(|it| Some(it.as_str().rsplit_once('@')?.0));
    let parts = [login, url.query(), Some(url.path().trim_end_matches(PATH))].into_iter().flatten();
    let values = || headers.values().flat_map(|it| it.to_str());
    let logins = values().flat_map(|it| BASE64_STANDARD.decode(it.rsplit(' ').next()?).ok());

    let mut texts = Vec::from_iter(parts.chain(values()).flat_map(|it| [it.into(), decoded(it)]));
    texts.extend(logins.flat_map(String::from_utf8));
    texts.extend(
        login
            .iter()
            .flat_map(|&it| [it.into(), decoded(it)])
            .map(|it: String| BASE64_STANDARD.encode(it)),
    );
    let words = |separators: &'static str| {
        texts.iter().flat_map(move |it| it.split(move |c| separators.contains(c)))
    };
    let mut secrets =
        Vec::from_iter(words(" :").chain(words(" :&=,;/")).filter(|it| it.len() >= MIN_WORD_BYTES));
    secrets.sort_by_key(|it| Reverse(it.len()));
    secrets.into_iter().for_each(|secret| message = message.replace(secret, "***"));
    escaped(&String::from_iter(message.trim().chars().take(MAX_CHARS)))
}

#[cfg(test)]
mod tests {
    use super::super::{Given, Secret};
    use super::*;

    #[test]
    fn a_secret_is_taken_out_in_each_form_that_a_receiver_knows_it_in() {
        let given = Given {
            endpoint: Some(Secret("http://me:pass%40w%2Fx@a/v1/in-path?key=in-query".into())),
            headers: vec![Secret(format!(
                "Authorization=Basic {}",
                BASE64_STANDARD.encode("u:in-header")
            ))],
            ..Given::default()
        };
        let settings = Settings::resolve(given, &|_| None, Given::default()).unwrap().unwrap();
        for (said, shown) in [
            ("no me:pass@w/x", "no me:***"),
            ("no u:in-header", "no u:***"),
            ("no dTppbi1oZWFkZXI=, bWU6cGFzc0B3L3g=", "no ***, ***"),
            (
                "POST /v1/in-path/v1development/profiles?key=in-query",
                "POST ***/v1development/profiles?***",
            ),
        ] {
            assert_eq!(redacted(said.into(), &settings), shown);
        }
    }
}
