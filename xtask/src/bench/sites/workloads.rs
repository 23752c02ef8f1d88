//! What each program does while it is recorded.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::Program;
use crate::command::CommandExt;
use crate::prometheus::background::{Background, eventually};

const QUERIES: &str = "
    create table t(a, b, c);
    with recursive n(i) as (select 1 union all select i + 1 from n where i < 5000)
        insert into t select i, hex(randomblob(20)), i % 97 from n;
    create index x on t(b);
    select c, group_concat(b) from t group by c order by 2;
    select count(distinct upper(b)) from t";

/// `record` already has the program as its last argument. `folder` is for scratch.
pub fn run(program: Program, mut record: Command, sources: &Path, folder: &Path) -> Result<()> {
    record.current_dir(folder);
    match program {
        Program::RedisServer => return redis(record, folder),
        Program::Nginx => return nginx(record, sources, folder),
        Program::Sqlite3 => record.args(["-init", "/dev/null", ":memory:", QUERIES]),
        Program::Git => {
            repository(sources, folder)?;
            record.args(["--no-pager", "log", "--patch", "--stat"])
        }
        Program::Ninja => {
            record.arg("-C").arg(sources.join("ninja-build")).args(["-t", "commands", "all"])
        }
        Program::Rg => record
            .args(["--threads=2", "--line-number", r"\w+alloc\w*\("])
            .arg(sources.join("nginx/src")),
    };
    record.capture().map(drop)
}

fn redis(mut record: Command, folder: &Path) -> Result<()> {
    let socket = folder.join("socket");
    record.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket);
    let mut server = Background::start(&mut record, &folder.join("log"))?;
    server.await_line("ready to accept connections")?;
    let mut load = Command::new("redis-benchmark");
    load.args(["-n", "1000", "-r", "1000", "-c", "5", "-d", "100", "-s"]).arg(socket).capture()?;
    server.stop()
}

fn nginx(mut record: Command, sources: &Path, folder: &Path) -> Result<()> {
    let socket = folder.join("socket");
    let configuration = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
        http {{ access_log off; server {{ listen unix:{}; root {}; autoindex on; }} }}",
        socket.display(),
        sources.join("nginx/src").display()
    );
    fs::write(folder.join("nginx.conf"), configuration)?;
    record.arg("-p").arg(folder).args(["-c", "nginx.conf", "-e", "stderr"]);
    let server = Background::start(&mut record, &folder.join("log"))?;
    let mut load = Command::new("curl");
    load.args(["--header", "Connection: close", "--unix-socket"]).arg(socket);
    load.arg("http://localhost/{core/,core/nginx.c,http/,none}?[1-50]");
    eventually(|| load.capture())?;
    server.stop()
}

/// A packed history, in which each commit renames something in nginx's core.
fn repository(sources: &Path, folder: &Path) -> Result<()> {
    let script = r#"git init --quiet && cp "$0"/nginx/src/core/* . &&
        for word in start pool size log data len value name next file; do
            sed --in-place "s/\b$word\b/new_$word/" *.c && git add *.c &&
                git -c user.name=bench -c user.email=bench@localhost commit --quiet --message $word || exit
        done && git gc --quiet"#;
    Command::new("sh").args(["-c", script]).arg(sources).current_dir(folder).capture().map(drop)
}
