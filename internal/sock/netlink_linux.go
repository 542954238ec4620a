package sock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
)

var native = binary.NativeEndian

// ask sends the kernel one netlink request and returns its one answer. The
// kernel answers within the send, so nothing here blocks.
func ask(protocol int, kind uint16, body []byte) (*syscall.NetlinkMessage, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, os.NewSyscallError("netlink socket", err)
	}
	defer func() { _ = unix.Close(fd) }()

	buf := make([]byte, unix.SizeofNlMsghdr, 1024)
	native.PutUint32(buf, uint32(unix.SizeofNlMsghdr+len(body)))
	native.PutUint16(buf[4:], kind)
	native.PutUint16(buf[6:], unix.NLM_F_REQUEST)
	if _, err := unix.Write(fd, append(buf, body...)); err != nil {
		return nil, os.NewSyscallError("netlink send", err)
	}
	n, err := unix.Read(fd, buf[:cap(buf)])
	if err != nil {
		return nil, os.NewSyscallError("netlink receive", err)
	}
	answers, err := syscall.ParseNetlinkMessage(buf[:n])
	switch {
	case err != nil || len(answers) == 0 || len(answers[0].Data) < 4:
		return nil, errors.New("netlink: the answer is cut short")
	case answers[0].Header.Type == unix.NLMSG_ERROR:
		return nil, syscall.Errno(-int32(native.Uint32(answers[0].Data)))
	}
	return &answers[0], nil
}

func family(a netip.Addr) byte {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// Route looks up how the kernel would reach addr.
func Route(addr netip.AddrPort) (fabric.Target, error) {
	t, ip := fabric.Target{Addr: addr, OnLink: true}, addr.Addr()
	if ip.IsLoopback() {
		t.Local, t.Source = true, Loopback(ip.Is4())
		return t, nil
	}
	body := make([]byte, unix.SizeofRtMsg)
	body[0], body[1] = family(ip), byte(ip.BitLen())
	body = native.AppendUint16(body, uint16(unix.SizeofRtAttr+ip.BitLen()/8))
	body = append(native.AppendUint16(body, unix.RTA_DST), ip.AsSlice()...)

	answer, err := ask(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, body)
	var attrs []syscall.NetlinkRouteAttr
	if err == nil && len(answer.Data) >= unix.SizeofRtMsg {
		const typeOffset = 7
		t.Local = answer.Data[typeOffset] == unix.RTN_LOCAL
		attrs, err = syscall.ParseNetlinkRouteAttr(answer)
	}
	for _, a := range attrs {
		switch a.Attr.Type {
		case unix.RTA_PREFSRC:
			t.Source, _ = netip.AddrFromSlice(a.Value)
		case unix.RTA_GATEWAY, unix.RTA_VIA:
			t.OnLink = false
		}
	}
	if err == nil && !t.Source.IsValid() {
		err = errors.New("it has no source address")
	}
	if err != nil {
		return t, reason.Wrap(reason.NoRoute, fmt.Sprintf("looking up the route to %v", ip), err)
	}
	return t, nil
}

// The parts of struct inet_diag_req_v2 and struct inet_diag_msg that Owner uses.
const (
	diagRequestSize = 56
	diagRequestID   = 8
	diagState       = 1
	diagUID         = 64
	diagInode       = 68
	diagAnswerSize  = 72
)

// Owner returns the user whose process holds the TCP socket with these ends,
// in this network namespace.
func Owner(e fabric.Ends) (UID, error) {
	body := make([]byte, diagRequestSize)
	body[0], body[1] = family(e.Local.Addr()), unix.IPPROTO_TCP
	native.PutUint32(body[4:], ^uint32(0)) // in any state
	id := body[diagRequestID:]
	binary.BigEndian.PutUint16(id, e.Local.Port())
	binary.BigEndian.PutUint16(id[2:], e.Remote.Port())
	copy(id[4:], e.Local.Addr().AsSlice())
	copy(id[20:], e.Remote.Addr().AsSlice())
	native.PutUint64(id[40:], ^uint64(0)) // with any cookie

	answer, err := ask(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY, body)
	if err != nil {
		return 0, fmt.Errorf("sock_diag: %w", err)
	}
	// Without such a connection the kernel describes the listener. A socket
	// that no process holds has no inode, and root's id.
	d := answer.Data
	if len(d) < diagAnswerSize || d[diagState] == unix.BPF_TCP_LISTEN || native.Uint32(d[diagInode:]) == 0 {
		return 0, errors.New("no process holds it")
	}
	return UID(native.Uint32(d[diagUID:])), nil
}
