//! Sends one request, and judges the answer as the specification of OTLP/HTTP says.

use std::io::Read;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use opentelemetry_proto::tonic::collector::profiles::v1development::{
    ExportProfilesPartialSuccess, ExportProfilesServiceResponse,
};
use prost::Message;
use ureq::http::{Response, StatusCode, header};
use ureq::{Agent, Body, SendBody};

use super::redact::redacted;
use super::settings::{Compression, Settings};

/// The longest that one request is waited for.
pub const MAX_PATIENCE: Duration = Duration::from_secs(300);

const MAX_ANSWER_BYTES: u64 = 64 << 10;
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
        (outcome, (!message.is_empty()).then(|| redacted(message, &self.settings)))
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
    let read = body.into_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut bytes);
    if head.status.is_success() {
        // The receiver may have taken it, so it is not sent again.
        let unconfirmed = |why| (Outcome::Unconfirmed, format!("{}, but {why}", head.status));
        return match read.map(|_| success(text_of(header::CONTENT_TYPE), &bytes)) {
            Ok(Some(it)) if it.rejected_profiles > 0 => (
                Outcome::Accepted { rejected: it.rejected_profiles as u64 },
                format!("some profiles were rejected: {}", it.error_message),
            ),
            Ok(Some(it)) => (Outcome::Accepted { rejected: 0 }, it.error_message),
            Ok(None) => unconfirmed("the body is not OTLP's".into()),
            Err(error) => unconfirmed(format!("the body is cut short: {error}")),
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

/// `None` if the body is not that of a success.
fn success(content_type: &str, body: &[u8]) -> Option<ExportProfilesPartialSuccess> {
    match body.trim_ascii() {
        _ if content_type.contains("html") => None,
        // Some receivers answer in JSON whatever they were sent.
        b"{}" | br#"{"partialSuccess":{}}"# => Some(Default::default()),
        _ => Some(
            ExportProfilesServiceResponse::decode(body).ok()?.partial_success.unwrap_or_default(),
        ),
    }
}

/// It is a number of seconds, or a date.
fn retry_after(text: &str) -> Option<Duration> {
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

#[cfg(test)]
mod tests {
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
    }

    #[test]
    fn a_success_that_is_cut_short_or_is_not_otlps_confirms_nothing() {
        assert_eq!(outcome(200, "", br#"{"error":"unauthorized"}"#), Outcome::Unconfirmed);
        assert!(success("text/html", b"").is_none() && success("", b"{}\n").is_some());
        let unreadable = std::fs::File::open("/").unwrap();
        assert_eq!(
            judge(Response::new(Body::builder().reader(unreadable))).0,
            Outcome::Unconfirmed
        );
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(outcome(429, "7", b""), Outcome::Retry(Some(Duration::from_secs(7))));
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_hours(48));
        assert!(retry_after(&date).unwrap() > Duration::from_hours(24));
        assert_eq!(retry_after("Sun, 06 Nov 1994 08:49:37 GMT"), None);
    }
}
