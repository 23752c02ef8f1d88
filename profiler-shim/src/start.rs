//! The shim's constructor and destructor.

use core::sync::atomic::Ordering::Relaxed;

use crate::environment::Environment;
use crate::next::{self, Function, SAMPLED};
use crate::shared::ring::VARIABLE;
use crate::unwind::{modules, stack};
use crate::{clock, loader, pages, rebind, recording, sampler, wrappers};

/// The shim is linked with `-z initfirst`, so glibc runs this before any other constructor, even a
/// sanitizer's. It must therefore call nothing outside the shim.
#[cfg_attr(all(preload, not(inserted)), used, unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: unsafe extern "C" fn(i32, usize, *const usize) = start;

#[cfg_attr(all(preload, not(inserted)), used, unsafe(link_section = ".fini_array"))]
static DESTRUCTOR: extern "C" fn() = recording::before_exit;

unsafe extern "C" fn start(_count: i32, _arguments: usize, variables: *const usize) {
    next::resolve();
    let mut later = loader::files();
    let Some(shim) = later.find(|file| file.is_the_shim()) else { return };
    let malloc = Some(SAMPLED[Function::malloc as usize].load(Relaxed));
    // No file has it if the shim stands aside, or was not preloaded.
    let has_malloc =
        |it: &&loader::File| it.function("malloc", shim.version_of("malloc")) == malloc;
    let Some(allocator) = later.find(has_malloc) else { return };
    clock::find();
    next::shorten_deletes();
    // SAFETY: the loader runs a constructor once, after it has relocated the files.
    unsafe {
        modules::note_permanent();
        let environment = Environment::at_start(variables);
        if let Some(environment) = environment {
            stack::note_main(environment.stack_top());
            environment.trusted(VARIABLE).into_iter().for_each(|it| recording::start(it));
        }
        if recording::is_exact() {
            wrappers::record_exports();
            sampler::stop();
        } else if pages::IS_BUILT {
            pages::start(allocator, environment);
        }
        rebind::all(shim, allocator);
    }
}
