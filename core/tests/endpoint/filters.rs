//! Faults that the kernel inflicts, by BPF filters on this process's own threads and sockets.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, thread};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

fn instruction(code: u32, k: u32) -> sock_filter {
    // A jump skips one instruction if its test fails.
    sock_filter { code: code as u16, jt: 0, jf: u8::from(code & 7 == BPF_JMP), k }
}

/// Runs `work` on a thread on which a system call fails, as it does on those that this one starts.
pub(crate) fn deny_system_call<T: Send>(number: i64, errno: i32, work: impl FnOnce() -> T + Send) -> T {
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0),
        instruction(BPF_JMP | BPF_JEQ, number as u32),
        instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32),
        instruction(BPF_RET, libc::SECCOMP_RET_ALLOW),
    ];
    let filtered = move || {
        let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel copies the program.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program), 0);
        }
        work()
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

/// Duplicates of the sockets of links that are `wanted`.
pub(crate) fn link_sockets(wanted: impl Fn(&TcpStream) -> bool) -> Vec<TcpStream> {
    let names: Vec<_> = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|it| it.file_name()).collect();
    let descriptors: Vec<i32> = names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect();
    // Above all of them, so that no duplicate is taken for an original.
    let above = descriptors.iter().max().unwrap() + 1;
    // SAFETY: each is only duplicated, which fails for one that has been closed.
    let duplicate = |it| rustix::io::fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(it) }, above);
    // Only a link's socket is kept alive.
    let is_link = |it: &TcpStream| rustix::net::sockopt::socket_keepalive(it) == Ok(true);
    descriptors.into_iter().flat_map(duplicate).map(TcpStream::from).filter(is_link).filter(wanted).collect()
}

pub(crate) fn bytes_received(socket: &TcpStream) -> u64 {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure is made of integers, and has room for `len` bytes.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info.tcpi_bytes_received
    }
}

/// Makes a socket deaf.
pub(crate) fn drop_packets(socket: &TcpStream) {
    let mut filter = [instruction(BPF_RET, 0)];
    let program = sock_fprog { len: 1, filter: filter.as_mut_ptr() };
    let (value, len) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    // SAFETY: the kernel copies the program.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, len) };
    assert_eq!(status, 0);
}

/// Makes deaf the links that were accepted at `address`.
pub(crate) fn drop_all_packets(address: SocketAddr) {
    link_sockets(|socket| socket.local_addr().ok() == Some(address)).iter().for_each(drop_packets);
}
