//! The farm: takes requests, schedules them on workers and records them.
