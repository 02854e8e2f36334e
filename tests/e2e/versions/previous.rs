//! The release that an upgrade starts from and a rollback returns to, built from git history.

use std::sync::LazyLock;

use crate::shell::{sh, try_sh};

pub const COMMIT: &str = "1d624c5";

/// Where `build-previous` leaves the source, the deb and the image.
pub fn directory() -> String {
    format!("{}/release-{COMMIT}", env!("CARGO_TARGET_TMPDIR"))
}

/// Builds the release, unless git lacks its commit.
pub fn require() -> Result<(), String> {
    static BUILT: LazyLock<Result<(), String>> = LazyLock::new(|| {
        try_sh(&format!("git cat-file -e {COMMIT}^{{commit}}")).map_err(why_missing)?;
        sh(&format!("tests/e2e/build-previous {}/.. {COMMIT}", env!("CARGO_TARGET_TMPDIR")));
        Ok(())
    });
    BUILT.clone()
}

fn why_missing(error: String) -> String {
    if try_sh("git rev-parse --is-shallow-repository").as_deref() == Ok("true") {
        format!("this shallow clone lacks the commit {COMMIT}: run `git fetch --unshallow`")
    } else {
        format!(
            "git does not find the commit {COMMIT}: {}",
            error.lines().next().unwrap_or_default()
        )
    }
}
