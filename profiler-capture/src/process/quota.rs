//! Limits the memory for unwind tables by the owners of their files. One user's files cannot crowd
//! out another's, and all users together cannot crowd out the system's libraries.

use std::collections::BTreeMap;
use std::sync::Mutex;

const MAX_FOR_ROOT: u64 = 512 << 20;
const MAX_FOR_ONE_USER: u64 = 192 << 20;
const MAX_FOR_ALL_USERS: u64 = 512 << 20;

/// The bytes in use, by owner.
pub struct Quota(Mutex<BTreeMap<u32, u64>>);

/// Its bytes return to the quota when it is dropped.
pub struct Reservation {
    quota: &'static Quota,
    owner: u32,
    bytes: u64,
}

impl Quota {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn take(&'static self, owner: u32, bytes: u64) -> Option<Reservation> {
        let mut used = self.0.lock().unwrap();
        let by_users: u64 = used.range(1..).map(|(_, bytes)| bytes).sum();
        let own = used.get(&owner).unwrap_or(&0) + bytes;
        let fits = match owner {
            0 => own <= MAX_FOR_ROOT,
            _ => own <= MAX_FOR_ONE_USER && by_users + bytes <= MAX_FOR_ALL_USERS,
        };
        fits.then(|| {
            used.insert(owner, own);
            Reservation { quota: self, owner, bytes }
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut used = self.quota.0.lock().unwrap();
        *used.entry(self.owner).or_default() -= self.bytes;
        used.retain(|_, bytes| *bytes > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_leaves_room_for_others_and_all_users_for_root() {
        static QUOTA: Quota = Quota::new();
        let fill = |owner| Vec::from_iter(std::iter::from_fn(|| QUOTA.take(owner, 64 << 20)));
        let shares = [1, 2, 3, 4, 0].map(fill);
        assert_eq!(shares.each_ref().map(Vec::len), [3, 3, 2, 0, 8]);
        drop(shares);
        assert_eq!(fill(4).len(), 3);
    }
}
