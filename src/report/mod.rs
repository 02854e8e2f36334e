//! Results as text and as JSON. Pure.

mod diff;
mod json;
mod text;

pub use diff::diff;
pub use json::json;
pub use text::{findings, headline, status, work_lines};
