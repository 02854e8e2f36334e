//! Runs one of the agent's commands to completion, and inspects its output.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::hosts::Host;
use crate::peers::binary;

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Host {
    /// Builds the agent's command for this host. `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.agent_command(binary(env!("CARGO_BIN_EXE_gpushare-agent")));
        command.env_clear().env("FAKE_NVML", self.path("/nvml"));
        command.env("KUBECONFIG", self.path("/kubeconfig"));
        command.arg("--root").arg(self.root()).args(arguments.split_whitespace());
        command
    }

    /// Like [`Host::command`], but the command line is passed as arguments to another program.
    pub fn wrapped(&self, program: &str, options: &[&str], arguments: &str) -> Command {
        let (agent, mut command) = (self.command(arguments), Command::new(program));
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.args(options).arg(agent.get_program()).args(agent.get_args());
        command
    }

    pub fn run(&self, arguments: &str) -> Run {
        Run::of(self.command(arguments))
    }

    /// Runs with JSON output, and expects success.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Run {
        self.exits(0, arguments)
    }

    #[track_caller]
    pub fn exits(&self, status: i32, arguments: &str) -> Run {
        let run = self.run(&format!("{arguments} --output json"));
        assert_eq!(run.status, Some(status), "{arguments}\n{}{}", run.stdout, run.stderr);
        run
    }
}

impl Run {
    pub fn of(command: Command) -> Self {
        let mut command = assert_cmd::Command::from_std(command);
        let output = command.timeout(Duration::from_secs(120)).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    pub fn json(&self) -> Value {
        self.stdout.parse().unwrap()
    }

    /// The value of `key` in each item of a top-level list.
    pub fn column(&self, list: &str, key: &str) -> Value {
        self.json()[list].as_array().unwrap().iter().map(|item| item[key].clone()).collect()
    }

    /// The first finding with this code, as `level: message; fix`.
    pub fn finding(&self, code: &str) -> Option<String> {
        let json = self.json();
        let finding =
            json["findings"].as_array().unwrap().iter().find(|entry| entry["code"] == code)?;
        let [level, message, fix] =
            ["level", "message", "fix"].map(|key| finding[key].as_str().unwrap());
        Some(format!("{level}: {message}; {fix}"))
    }

    #[track_caller]
    pub fn finds(&self, code: &str, words: &[&str]) -> &Self {
        let finding = self.finding(code).unwrap_or_else(|| panic!("no {code} in {}", self.stdout));
        for word in words {
            assert!(finding.contains(word), "no {word:?} in {finding:?}");
        }
        self
    }
}
