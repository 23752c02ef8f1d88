//! Runs the command as another user, as a login would.

use std::ffi::CString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{User, getgrouplist, setgid, setgroups, setuid};

/// `name` is a user name or a numeric id.
pub fn become_user(command: &mut Command, name: &str) -> Result<()> {
    let by_number = name.parse::<u32>().ok().map(|uid| User::from_uid(uid.into()));
    let user = by_number.unwrap_or_else(|| User::from_name(name))?;
    let User { name, uid, gid, dir, .. } =
        user.with_context(|| format!("there is no user {name:?}"))?;
    let groups = getgrouplist(&CString::new(name.as_str())?, gid)?;
    command.env("HOME", dir).env("USER", &name).env("LOGNAME", name);
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || {
            setgroups(&groups)?;
            setgid(gid)?;
            Ok(setuid(uid)?)
        });
    }
    Ok(())
}
