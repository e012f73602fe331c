//! The socket calls that NICs and probes need, and that neither nix nor socket2 wraps.

use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;
use socket2::{Domain, Socket, Type};

/// A number that the calling thread's network namespace alone has in this boot. Linux has it from 5.14.
pub fn netns_cookie() -> io::Result<Option<u64>> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    let (mut cookie, mut size) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes to `cookie`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &mut size)
    };
    match Errno::result(result) {
        Err(Errno::ENOPROTOOPT) => Ok(None),
        result => Ok(result.map(|_| Some(cookie))?),
    }
}

/// Makes `socket` refuse a packet that it would have to fragment, and forbids routers to fragment it.
pub fn forbid_fragments(socket: &Socket, ipv6: bool) -> io::Result<()> {
    let (level, option, value) = match ipv6 {
        true => (libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
        false => (libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
    };
    let size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the kernel reads `size` bytes of `value`.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), size) })?;
    Ok(())
}

/// Binds a packet socket to the frames of one EtherType on the link with `index`.
pub fn bind_to_link(socket: &Socket, index: u32, ether_type: u16) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ether_type.to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let size = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the kernel reads `size` bytes of `address`.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size) })?;
    Ok(())
}

/// The bus address of the link called `name`, as `ethtool -i` prints it.
///
/// sysfs would show the links of whichever namespace mounted it, and hides a virtio NIC's PCI address a level up.
pub fn bus_address(name: &str) -> io::Result<String> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    /// `struct ethtool_drvinfo`.
    #[repr(C)]
    struct DriverInfo {
        command: u32,
        driver_and_versions: [u8; 96],
        bus: [u8; 32],
        rest: [u8; 64],
    }
    let mut info = DriverInfo { command: ETHTOOL_GDRVINFO, driver_and_versions: [0; 96], bus: [0; 32], rest: [0; 64] };
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut info).cast() },
    };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: the name ends with a zero, and the kernel fills the one `DriverInfo` that the request points at.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })?;
    Ok(String::from_utf8_lossy(info.bus.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned())
}
