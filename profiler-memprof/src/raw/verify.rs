//! Checks a raw file, record by record.

use foldhash::{HashMap, HashSet};

use super::write::MAX_STACK_ID;
use super::{Record, dumps, read};
use crate::verify::{Fault, Ids, Sound, impossibility, wrong_hash};

/// Checks the structure, each record's statistics, and that its id is the hash of its stack.
pub fn verify(file: &[u8]) -> Result<Sound, Fault> {
    let (mut versions, mut records, mut ids) = (Vec::new(), 0, Ids::Hashes);
    let (mut histograms, mut aborts_llvm) = (HashSet::default(), false);
    let mut stacks = HashMap::default();
    for dump in dumps(file) {
        let dump = dump?;
        versions.push(dump.version as u8);
        let is_hashed = dump.records.iter().any(|it| it.stored_id == it.call_stack_id);
        if !is_hashed && !dump.records.is_empty() {
            ids = Ids::Opaque;
        }
        for record in &dump.records {
            records += 1;
            let known = *stacks.entry(record.stored_id).or_insert(record.call_stack_id);
            if let Some(problem) = problem(record, is_hashed, known) {
                let offset = record.offset;
                return Err(Fault::Record { number: records, function: None, offset, problem });
            }
            let counters = record.histogram.len();
            aborts_llvm |= counters > 0 && !histograms.insert((record.stored_id, counters));
        }
    }

    let profile = read(file)?;
    let mut cautions = Vec::new();
    if aborts_llvm {
        cautions
            .push("a stack has two histograms of one length, on which llvm-profdata aborts".into());
    }
    if profile.dropped() > 0 {
        cautions.push(format!("{} records have an empty stack", profile.dropped()));
    }
    let format = match versions[..] {
        [version] => format!("raw MemProf {version}"),
        _ => {
            format!("{} raw MemProf profiles, the first of version {}", versions.len(), versions[0])
        }
    };
    Ok(Sound { format, records, contexts: profile.contexts().len(), ids, cautions })
}

/// `known` is the hash of the first stack that had this id.
fn problem(record: &Record, is_hashed: bool, known: u64) -> Option<String> {
    let Record { stored_id, call_stack_id, .. } = *record;
    if stored_id > MAX_STACK_ID {
        return Some(format!("LLVM reserves the id {stored_id:#018x}, and crashes on it"));
    }
    if known != call_stack_id {
        return Some(format!("the id {stored_id:#018x} named another stack before"));
    }
    (wrong_hash("CallStackId", stored_id, call_stack_id).filter(|_| is_hashed))
        .or_else(|| impossibility(&record.mib))
}
