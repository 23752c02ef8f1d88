//! What a profile of a Python process does not show.

use crate::snapshot::Python;

const POOLS: &str = "Python keeps objects of up to 512 bytes in pools of its own (pymalloc), so \
    they are not in the heap; the pools count as mappings, of whichever line needed a new one. To \
    see every object, start it with PYTHONMALLOC=malloc, and without -E or -I";

/// Such a build does not start with `PYTHONMALLOC=malloc`.
const FREE_THREADED_POOLS: &str = "this free-threaded Python keeps all its objects in pools of its \
    own, so they are not in the heap, and count only as mappings. To see them, run the program on a \
    build that has the GIL";

pub fn cautions(python: Python) -> impl Iterator<Item = String> {
    let unknown = (!python.has_frames).then(|| {
        let which =
            python.version().map_or("a Python before 3.11".into(), |it| format!("Python {it}"));
        format!(
            "it runs {which}, whose frames memprofd cannot read, so its stacks have only native \
             frames; it reads the usual builds of CPython 3.11 to 3.14"
        )
    });
    let pools = if python.is_free_threaded { FREE_THREADED_POOLS } else { POOLS };
    unknown.into_iter().chain((!python.uses_malloc).then(|| pools.into()))
}
