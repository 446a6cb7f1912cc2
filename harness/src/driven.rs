//! A VM that the harness started, and that runs one workload at a time.
//!
//! Its driver reads a workload's name and arguments from a line, and answers with `ready` once that has started.

use anyhow::{Context, Result, bail};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

pub struct Node {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Node {
    /// `command` must become the VM by `exec`, and run the driver.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start the VM")?;
        let answers = BufReader::new(child.stdout.take().context("the VM has no output")?);
        let mut node = Self { child, answers };
        node.answer()?;
        Ok(node)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Ends the running workload and starts another. Returns what that printed.
    pub fn run(&mut self, workload: &str) -> Result<Vec<String>> {
        writeln!(self.child.stdin.as_ref().context("the VM has no input")?, "{workload}")?;
        self.answer().with_context(|| format!("the workload `{workload}` did not start"))
    }

    fn answer(&mut self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for line in self.answers.by_ref().lines() {
            match line? {
                line if line == "ready" => return Ok(lines),
                line => lines.push(line),
            }
        }
        bail!("the VM exited, saying: {}", lines.join(" "))
    }

    /// Waits for it to end by itself.
    pub fn wait(&mut self) -> Result<std::process::ExitStatus> {
        // `Child::wait` closes the input, at which the driver would halt.
        let _input = self.child.stdin.take();
        Ok(self.child.wait()?)
    }

    /// Where it writes its perf map, if it was told to.
    pub fn perf_map(&self) -> PathBuf {
        format!("/tmp/perf-{}.map", self.pid()).into()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        for path in [self.perf_map(), format!("/tmp/jit-{}.dump", self.pid()).into()] {
            let _ = std::fs::remove_file(path);
        }
    }
}
