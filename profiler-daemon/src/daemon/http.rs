//! The HTTP endpoints. All of them are read-only.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use profiler_profile::export::Scrapes;
use profiler_profile::os;
use profiler_profile::snapshot::Snapshot;
use tokio::task::JoinHandle;

use super::metrics::Registry;

/// At this limit a new connection closes the oldest, so stalled clients cannot lock a scraper out.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST: usize = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
const UNHEALTHY_AFTER: Duration = Duration::from_secs(30);

type Answer = Response<Full<Bytes>>;

/// The state that the daemon's loop publishes for the endpoints other than `/metrics`.
pub struct Published {
    pub at: Instant,
    /// The snapshot files of the processes that run or have just ended, or `None` if the pprof
    /// endpoint is off.
    pub pprof_files: Option<Vec<PathBuf>>,
}

struct Endpoints {
    metrics: Arc<Mutex<Registry>>,
    published: Arc<Mutex<Published>>,
    /// Its lock ensures that only one pprof profile is built at a time, which bounds the memory.
    scrapes: Arc<tokio::sync::Mutex<Scrapes>>,
}

/// Starts the server on its own thread, and returns the address that it is bound to.
pub fn serve(
    address: SocketAddr,
    metrics: Arc<Mutex<Registry>>,
    published: Arc<Mutex<Published>>,
) -> Result<SocketAddr> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let endpoints = Arc::new(Endpoints { metrics, published, scrapes: Arc::default() });
    thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(accept(listener, endpoints)))?;
    Ok(address)
}

async fn accept(listener: tokio::net::TcpListener, endpoints: Arc<Endpoints>) {
    let mut connections: Vec<JoinHandle<()>> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The daemon has probably run out of file descriptors, so wait before trying again.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.remove(0).abort();
        }
        let endpoints = Arc::clone(&endpoints);
        connections.push(tokio::spawn(async move {
            let service =
                service_fn(async |request| Ok::<_, Infallible>(endpoints.answer(request).await));
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(REQUEST_TIMEOUT)
                .max_buf_size(MAX_REQUEST)
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            let _timed_out = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
        }));
    }
}

impl Endpoints {
    async fn answer(&self, request: Request<Incoming>) -> Answer {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "HTTP only reads\n");
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        match request.uri().path() {
            "/metrics" => respond(
                StatusCode::OK,
                prometheus::TEXT_FORMAT,
                self.metrics.lock().unwrap().render(),
            ),
            "/healthz" if self.published.lock().unwrap().at.elapsed() < UNHEALTHY_AFTER => {
                text(StatusCode::OK, "ok\n")
            }
            "/healthz" => text(StatusCode::SERVICE_UNAVAILABLE, "the governor is stuck\n"),
            "/debug/pprof/heap" => self.pprof("inuse_space").await,
            "/debug/pprof/allocs" => self.pprof("alloc_space").await,
            _ => text(StatusCode::NOT_FOUND, "try /metrics or /healthz\n"),
        }
    }

    async fn pprof(&self, default_type: &'static str) -> Answer {
        let Some(files) = self.published.lock().unwrap().pprof_files.clone() else {
            return text(StatusCode::NOT_FOUND, "this endpoint is off; --pprof turns it on\n");
        };
        let mut scrapes = Arc::clone(&self.scrapes).lock_owned().await;
        let profile = tokio::task::spawn_blocking(move || {
            // A process has no file until its first interval is over.
            let snapshots = files.iter().filter_map(|file| Snapshot::read(file).ok());
            scrapes.next_profile(snapshots, os::unix_ns(), default_type)
        });
        match profile.await {
            Ok(Ok(bytes)) => respond(StatusCode::OK, "application/octet-stream", bytes),
            _ => text(StatusCode::INTERNAL_SERVER_ERROR, "cannot make the profile\n"),
        }
    }
}

fn text(status: StatusCode, body: &'static str) -> Answer {
    respond(status, "text/plain; charset=utf-8", body)
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Answer {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
