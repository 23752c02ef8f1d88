//! The life cycle of one source's probes in one process, as a pure function.

/// `P` is the plan: how the process is to be probed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State<P> {
    /// It has no links, and none is closing. Only from here can links be made.
    Detached,
    /// Its links are made as soon as the process's mapped files are known.
    Attaching(P),
    /// Its USDT semaphores cannot be raised until the loader has protected the relocated data.
    WaitingForLoader(P),
    Active(P),
    /// Its links are closing, or its last events have yet to be handled.
    Detaching {
        next: Option<P>,
    },
    Ended,
}

#[derive(Clone, Copy, Debug)]
pub enum Trigger<P> {
    Plan(P),
    SemaphoresNotReady,
    LoaderProtected,
    Linked,
    /// Its budget is spent, the governor needs its links, or they could not be made.
    Stop,
    /// Its links have closed, and its events have been handled.
    Closed,
    /// The process has exited, called exec, or been released.
    End,
}

impl<P> State<P> {
    pub fn after(self, trigger: Trigger<P>) -> Self {
        use {State::*, Trigger::*};
        match (self, trigger) {
            (Ended, _) | (_, End) => Ended,
            (Detached | Attaching(_), Plan(plan)) => Attaching(plan),
            (WaitingForLoader(_), Plan(plan)) => WaitingForLoader(plan),
            (Active(_), Plan(plan)) => Active(plan),
            (Detaching { .. }, Plan(plan)) => Detaching { next: Some(plan) },
            (Attaching(plan), SemaphoresNotReady) => WaitingForLoader(plan),
            (WaitingForLoader(plan), LoaderProtected) => Attaching(plan),
            (Attaching(plan), Linked) => Active(plan),
            (Detached, Stop) => Detached,
            // An attempt that has failed halfway leaves links to close too.
            (_, Stop) => Detaching { next: None },
            (Detaching { next }, Closed) => next.map_or(Detached, Attaching),
            (state, _) => state,
        }
    }

    /// The plan that is in force, or that will be.
    pub fn plan(self) -> Option<P> {
        match self {
            Self::Attaching(plan) | Self::WaitingForLoader(plan) | Self::Active(plan) => Some(plan),
            Self::Detaching { next } => next,
            Self::Detached | Self::Ended => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::State::*;
    use super::Trigger::*;
    use super::*;

    fn run(triggers: &[Trigger<u8>]) -> State<u8> {
        triggers.iter().fold(Detached, |state, &trigger| state.after(trigger))
    }

    #[test]
    fn a_plan_that_comes_while_links_close_waits_for_them() {
        assert_eq!(run(&[Plan(1), Linked, Stop, Plan(2), Linked]), Detaching { next: Some(2) });
        assert_eq!(run(&[Plan(1), Linked, Stop, Plan(2), Closed, Linked]), Active(2));
        assert_eq!(run(&[Plan(1), Linked, Stop, Plan(2), Stop, Closed]), Detached);
    }

    #[test]
    fn usdt_probes_wait_for_the_loader() {
        assert_eq!(run(&[Plan(1), SemaphoresNotReady, Linked]), WaitingForLoader(1));
        assert_eq!(run(&[Plan(1), SemaphoresNotReady, LoaderProtected, Linked]), Active(1));
    }

    /// With two sets of links on one slot, each call would count twice.
    #[test]
    fn no_sequence_of_triggers_links_again_before_the_old_links_have_closed() {
        let triggers = [Plan(1), SemaphoresNotReady, LoaderProtected, Linked, Stop, Closed, End];
        let mut relinked = 0;
        for sequence in 0..triggers.len().pow(7) {
            let (mut state, mut has_links, mut links_made) = (Detached, false, 0);
            for step in 0..7 {
                let trigger = triggers[sequence / triggers.len().pow(step) % triggers.len()];
                let next = state.after(trigger);
                has_links &= !matches!((state, trigger), (Detaching { .. }, Closed));
                if matches!(next, Active(_)) && !matches!(state, Active(_)) {
                    assert!(!has_links, "sequence {sequence}");
                    (has_links, links_made) = (true, links_made + 1);
                }
                assert!(state != Ended || next == Ended);
                state = next;
            }
            relinked += u32::from(links_made > 1);
        }
        assert!(relinked > 0);
    }
}
