//! Sends one request, and judges the answer as the specification of OTLP/HTTP says.

use std::io::Read;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceResponse;
use profiler_profile::terminal::wording::escaped;
use prost::Message;
use ureq::http::{Response, StatusCode, header};
use ureq::{Agent, Body, SendBody};

use super::settings::{Compression, Settings};

/// The longest that one request is waited for.
pub const MAX_PATIENCE: Duration = Duration::from_secs(300);

const MAX_ANSWER_BYTES: u64 = 64 << 10;
const MAX_MESSAGE_CHARS: usize = 300;
const PROTOBUF: &str = "application/x-protobuf";

pub struct Client {
    pub settings: Settings,
    agent: Agent,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The receiver has taken all but this many profiles.
    Accepted {
        rejected: u64,
    },
    Rejected,
    /// Something answered with success, but not as a receiver of OTLP would.
    Unconfirmed,
    /// The receiver does not have it. It may say how long to wait.
    Retry(Option<Duration>),
    /// It was sent whole, so the receiver may have it.
    Unanswered,
}

/// `google.rpc.Status`, the body of a failure.
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

impl Client {
    pub fn new(settings: Settings) -> Result<Self> {
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            // A redirect would take the headers to another host.
            .max_redirects(0)
            .user_agent(concat!("memprofd/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(settings.timeout))
            .timeout_connect(Some(settings.timeout));
        if settings.url.scheme_str() == Some("https") {
            config = config.tls_config(super::tls::config(&settings)?);
        }
        if is_loopback(&settings) {
            config = config.proxy(None);
        }
        Ok(Self { agent: config.build().into(), settings })
    }

    /// Also gives what there is to tell the user, free of secrets. `body` is compressed already.
    pub fn send(&self, body: &[u8], patience: Duration) -> (Outcome, Option<String>) {
        let request = self.agent.post(&self.settings.url).config();
        let mut request = request.timeout_global(Some(patience)).build();
        for (name, value) in &self.settings.headers {
            request = request.header(name, value);
        }
        if self.settings.compression == Compression::Gzip {
            request = request.header(header::CONTENT_ENCODING, "gzip");
        }
        let request = request.content_type(PROTOBUF).header(header::CONTENT_LENGTH, body.len());
        let mut unsent = body;
        let (outcome, message) = match request.send(SendBody::from_reader(&mut unsent)) {
            Ok(response) => judge(response),
            Err(error) if unsent.is_empty() => (Outcome::Unanswered, format!("no answer: {error}")),
            Err(error) => (Outcome::Retry(None), format!("{error}{}", self.advice(&error))),
        };
        (outcome, (!message.is_empty()).then(|| self.safe_to_show(message)))
    }

    /// The unit's filter drops packets, which looks like a host that is down.
    fn advice(&self, error: &ureq::Error) -> &'static str {
        let may_be_filtered = matches!(
            error,
            ureq::Error::Timeout(_) | ureq::Error::HostNotFound | ureq::Error::Io(_)
        );
        match may_be_filtered
            && std::env::var_os("INVOCATION_ID").is_some()
            && !is_loopback(&self.settings)
        {
            true => "; the unit reaches only the addresses in its IPAddressAllow=",
            false => "",
        }
    }

    /// A receiver may quote what it was sent, such as a token that it does not know.
    fn safe_to_show(&self, mut message: String) -> String {
        let Settings { url, headers, .. } = &self.settings;
        let user = url.authority().and_then(|it| Some(it.as_str().rsplit_once('@')?.0));
        let basic = user.map(|it| base64::Engine::encode(&base64::prelude::BASE64_STANDARD, it));
        let texts = headers.values().flat_map(|it| it.to_str()).chain(user).chain(url.query());
        let words =
            texts.chain(basic.as_deref()).flat_map(|it| it.split([' ', ':', '&', '=', ',', ';']));
        let mut words = Vec::from_iter(words.filter(|it| it.len() >= 4));
        words.sort_by_key(|it| std::cmp::Reverse(it.len()));
        words.into_iter().for_each(|word| message = message.replace(word, "***"));
        escaped(&String::from_iter(message.trim().chars().take(MAX_MESSAGE_CHARS)))
    }
}

fn is_loopback(settings: &Settings) -> bool {
    let host = settings.url.host().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

fn judge(response: Response<Body>) -> (Outcome, String) {
    let (head, body) = response.into_parts();
    let text_of = |name| head.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let mut bytes = Vec::new();
    let _judged_by_its_start = body.into_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut bytes);
    if head.status.is_success() {
        let is_json = text_of(header::CONTENT_TYPE).contains("json");
        return match ExportProfilesServiceResponse::decode(&*bytes).map(|it| it.partial_success) {
            Ok(Some(it)) if it.rejected_profiles > 0 => (
                Outcome::Accepted { rejected: it.rejected_profiles as u64 },
                format!("some profiles were rejected: {}", it.error_message),
            ),
            Ok(it) => (Outcome::Accepted { rejected: 0 }, it.unwrap_or_default().error_message),
            Err(_) if is_json && !bytes.windows(8).any(|it| it == b"rejected") => {
                (Outcome::Accepted { rejected: 0 }, String::new())
            }
            Err(_) => {
                (Outcome::Unconfirmed, format!("{}, but the body is not OTLP's", head.status))
            }
        };
    }
    let status = Status::decode(&*bytes).ok().filter(|it| !it.message.is_empty());
    let message = status.map_or_else(|| String::from_utf8_lossy(&bytes).into(), |it| it.message);
    let outcome = match head.status {
        StatusCode::TOO_MANY_REQUESTS
        | StatusCode::BAD_GATEWAY
        | StatusCode::SERVICE_UNAVAILABLE
        | StatusCode::GATEWAY_TIMEOUT => Outcome::Retry(retry_after(text_of(header::RETRY_AFTER))),
        _ => Outcome::Rejected,
    };
    (outcome, format!("{} {message}", head.status))
}

/// It is a number of seconds, or a date.
fn retry_after(text: &str) -> Option<Duration> {
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesPartialSuccess;

    use super::*;

    fn outcome(status: u16, retry_after: &str, body: &[u8]) -> Outcome {
        let response = Response::builder().status(status).header(header::RETRY_AFTER, retry_after);
        judge(response.body(Body::builder().data(body)).unwrap()).0
    }

    #[test]
    fn only_four_failures_are_retried_and_no_partial_success_is() {
        let retried = (300..600).filter(|&it| outcome(it, "soon", b"") == Outcome::Retry(None));
        assert_eq!(Vec::from_iter(retried), [429, 502, 503, 504]);
        for (rejected_profiles, rejected) in [(0, 0), (3, 3), (-1, 0)] {
            let partial =
                ExportProfilesPartialSuccess { rejected_profiles, error_message: "x".into() };
            let body =
                ExportProfilesServiceResponse { partial_success: Some(partial) }.encode_to_vec();
            assert_eq!(outcome(200, "", &body), Outcome::Accepted { rejected });
        }
        assert_eq!(outcome(200, "", b"<html>Log in</html>"), Outcome::Unconfirmed);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(outcome(429, "7", b""), Outcome::Retry(Some(Duration::from_secs(7))));
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_hours(48));
        assert!(retry_after(&date).unwrap() > Duration::from_hours(24));
        assert_eq!(retry_after("Sun, 06 Nov 1994 08:49:37 GMT"), None);
    }
}
