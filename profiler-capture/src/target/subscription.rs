//! When a target gets side-band records. They slow its context switches, new threads and mappings,
//! so it has them only while its probes are on.

use anyhow::Result;

use super::Target;
use crate::attachment::State;
use crate::source::Input;

impl Target {
    /// Also lists the mappings that it has already.
    pub(super) fn subscribe(&mut self) -> Result<()> {
        let holder = self.shared.linking.holder()?;
        let subscription = self.shared.sideband.subscribe(holder.as_ref(), self.info.pid);
        self.tracker.send(Input::ListMappings(Some(subscription.is_complete)));
        self.subscription = Some(subscription);
        self.update_fork_rate();
        Ok(())
    }

    pub(super) fn is_subscribed(&self) -> bool {
        self.subscription.as_ref().is_some_and(|it| !it.has_expired())
    }

    /// Watches its threads on every CPU that is online now.
    pub(crate) fn subscribe_again(&mut self) {
        if self.subscription.is_some() {
            self.failure = self.subscribe().err().or(self.failure.take());
        }
    }

    pub(super) fn needs_records(&self) -> bool {
        self.started.is_none()
            || self.attachments().any(|it| match it.state() {
                State::Active(plan) => !plan.sheds_perf_events,
                // Its children go on inheriting the breakpoints, and must be charged.
                State::Detaching { next: None } => it.handle.has_forked(),
                state => state.plan().is_some(),
            })
    }

    pub(super) fn unsubscribe_unless_needed(&mut self) {
        if !self.needs_records() && self.subscription.take().is_some() {
            self.update_fork_rate();
            self.is_probed().then(|| self.tracker.send(Input::ListMappings(Some(false))));
        }
    }

    /// Whether its probes are on while no record would tell of an exec.
    pub(crate) fn is_probed_without_records(&self) -> bool {
        self.subscription.is_none() && self.started.is_some() && self.is_probed()
    }
}
