//! What a profile of a Python process does not show.

use crate::snapshot::Python;

const POOLS: &str = "Python keeps objects of up to 512 bytes in pools of its own (pymalloc), so \
    they are not in the heap; the pools count as mappings, of whichever line needed a new one. To \
    see every object, start it with PYTHONMALLOC=malloc";

pub fn cautions(python: Python) -> impl Iterator<Item = String> {
    let unknown = (!python.has_frames).then(|| {
        let which =
            python.version().map_or("a Python before 3.11".into(), |it| format!("Python {it}"));
        format!(
            "it runs {which}, whose frames memprofd cannot read, so its stacks have only native \
             frames; it reads the usual builds of CPython 3.11 to 3.14"
        )
    });
    unknown.into_iter().chain((!python.uses_malloc).then(|| POOLS.into()))
}
