//! Heap totals by site, as a fixture knows them or as a profile has them.

use std::collections::BTreeMap;

use super::Profile;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    pub live_count: u64,
    pub live_bytes: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Ledger(BTreeMap<String, Totals>);

impl Ledger {
    /// Reads the lines of `fixtures/programs/ledger.h`. If a site has several, the last one counts.
    pub fn printed_in(stdout: &str) -> Self {
        let mut sites = BTreeMap::new();
        for line in stdout.lines().filter_map(|line| line.strip_prefix("site ")) {
            let (name, numbers) = line.split_once(' ').unwrap();
            let numbers: Vec<u64> = numbers.split(' ').map(|word| word.parse().unwrap()).collect();
            let [alloc_count, alloc_bytes, live_count, live_bytes] = numbers.try_into().unwrap();
            let totals = Totals { alloc_count, alloc_bytes, live_count, live_bytes };
            sites.insert(name.to_owned(), totals);
        }
        assert!(!sites.is_empty(), "the fixture printed no ledger:\n{stdout}");
        Self(sites)
    }

    pub fn measured_in(profile: &Profile) -> Self {
        let mut sites = BTreeMap::<String, Totals>::new();
        for context in profile.contexts.iter().filter(|it| !it.is_exception()) {
            let Some(site) = context.site() else { continue };
            let totals = sites.entry(site.to_owned()).or_default();
            totals.alloc_count += context.alloc_count;
            totals.alloc_bytes += context.alloc_bytes;
            totals.live_count += context.live_count;
            totals.live_bytes += context.live_bytes;
        }
        Self(sites)
    }

    /// What was added since `earlier`. No block of `earlier` may have been freed meanwhile.
    pub fn since(&self, earlier: &Self) -> Self {
        let added = self.0.iter().map(|(site, now)| {
            let then = earlier.0.get(site).copied().unwrap_or_default();
            let totals = Totals {
                alloc_count: now.alloc_count - then.alloc_count,
                alloc_bytes: now.alloc_bytes - then.alloc_bytes,
                live_count: now.live_count - then.live_count,
                live_bytes: now.live_bytes - then.live_bytes,
            };
            (site.clone(), totals)
        });
        Self(added.collect())
    }

    pub fn of(&self, site: &str) -> Totals {
        self.0[site]
    }

    pub fn totals(&self) -> impl Iterator<Item = &Totals> {
        self.0.values()
    }

    pub fn alloc_count(&self) -> u64 {
        self.totals().map(|totals| totals.alloc_count).sum()
    }
}
