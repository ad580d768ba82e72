//! The network interfaces of this process's namespace.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv6Addr};
use std::{io, iter, ptr};

/// Every IP address, with the name of its interface, in the kernel's order.
pub fn addresses() -> io::Result<Vec<(String, IpAddr)>> {
    let mut list = ptr::null_mut();
    // SAFETY: the list is valid from `getifaddrs` until `freeifaddrs`, and the names are copied.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        let describe = |entry: &libc::ifaddrs| {
            let address = ip_of(entry.ifa_addr)?;
            Some((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), address))
        };
        let entries = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter_map(describe).collect();
        libc::freeifaddrs(list);
        Ok(found)
    }
}

/// # Safety
/// `address` is null, or as long as its family says.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: by the caller.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some(Ipv6Addr::from((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr).into())
            }
            _ => None,
        }
    }
}
