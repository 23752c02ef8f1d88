//! Where profiles are sent. Flags override OpenTelemetry's variables, which override the file.
//!
//! A header or a URL may hold a secret, so no error here repeats one.

use std::convert::Infallible;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use percent_encoding::percent_decode_str;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri, header};

pub const PATH: &str = "/v1development/profiles";

/// Text that is checked only where its errors can leave it out.
#[derive(Clone, serde::Deserialize)]
pub struct Secret(pub String);

impl FromStr for Secret {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(secret)")
    }
}

/// The settings from one source.
#[derive(Default)]
pub struct Given {
    pub endpoint: Option<Secret>,
    /// Whether the endpoint is used as it is, rather than as a base.
    pub has_whole_url: bool,
    pub headers: Vec<Secret>,
    pub certificate: Option<PathBuf>,
    pub client_certificate: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub timeout: Option<Duration>,
    pub compression: Option<Compression>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
}

#[derive(Clone)]
pub struct Settings {
    pub url: Uri,
    pub headers: HeaderMap,
    pub certificate: Option<PathBuf>,
    /// The certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub timeout: Duration,
    pub compression: Compression,
}

impl fmt::Debug for Settings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.origin())
    }
}

impl Settings {
    /// `None` if no source has an endpoint. `variable` looks up the environment.
    pub fn resolve(
        flags: Given,
        variable: &dyn Fn(&str) -> Option<String>,
        file: Given,
    ) -> Result<Option<Self>> {
        let environment = Environment(variable);
        let is_wanted = flags.endpoint.is_some() || file.endpoint.is_some();
        if !is_wanted && (environment.get("ENDPOINT").is_none() || environment.is_disabled()) {
            return Ok(None);
        }
        let all = [flags, environment.given()?, file];
        let with_endpoint = all.iter().position(|it| it.endpoint.is_some()).unwrap_or(0);
        if with_endpoint == 1 {
            environment.check_protocol()?;
        }
        let path = |of: fn(&Given) -> &Option<PathBuf>| all.iter().find_map(|it| of(it).clone());
        let identity = (path(|it| &it.client_certificate), path(|it| &it.client_key));
        ensure!(
            identity.0.is_some() == identity.1.is_some(),
            "otlp_client_certificate and otlp_client_key must be set together"
        );
        let headers = all.iter().rev().flat_map(|it| &it.headers).map(parse_header);
        let headers = headers.collect::<Result<Vec<_>>>().context("bad OTLP header")?;
        let settings = Self {
            url: url(&all[with_endpoint]).context("bad OTLP endpoint")?,
            headers: headers.into_iter().fold(HeaderMap::new(), |mut all, (name, value)| {
                all.insert(name, value);
                all
            }),
            certificate: path(|it| &it.certificate),
            identity: identity.0.zip(identity.1),
            timeout: all.iter().find_map(|it| it.timeout).unwrap_or(Duration::from_secs(10)),
            compression: all.iter().find_map(|it| it.compression).unwrap_or(Compression::None),
        };
        Ok(Some(settings))
    }

    /// The URL without the parts in which services put tokens.
    pub fn origin(&self) -> String {
        let authority = self.url.authority().map_or("", |it| it.as_str());
        let host = authority.rsplit('@').next().unwrap_or_default();
        format!("{}://{host}", self.url.scheme_str().unwrap_or_default())
    }
}

fn url(given: &Given) -> Result<Uri> {
    let text = given.endpoint.as_ref().map_or("", |it| it.0.trim());
    let is_http = |url: &Uri| {
        let host = url.authority().and_then(|it| it.as_str().rsplit('@').next());
        // A password with a slash in it would pass for a port.
        let has_port = host.is_some_and(|it| Some(it) != url.host());
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.host().is_some_and(|it| !it.is_empty())
            && (!has_port || url.port_u16().is_some())
    };
    let url = (text.parse::<Uri>().ok().filter(is_http))
        .context("it must be an http or https URL, such as http://localhost:4318")?;
    let base = url.path().trim_end_matches('/');
    if given.has_whole_url {
        return Ok(url);
    }
    let query = url.query().map_or(String::new(), |it| format!("?{it}"));
    let path = format!("{}{PATH}{query}", base.strip_suffix(PATH).unwrap_or(base));
    Ok(ureq::http::uri::Builder::from(url).path_and_query(path).build()?)
}

fn parse_header(Secret(text): &Secret) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(['=', ':']).context("write it as NAME=VALUE")?;
    let name: HeaderName = name.trim().parse().context("write it as NAME=VALUE")?;
    let is_ours = [
        header::CONTENT_LENGTH,
        header::CONTENT_TYPE,
        header::CONTENT_ENCODING,
        header::TRANSFER_ENCODING,
    ];
    ensure!(!is_ours.contains(&name), "memprofd sets {name} itself");
    let value = HeaderValue::from_str(value.trim()).ok().filter(|it| it.to_str().is_ok());
    let mut value = value.context("its value must be printable ASCII")?;
    value.set_sensitive(true);
    Ok((name, value))
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    /// An empty variable counts as unset.
    fn exact(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.trim().to_owned()).filter(|it| !it.is_empty())
    }

    fn get(&self, suffix: &str) -> Option<String> {
        let of = |signal| self.exact(&format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
        of("PROFILES_").or_else(|| of(""))
    }

    fn is_disabled(&self) -> bool {
        self.exact("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
    }

    /// An endpoint that was set up for gRPC has another port.
    fn check_protocol(&self) -> Result<()> {
        ensure!(
            self.get("PROTOCOL").is_none_or(|it| it.to_lowercase().starts_with("http/")),
            "memprofd sends OTLP only over HTTP; set OTEL_EXPORTER_OTLP_PROFILES_PROTOCOL to \
             http/protobuf, and OTEL_EXPORTER_OTLP_PROFILES_ENDPOINT to that port's URL"
        );
        Ok(())
    }

    fn given(&self) -> Result<Given> {
        if self.is_disabled() {
            return Ok(Given::default());
        }
        let headers = self.get("HEADERS").unwrap_or_default();
        let headers = headers.split(',').filter(|it| !it.trim().is_empty());
        let timeout = self.get("TIMEOUT").map(|text| {
            let ms = text
                .parse::<u32>()
                .context("OTEL_EXPORTER_OTLP_TIMEOUT must be a number of milliseconds")?;
            // 0 asks for no limit, but then one request could stop all others.
            anyhow::Ok(if ms == 0 {
                super::client::MAX_PATIENCE
            } else {
                Duration::from_millis(ms.into())
            })
        });
        let compression = self.get("COMPRESSION").map(|text| {
            clap::ValueEnum::from_str(&text, true)
                .map_err(|_| anyhow!("OTEL_EXPORTER_OTLP_COMPRESSION must be gzip or none"))
        });
        Ok(Given {
            endpoint: self.get("ENDPOINT").map(Secret),
            has_whole_url: self.exact("OTEL_EXPORTER_OTLP_PROFILES_ENDPOINT").is_some(),
            headers: headers
                .map(|it| Secret(percent_decode_str(it).decode_utf8_lossy().into()))
                .collect(),
            certificate: self.get("CERTIFICATE").map(Into::into),
            client_certificate: self.get("CLIENT_CERTIFICATE").map(Into::into),
            client_key: self.get("CLIENT_KEY").map(Into::into),
            timeout: timeout.transpose()?,
            compression: compression.transpose()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(endpoint: &str, headers: &[&str]) -> Given {
        let endpoint = (!endpoint.is_empty()).then(|| Secret(endpoint.into()));
        Given {
            endpoint,
            headers: headers.iter().map(|&it| Secret(it.into())).collect(),
            ..Given::default()
        }
    }

    fn resolve(flags: Given, variables: &[(&str, &str)], file: Given) -> Result<Option<Settings>> {
        let variable = |name: &str| {
            let name = name.trim_start_matches("OTEL_EXPORTER_OTLP_");
            Some(variables.iter().find(|it| it.0 == name)?.1.to_owned())
        };
        Settings::resolve(flags, &variable, file)
    }

    #[test]
    fn the_path_is_added_to_a_base_but_not_to_the_signals_own_variable() {
        let url = |flag, variables: &[_]| {
            let settings = resolve(given(flag, &[]), variables, given("http://file", &[]));
            settings.unwrap().unwrap().url.to_string()
        };
        for flag in ["http://a:1", " http://a:1/", "http://a:1/v1development/profiles/"] {
            assert_eq!(url(flag, &[("ENDPOINT", "http://b")]), format!("http://a:1{PATH}"));
        }
        assert_eq!(
            url("", &[("ENDPOINT", "https://[::1]/otlp/?k=1")]),
            format!("https://[::1]/otlp{PATH}?k=1")
        );
        assert_eq!(
            url("", &[("ENDPOINT", "http://b"), ("PROFILES_ENDPOINT", "http://c/x")]),
            "http://c/x"
        );
        assert_eq!(
            url("", &[("ENDPOINT", ""), ("PROTOCOL", "grpc")]),
            format!("http://file{PATH}")
        );
        let disabled = [("ENDPOINT", "http://b"), ("OTEL_SDK_DISABLED", "TRUE")];
        for variables in [&disabled[..], &[("TIMEOUT", "soon")]] {
            assert!(resolve(Given::default(), variables, Given::default()).unwrap().is_none());
        }
    }

    #[test]
    fn headers_of_all_sources_are_sent_and_the_flags_win() {
        let variables = [("HEADERS", "b=2, C = Basic%20eA==,")];
        let file = given("http://a", &["a=0", "b=0", "d: x=y"]);
        let headers = resolve(given("", &["A=1"]), &variables, file).unwrap().unwrap().headers;
        assert_eq!(["a", "b", "c", "d"].map(|it| &headers[it]), ["1", "2", "Basic eA==", "x=y"]);
        assert_eq!(headers.len(), 4);
    }

    #[test]
    fn an_error_names_its_cause_and_no_secret() {
        for (flags, variable, cause) in [
            (given("localhost:4318", &[]), ("", ""), "http or https"),
            (given("http://u:hunter2/x@a", &[]), ("", ""), "http or https"),
            (given("http://a", &["Bearer hunter2"]), ("", ""), "NAME=VALUE"),
            (given("http://a", &["Bearer hunter2=="]), ("", ""), "NAME=VALUE"),
            (given("http://a", &[]), ("HEADERS", "a=hunter2%0Ab"), "printable"),
            (given("http://a", &[]), ("TIMEOUT", "5s"), "milliseconds"),
            (given("http://a", &[]), ("CLIENT_KEY", "/key"), "together"),
            (given("", &[]), ("PROTOCOL", "grpc"), "only over HTTP"),
        ] {
            let error = resolve(flags, &[("ENDPOINT", "http://b"), variable], Given::default());
            let error = format!("{:#}", error.unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
        let settings =
            resolve(given("https://u:hunter2@a:1/hunter2?hunter2", &[]), &[], Given::default());
        assert_eq!(format!("{:?}", settings.unwrap().unwrap()), "https://a:1");
    }
}
