//! Follows an allocation's size and its block up a stack, through what the symbolizer found in the
//! machine code.

use crate::snapshot::{
    CallFlow, Links, Location, MAX_ROUTES, MergedContext, RESULT, View, WRAPPER_CALLERS,
};

/// How a function takes the size and gives the block.
#[derive(Clone, Copy)]
struct Passing {
    sizes: u8,
    blocks: u8,
}

/// How many of a stack's first frames are wrappers.
///
/// Each of them passes a size down and the block up. The last must have enough calling functions,
/// and those below it are its helpers, however few callers they have.
pub fn wrapper_frames(view: &View, context: &MergedContext) -> usize {
    // A function without a result may leave the block in the result's register. So wrappers are
    // only candidates until a caller reads it.
    let (mut wrappers, mut candidates, mut depth) = (0, 0, 0);
    let mut callee = None;
    for (place, location) in view.stack(context).zip(view.locations(context)) {
        let Some(flow) = location.flow.as_deref() else { break };
        let (call, callers) = match callee {
            Some((callee, passing)) => call_of(callee, passing, location, flow),
            None => (
                Passing { sizes: flow.allocator_sizes as u8, blocks: flow.allocator_blocks as u8 },
                0,
            ),
        };
        if callers >= WRAPPER_CALLERS {
            candidates = depth;
        }
        if flow.reads_result || call.blocks & !RESULT != 0 {
            wrappers = candidates;
        }

        // The view leaves out an inlined `operator new`.
        let place = &view.places[place];
        let inlined = flow.inlined_wrappers.iter().take(location.frames.len());
        let inlined = inlined.skip(location.frames.len().saturating_sub(place.frames.len()));
        if let Some((last, _)) = inlined.enumerate().rfind(|(_, sizes)| *sizes & call.sizes != 0) {
            wrappers = depth + last + 1;
            candidates = wrappers;
        }
        depth += place.frame_indices().len();

        let sizes = Links::from(flow.sizes).follow(call.sizes);
        let blocks = Links::from(flow.blocks).follow(call.blocks);
        if sizes == 0 || blocks == 0 {
            break;
        }
        callee = Some(((location, flow), Passing { sizes, blocks }));
    }
    wrappers
}

/// Puts what a callee passes in the terms of the call that led to it. Also returns the number of
/// its calling functions.
fn call_of(
    (callee_at, callee): (&Location, &CallFlow),
    Passing { sizes, blocks }: Passing,
    caller_at: &Location,
    caller: &CallFlow,
) -> (Passing, u32) {
    let is_local = callee_at.module == caller_at.module;
    let routes_to =
        |function| caller.routes.iter().take(MAX_ROUTES).filter(move |it| it.function == function);
    let direct = Some(callee.function).filter(|&it| is_local && routes_to(Some(it)).count() > 0);
    let (mut call, mut callers) = (Passing { sizes: 0, blocks: blocks & RESULT }, 0);
    for route in routes_to(direct) {
        let arguments = Links::from(route.arguments);
        call.sizes |= arguments.follow(sizes);
        call.blocks |= arguments.follow(blocks & !RESULT);
        callers = callers.max(route.callers);
    }
    let callers = match direct {
        // A function on the way has a size of its own, so its callers do not count.
        _ if call.sizes == 0 => callee.callers,
        Some(_) => callers.max(callee.callers),
        None => callers.saturating_add(callee.callers),
    };
    (call, callers)
}
