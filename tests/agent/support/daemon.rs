//! An agent that stays.

use std::fs;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::eventually;
use crate::hosts::Host;

const PASS: &str = "pass done";

pub struct Daemon {
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    /// Returns after the first pass.
    pub fn start(host: &Host, arguments: &str) -> Self {
        let daemon = Self::spawn(host.command(arguments));
        daemon.logs(PASS);
        daemon
    }

    pub fn spawn(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let file = || log.as_file().try_clone().unwrap();
        let child = command.env("GPUSHARE_LOG", "debug").stdout(file()).stderr(file()).spawn();
        Self { child: child.unwrap(), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    #[track_caller]
    pub fn logs(&self, text: &str) {
        eventually(text, || self.log().contains(text));
    }

    pub fn passes(&self) -> usize {
        self.log().matches(PASS).count()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Returns once a whole pass has begun and ended after the call.
    pub fn resync(&self) {
        for _ in 0..2 {
            let before = self.passes();
            self.signal(Signal::SIGHUP);
            eventually("a pass after SIGHUP", || self.passes() > before);
        }
    }

    pub fn wait(&mut self) -> Option<i32> {
        eventually("the agent ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    pub fn stop(&mut self) -> Option<i32> {
        self.signal(Signal::SIGTERM);
        self.wait()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            show(&self.log());
        }
    }
}

#[allow(clippy::print_stderr, reason = "the harness shows it with the failure")]
fn show(log: &str) {
    eprintln!("the agent's log:\n{log}");
}
