//! Computes when the next reconcile is due. It is pure: the caller passes the time in.

use std::time::Duration;

use tokio::time::Instant;

/// The longest time between two reconciles, which covers every lost event.
pub const RESYNC: Duration = Duration::from_secs(60);
/// A burst of events is over after this much quiet, or at the latest after `BURST_LIMIT`.
const BURST_QUIET: Duration = Duration::from_millis(2);
const BURST_LIMIT: Duration = Duration::from_millis(25);

/// One sleep between two reconciles.
pub struct Sleep {
    pub ends_at: Instant,
    resync_at: Instant,
    burst_ends_at: Option<Instant>,
}

impl Sleep {
    /// While the loop `is_busy` awaiting a response, an expired timer would wake it again and
    /// again, so such a timer is ignored.
    pub fn new(now: Instant, timers: &[Option<Instant>], is_busy: bool) -> Self {
        let resync_at = now + RESYNC;
        let timers = timers.iter().flatten().copied().filter(|at| *at > now || !is_busy);
        Self { ends_at: timers.fold(resync_at, Instant::min), resync_at, burst_ends_at: None }
    }

    /// Records an event, and returns whether its burst has lasted long enough.
    pub fn debounce(&mut self, now: Instant) -> bool {
        let limit = *self.burst_ends_at.get_or_insert(now + BURST_LIMIT);
        self.ends_at = limit.min(now + BURST_QUIET);
        now >= limit
    }

    pub fn has_events(&self) -> bool {
        self.burst_ends_at.is_some()
    }

    pub fn end_by(&mut self, at: Instant) {
        self.ends_at = self.ends_at.min(at);
    }

    /// Whether nothing but the resync ends this sleep.
    pub fn is_resync(&self) -> bool {
        self.ends_at == self.resync_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    #[test]
    fn the_earliest_timer_ends_the_sleep_and_the_resync_is_the_latest() {
        let now = Instant::now();
        let [soon, later, too_late] =
            [1, 5, 61].map(|seconds| Some(now + Duration::from_secs(seconds)));
        let sleep = Sleep::new(now, &[later, None, soon], false);
        assert_eq!((Some(sleep.ends_at), sleep.is_resync()), (soon, false));
        let sleep = Sleep::new(now, &[None, too_late], false);
        assert_eq!((sleep.ends_at, sleep.is_resync()), (now + RESYNC, true));
    }

    #[test]
    fn a_timer_that_has_run_out_does_not_spin_a_busy_loop() {
        let then = Instant::now();
        let now = then + MILLISECOND;
        assert_eq!(Sleep::new(now, &[Some(then)], false).ends_at, then);
        assert_eq!(Sleep::new(now, &[Some(then)], true).ends_at, now + RESYNC);
    }

    #[test]
    fn one_event_is_followed_after_a_short_quiet() {
        let now = Instant::now();
        let mut sleep = Sleep::new(now, &[], false);
        assert!(!sleep.debounce(now));
        assert_eq!((sleep.ends_at, sleep.is_resync()), (now + BURST_QUIET, false));
    }

    #[test]
    fn a_storm_of_events_cannot_put_the_reconcile_off() {
        let start = Instant::now();
        let mut sleep = Sleep::new(start, &[], false);
        let last =
            (0..1000).map(|count| start + count * MILLISECOND).find(|now| sleep.debounce(*now));
        assert_eq!((last, sleep.ends_at), (Some(start + BURST_LIMIT), start + BURST_LIMIT));
    }
}
