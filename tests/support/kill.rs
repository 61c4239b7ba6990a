//! `kill -9` between any two steps of a plugin, with no hook in the plugin.
//!
//! The plugin, its threads and its IPAM run under ptrace. A step is a system call that changes something outside the
//! process, or that reads from a TCP connection, since the write that it confirms has landed by then.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::invocation::with_bounded_load;
use crate::rig::scale;
use crate::{Invocation, lab};

/// How a traced call ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Ending {
    /// The process was killed just before this step.
    Killed(String),
    /// The process had fewer steps, and ran to its end.
    Finished {
        /// Whether the process exited with 0.
        succeeded: bool,
    },
}

/// Which points a test kills at: one in `RAILYARD_KILL_STRIDE`, from `RAILYARD_KILL_OFFSET` on.
///
/// The offset follows from the commit, so that successive commits cover them all. The offset is printed, to repeat a run.
pub fn stride_and_offset(usual_stride: u64) -> (usize, usize) {
    let (stride, commit) = (
        scale("RAILYARD_KILL_STRIDE", usual_stride),
        lab::require("RAILYARD_COMMIT", "the commit's ID"),
    );
    let offset = scale(
        "RAILYARD_KILL_OFFSET",
        u64::from_str_radix(&commit[..8], 16).unwrap(),
    ) % stride;
    #[expect(
        clippy::explicit_write,
        reason = "the harness would swallow what `eprintln` prints"
    )]
    writeln!(io::stderr(), "RAILYARD_KILL_OFFSET={offset}, of {stride}").unwrap();
    (stride.try_into().unwrap(), offset.try_into().unwrap())
}

/// Runs a verb, and kills all of its processes just before step number `step`, counted from 0.
pub fn before_step(invocation: &Invocation, verb: &str, step: usize) -> Ending {
    let mut steps = 0..;
    trace(invocation, verb, |_| steps.next() == Some(step))
}

/// Runs a verb, and calls `must_die` before each step, with its description. The step waits for the answer, so a
/// test can also act between two steps.
pub fn trace(invocation: &Invocation, verb: &str, must_die: impl FnMut(&str) -> bool) -> Ending {
    trace_command(invocation.command(verb), must_die)
}

/// The same for any command.
pub fn trace_command(command: Command, mut must_die: impl FnMut(&str) -> bool) -> Ending {
    trace_threads(command, |_, step| must_die(step))
}

/// Runs a verb that must succeed, and returns the most KiB that its own process had resident, and not its IPAM's.
///
/// `getrusage` would count the memory of the process that started it too.
pub fn peak_memory(invocation: &Invocation, verb: &str) -> u64 {
    let mut peak = 0;
    // The plugin waits for its IPAM, so its own exit is the last.
    let ending = trace_threads(invocation.command(verb), |thread, step| {
        if step == "exit" {
            peak = crate::measure::peak_kib(thread);
        }
        false
    });
    assert_eq!(ending, Ending::Finished { succeeded: true });
    peak
}

/// One thread of a running process, which stands still until this value is dropped. The other threads run freely.
pub struct HeldThread(Pid);

impl HeldThread {
    /// Stops the thread of that name.
    pub fn seize(process: u32, name: &str) -> Self {
        let mut found = None;
        crate::wait_until("the thread has its name", || {
            let mut threads = fs::read_dir(format!("/proc/{process}/task"))
                .unwrap()
                .flatten();
            found = threads.find(|thread| {
                fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
            });
            found.is_some()
        });
        let thread = Pid::from_raw(
            found
                .unwrap()
                .file_name()
                .to_str()
                .unwrap()
                .parse()
                .unwrap(),
        );
        ptrace::seize(thread, Options::PTRACE_O_TRACESYSGOOD).unwrap();
        ptrace::interrupt(thread).unwrap();
        waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
        Self(thread)
    }

    /// Lets the thread run up to just before a step.
    pub fn run_until(&self, is_wanted: impl Fn(&str) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !step_of(self.0).is_some_and(|step| is_wanted(&step)) {
            assert!(
                Instant::now() < deadline,
                "the thread never came to the step"
            );
            ptrace::syscall(self.0, None).unwrap();
            waitpid(self.0, Some(WaitPidFlag::__WALL)).unwrap();
        }
    }
}

impl Drop for HeldThread {
    fn drop(&mut self) {
        _ = ptrace::detach(self.0, None);
    }
}

fn trace_threads(mut command: Command, must_die: impl FnMut(Pid, &str) -> bool) -> Ending {
    command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0);
    // SAFETY: ptrace is a single system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) };
    with_bounded_load(|| {
        #[expect(
            clippy::zombie_processes,
            reason = "`follow` waits for the whole process group"
        )]
        let child = command.spawn().unwrap();
        follow(Pid::from_raw(child.id().cast_signed()), must_die)
    })
}

fn follow(leader: Pid, mut must_die: impl FnMut(Pid, &str) -> bool) -> Ending {
    let group = Pid::from_raw(-leader.as_raw());
    waitpid(leader, None).unwrap();
    let followed =
        Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK;
    let options = followed
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACESYSGOOD
        | Options::PTRACE_O_EXITKILL;
    ptrace::setoptions(leader, options).unwrap();
    ptrace::syscall(leader, None).unwrap();
    let (mut killed_before, mut succeeded, mut started) = (None, false, HashSet::from([leader]));
    loop {
        // A thread can be killed by its siblings at any moment, so resuming it may fail.
        match waitpid(group, Some(WaitPidFlag::__WALL)) {
            Err(Errno::ECHILD) => {
                return killed_before.map_or(Ending::Finished { succeeded }, Ending::Killed);
            }
            Ok(WaitStatus::PtraceSyscall(thread)) if killed_before.is_none() => {
                match step_of(thread).filter(|step| must_die(thread, step)) {
                    Some(step) => {
                        killed_before = Some(step);
                        kill(group, Signal::SIGKILL).unwrap();
                    }
                    None => _ = ptrace::syscall(thread, None),
                }
            }
            Ok(WaitStatus::PtraceEvent(thread, ..)) => _ = ptrace::syscall(thread, None),
            Ok(WaitStatus::Stopped(thread, signal)) => {
                let is_first_stop = signal == Signal::SIGSTOP && started.insert(thread);
                _ = ptrace::syscall(thread, (!is_first_stop).then_some(signal));
            }
            Ok(WaitStatus::Exited(thread, status)) if thread == leader => succeeded = status == 0,
            outcome => _ = outcome.unwrap(),
        }
    }
}

/// The system call that the thread is about to make, if it is a step.
fn step_of(thread: Pid) -> Option<String> {
    let registers = ptrace::getregs(thread).ok()?;
    let is_entry = registers.rax.cast_signed() == -i64::from(libc::ENOSYS);
    let file = || {
        fs::read_link(format!("/proc/{thread}/fd/{}", registers.rdi))
            .ok()
            .map(|to| to.display().to_string())
    };
    let path = |address: u64| {
        Some(
            String::from_utf8_lossy(memory(thread, address)?.split(|&byte| byte == 0).next()?)
                .into_owned(),
        )
    };
    let is_netlink = || registers.r9 == size_of::<libc::sockaddr_nl>() as u64;
    match is_entry.then_some(registers.orig_rax.cast_signed())? {
        libc::SYS_sendto if is_netlink() => netlink_change(&memory(thread, registers.rsi)?),
        libc::SYS_sendto | libc::SYS_sendmsg => Some("send".into()),
        libc::SYS_recvfrom if registers.r10 == 0 && !is_netlink_socket(thread, &file()?) => {
            Some("receive".into())
        }
        // Writes to pipes, event counters and /dev/null stay among the call's own processes.
        libc::SYS_write | libc::SYS_writev => file()
            .filter(|file| {
                file.starts_with("socket:") || (file.starts_with('/') && file != "/dev/null")
            })
            .map(|file| format!("write {file}")),
        libc::SYS_rename | libc::SYS_link => Some(format!("place {}", path(registers.rsi)?)),
        libc::SYS_renameat2 | libc::SYS_linkat => Some(format!("place {}", path(registers.r10)?)),
        libc::SYS_unlink | libc::SYS_rmdir => Some(format!("remove {}", path(registers.rdi)?)),
        libc::SYS_execve => Some(format!("run {}", path(registers.rdi)?)),
        libc::SYS_exit_group => Some("exit".into()),
        _ => None,
    }
}

fn memory(thread: Pid, address: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; 256];
    let length = File::open(format!("/proc/{thread}/mem"))
        .ok()?
        .read_at(&mut bytes, address)
        .ok()?;
    bytes.truncate(length);
    Some(bytes)
}

fn is_netlink_socket(thread: Pid, file: &str) -> bool {
    let inode = file.trim_start_matches("socket:[").trim_end_matches(']');
    let netlink_sockets =
        fs::read_to_string(format!("/proc/{thread}/net/netlink")).unwrap_or_default();
    netlink_sockets
        .lines()
        .any(|line| line.split_whitespace().last() == Some(inode))
}

fn netlink_change(message: &[u8]) -> Option<String> {
    const RDMA: u16 = 5 << 10;
    const RDMA_CHANGES: [u16; 4] = [RDMA + 2, RDMA + 3, RDMA + 4, RDMA + 7];
    let kind = u16::from_ne_bytes([*message.get(4)?, *message.get(5)?]);
    // Routing messages come in fours: new, delete, get, set.
    let is_change = if kind >= RDMA {
        RDMA_CHANGES.contains(&kind)
    } else {
        kind % 4 != 2
    };
    is_change.then(|| format!("netlink {kind}"))
}
