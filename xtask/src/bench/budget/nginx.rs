//! nginx with a master and a worker. A unit is a plain and a compressed page, on a kept connection.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};

use super::in_turn::{PATIENCE, Server};
use super::stage::Side;
use crate::prometheus::background::Background;

const PAGE_END: &str = "</html>";
const LAST_CHUNK: &str = "\r\n0\r\n\r\n";

pub struct Nginx {
    process: Background,
    connection: UnixStream,
}

impl Nginx {
    pub fn start(side: &Side) -> Result<Self> {
        side.copy("/usr/sbin/nginx")?;
        let lines = String::from_iter((0..200).map(|line| format!("<p>Line {line}</p>\n")));
        fs::write(side.path("index.html"), format!("<html>{lines}{PAGE_END}"))?;
        let socket = side.path("socket");
        let temp_paths = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
            .map(|module| format!("{module}_temp_path temp;"))
            .concat();
        let configuration = format!(
            "daemon off; user root; pid nginx.pid; error_log stderr notice; events {{}}
            http {{
                {temp_paths} access_log off; gzip on;
                keepalive_requests 1000000000; keepalive_time 24h;
                server {{ listen unix:{}; root .; }}
            }}",
            socket.display()
        );
        fs::write(side.path("nginx.conf"), configuration)?;

        // A real client is on another CPU. This one would preempt nginx at each of its writes.
        // A master that is killed leaves its worker behind.
        let launcher = ["chrt", "--fifo", "1", "setpriv", "--pdeathsig", "TERM"];
        let mut command = side.command(&launcher, "nginx");
        command.arg("-p").arg(&side.folder).args(["-c", "nginx.conf", "-e", "stderr"]);
        let mut process = Background::start(&mut command, &side.path("log"))?;
        process.await_line("start worker process ")?;
        let connection = UnixStream::connect(socket)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { process, connection })
    }

    fn get(&mut self, encoding: &str, end: &str) -> Result<()> {
        let request =
            format!("GET / HTTP/1.1\r\nHost: bench\r\nAccept-Encoding: {encoding}\r\n\r\n");
        self.connection.write_all(request.as_bytes())?;
        let (mut response, mut buffer) = (Vec::new(), [0; 8192]);
        while !response.ends_with(end.as_bytes()) {
            let count = self.connection.read(&mut buffer)?;
            response.extend_from_slice(&buffer[..count]);
            let is_going_well = count > 0 && response.starts_with(b"HTTP/1.1 200");
            ensure!(is_going_well, "nginx answered: {}", String::from_utf8_lossy(&response));
        }
        Ok(())
    }
}

impl Server for Nginx {
    fn process(&self) -> &Background {
        &self.process
    }

    fn ask(&mut self) -> Result<()> {
        self.get("identity", PAGE_END)?;
        self.get("gzip", LAST_CHUNK)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.terminate();
    }
}
