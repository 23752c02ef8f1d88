//! Tells the recorder which programs the process starts. One that does not load the shim cannot
//! speak for itself.

use core::ffi::CStr;
use core::iter::empty;

use crate::environment;
use crate::shared::ring::{MAX_PATH_BYTES, VARIABLE, kind, obstacle};
use crate::{sandbox, sys};

/// `variables` is `None` for a function that passes on the process's own.
pub fn before_exec(path: usize, variables: Option<usize>) {
    let variables = variables.unwrap_or_else(|| environment::current() as usize);
    // The call itself would only fail for a bad pointer.
    let is_valid = |address| address != 0 && (sandbox::has_filter() || sys::is_readable(address));
    if !is_valid(path) {
        return;
    }
    // SAFETY: the call reads the same strings.
    let (path, keeps_shim) = unsafe {
        let value = |name| environment::variable(variables as *const usize, name);
        let is_shim = |it: &[u8]| it.starts_with(b"libmemprofd_shim");
        let keeps_shim = is_valid(variables)
            && value(VARIABLE).is_some()
            && value("LD_PRELOAD")
                .is_some_and(|it| it.split(|it| b"/: ".contains(it)).any(is_shim));
        (CStr::from_ptr(path as *const _).to_bytes(), keeps_shim)
    };
    let obstacle = match keeps_shim {
        _ if sandbox::has_filter() => obstacle::FILTER,
        true => obstacle::NONE,
        false => obstacle::ENVIRONMENT,
    };
    super::with_ring(|_, ring, _| {
        // SAFETY: it is the C library's list.
        let folders = Some(environment::current())
            .filter(|it| !it.is_null() && path.iter().all(|&byte| byte != b'/'))
            .and_then(|it| unsafe { environment::variable(it, "PATH") });
        let parts = [path, b"\0", folders.unwrap_or_default()];
        let (mut all, count) =
            (parts.into_iter().flatten(), parts.iter().map(|it| it.len()).sum::<usize>());
        let bytes =
            (0..count.min(MAX_PATH_BYTES)).map(|_| all.next().map_or(0, |&byte| byte.into()));
        // SAFETY: the call takes no arguments.
        let thread = (!sandbox::has_filter()).then(|| unsafe { sys::call(sys::GETTID, []) });
        let sent =
            ring.send(kind::STARTING, [obstacle, thread.flatten().unwrap_or(0) as u64], bytes);
        // The recorder may have to trace the thread first.
        sent.into_iter().for_each(|end| ring.flush(end, true));
    });
}

pub fn after_fork(child: i32) {
    if child > 0 && super::is_on() && !sandbox::has_filter() {
        super::with_ring(|_, ring, _| ring.send(kind::FORKED, [child as u64], empty()));
    }
}

pub fn before_fork() {
    if sandbox::has_filter() && super::is_on() {
        super::with_ring(|_, ring, _| {
            _ = ring.send(kind::STARTING, [obstacle::FILTER, 0], empty())
        });
    }
}
