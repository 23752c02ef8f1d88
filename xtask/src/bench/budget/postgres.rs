//! PostgreSQL with a connection for each query, and one more that stays and does a little.
//!
//! The load is that of `pgbench -C -S`, which cannot itself ask two servers in turn.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use super::in_turn::{PATIENCE, Server};
use super::stage::Side;
use crate::command::CommandExt;
use crate::prometheus::background::Background;

const BIN: &str = "/usr/lib/postgresql/15/bin";
/// A change of user clears the signal that ends a child with its parent.
const AS_OWNER: [&str; 6] =
    ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups", "--pdeathsig", "INT"];
const ACCOUNTS: u64 = 100_000;
/// The connection that stays gets a query in one unit of this many.
const KEPT_EVERY: u64 = 10;
const PROTOCOL_3: [u8; 4] = [0, 3, 0, 0];

pub struct Postgres {
    process: Background,
    socket: PathBuf,
    kept: Connection,
    units: u64,
}

impl Postgres {
    pub fn start(side: &Side) -> Result<Self> {
        side.copy(Path::new(BIN).join("postgres"))?;
        let data = side.path("data");
        Command::new("install").args(["-d", "-o", "postgres", "-m", "700"]).arg(&data).run()?;
        let mut initdb = Command::new(AS_OWNER[0]);
        initdb.args(&AS_OWNER[1..]).arg(Path::new(BIN).join("initdb")).current_dir(&side.folder);
        initdb.args(["--no-sync", "--no-locale", "--auth", "trust"]).arg(&data).capture()?;

        let mut command = side.command(&AS_OWNER, "postgres");
        command.arg("-D").arg(&data).arg("-k").arg(&data).args(["-p", "5432"]);
        // A vacuum would come to each copy at a different time.
        command.args(["--listen_addresses=", "--fsync=off", "--autovacuum=off"]);
        let mut process = Background::start(&mut command, &side.path("log"))?;
        process.await_line("ready to accept connections")?;
        let socket = data.join(".s.PGSQL.5432");
        let mut kept = Connection::open(&socket)?;
        kept.query(&format!(
            "create table accounts (id int primary key, balance int);
            insert into accounts select generate_series(1, {ACCOUNTS}), 0"
        ))?;
        kept.query("vacuum analyze accounts")?;
        Ok(Self { process, socket, kept, units: 0 })
    }
}

impl Server for Postgres {
    fn process(&self) -> &Background {
        &self.process
    }

    fn ask(&mut self) -> Result<()> {
        self.units += 1;
        let id = self.units * 7919 % ACCOUNTS + 1;
        if self.units.is_multiple_of(KEPT_EVERY) {
            self.kept.query(&format!(
                "select balance, count(*) from accounts where id between {id} and {id} + 100
                group by balance order by 2"
            ))?;
        }
        let mut connection = Connection::open(&self.socket)?;
        connection.query(&format!("select balance from accounts where id = {id}"))?;
        connection.close()
    }
}

impl Drop for Postgres {
    /// A server that is killed leaves its shared memory behind.
    fn drop(&mut self) {
        let _ = self.kept.close();
        let _ = self.process.terminate();
    }
}

struct Connection(BufReader<UnixStream>);

impl Connection {
    fn open(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut connection = Self(BufReader::new(stream));
        connection.send(b"", &[&PROTOCOL_3[..], b"user\0postgres\0\0"].concat())?;
        connection.await_ready().map(|()| connection)
    }

    fn query(&mut self, sql: &str) -> Result<()> {
        self.send(b"Q", &[sql.as_bytes(), b"\0"].concat())?;
        self.await_ready()
    }

    /// Waits for the backend's exit, which would otherwise be timed as part of the twin's unit.
    fn close(&mut self) -> Result<()> {
        self.send(b"X", b"")?;
        io::copy(&mut self.0, &mut io::sink())?;
        Ok(())
    }

    fn send(&mut self, kind: &[u8], body: &[u8]) -> Result<()> {
        let length = u32::try_from(4 + body.len())?.to_be_bytes();
        Ok(self.0.get_mut().write_all(&[kind, &length, body].concat())?)
    }

    fn await_ready(&mut self) -> Result<()> {
        loop {
            let mut head = [0; 5];
            self.0.read_exact(&mut head)?;
            let [kind, length @ ..] = head;
            let mut body = vec![0; u32::from_be_bytes(length).saturating_sub(4) as usize];
            self.0.read_exact(&mut body)?;
            match kind {
                b'Z' => return Ok(()),
                b'E' => bail!("PostgreSQL answered: {}", String::from_utf8_lossy(&body)),
                _ => {}
            }
        }
    }
}
