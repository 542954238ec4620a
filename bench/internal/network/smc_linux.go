package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/rdmanet"
)

// SMC is the kernel's SMC-R, which carries a stream socket by RDMA, and falls back to TCP in silence.
var SMC = Network{
	Name:      "smc-r",
	Suits:     func(r trial.Route) bool { return r.Transport == rdmanet.RDMA && r.Remote },
	Installed: inGuest,
	Listen:    listenSMC, Dial: dialSMC, Audit: auditSMC,
}

// envGuest is set in the guests of internal/testkit/lab. A worker cannot import that
// package, which the release lacks.
const envGuest = "RDMALAB_GUEST"

func inGuest() error {
	if os.Getenv(envGuest) == "" {
		return errors.New("it changes a setting of the kernel, so it runs in the Soft-RoCE guests only")
	}
	return nil
}

// smcSocket returns a socket that package net takes for TCP's.
func smcSocket() (*os.File, error) {
	if err := inGuest(); err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_SMC, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("an AF_SMC socket, which needs the module smc: %w", err)
	}
	f := os.NewFile(uintptr(fd), "smc")
	if err := addEnterpriseID(); err != nil {
		f.Close()
		return nil, fmt.Errorf("adding an enterprise ID for SMC: %w", err)
	}
	return f, nil
}

func listenSMC(s trial.Setup, _ func(error)) (net.Listener, error) {
	f, err := smcSocket()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := errors.Join(unix.Bind(int(f.Fd()), inet4(netip.AddrPortFrom(s.Host, 0))), unix.Listen(int(f.Fd()), 1)); err != nil {
		return nil, fmt.Errorf("listening on SMC at %v, which must be an IPv4 address: %w", s.Host, err)
	}
	return net.FileListener(f)
}

// smcClient is this process's connection, with the bytes that its handshake has received by TCP.
var smcClient struct {
	conn      *net.TCPConn
	handshake uint64
}

func dialSMC(_ trial.Setup, server trial.Address) (net.Conn, error) {
	address, err := netip.ParseAddrPort(string(server))
	if err != nil {
		return nil, err
	}
	f, err := smcSocket()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := unix.Connect(int(f.Fd()), inet4(address)); err != nil {
		return nil, os.NewSyscallError("connect", err)
	}
	c, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	smcClient.conn = c.(*net.TCPConn)
	smcClient.handshake, err = receivedByTCP(smcClient.conn)
	return c, err
}

// auditSMC finds a fallback in the client, by the server's answers having come by TCP.
func auditSMC(trial.Setup) (trial.Label, error) {
	if smcClient.conn != nil {
		switch n, err := receivedByTCP(smcClient.conn); {
		case err != nil:
			return "", err
		case n != smcClient.handshake:
			return "", errors.New("SMC-R fell back to TCP; the kernel's tracepoint smc_switch_to_fallback gives the reason")
		}
	}
	return trial.SoftRoCE, nil
}

// receivedByTCP asks the TCP socket that lies under an SMC socket.
func receivedByTCP(c *net.TCPConn) (n uint64, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	var info *unix.TCPInfo
	closed := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) })
	if err := errors.Join(closed, err); err != nil {
		return 0, err
	}
	return info.Bytes_received, nil
}

// inet4 returns nil, which the system calls refuse, for an IPv6 address.
func inet4(a netip.AddrPort) unix.Sockaddr {
	if !a.Addr().Is4() {
		return nil
	}
	return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
}

// addEnterpriseID does what "smcr ueid add" does, which Debian 12 lacks. Soft-RoCE speaks only
// RoCE v2. That takes version 2 of SMC-R, which the kernel offers only if it has such an ID.
func addEnterpriseID() error {
	const addUEID, tableEntry = 10, 1 // SMC_NETLINK_ADD_UEID and SMC_NLA_EID_TABLE_ENTRY of linux/smc.h
	family, err := askNetlink(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, unix.CTRL_ATTR_FAMILY_NAME, "SMC_GEN_NETLINK")
	for ; err == nil && len(family) >= 8; family = family[align(int(binary.NativeEndian.Uint16(family))):] {
		if binary.NativeEndian.Uint16(family[2:]) == unix.CTRL_ATTR_FAMILY_ID {
			_, err = askNetlink(binary.NativeEndian.Uint16(family[4:]), addUEID, tableEntry, fmt.Sprintf("%-32s", "RDMANET-BENCH"))
			if errors.Is(err, unix.EEXIST) {
				return nil
			}
			return err
		}
	}
	return errors.Join(errors.New("the kernel names no netlink family for SMC"), err)
}

// askNetlink sends a generic netlink command with one text attribute, and returns the answer's attributes.
func askNetlink(family uint16, command uint8, attribute uint16, text string) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_GENERIC)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	length := unix.SizeofNlAttr + len(text) + 1
	request := make([]byte, unix.SizeofNlMsghdr+unix.GENL_HDRLEN+align(length))
	n, err := binary.Encode(request, binary.NativeEndian, struct {
		unix.NlMsghdr
		unix.Genlmsghdr
		unix.NlAttr
	}{
		unix.NlMsghdr{Len: uint32(len(request)), Type: family, Flags: unix.NLM_F_REQUEST | unix.NLM_F_ACK},
		unix.Genlmsghdr{Cmd: command, Version: 1},
		unix.NlAttr{Len: uint16(length), Type: attribute},
	})
	if err != nil {
		return nil, err
	}
	copy(request[n:], text)
	if _, err := unix.Write(fd, request); err != nil {
		return nil, err
	}
	answer := make([]byte, os.Getpagesize())
	if n, err = unix.Read(fd, answer); err != nil {
		return nil, err
	}
	body := answer[unix.SizeofNlMsghdr:n]
	if binary.NativeEndian.Uint16(answer[4:]) != unix.NLMSG_ERROR {
		return body[unix.GENL_HDRLEN:], nil
	}
	if code := int32(binary.NativeEndian.Uint32(body)); code != 0 {
		return nil, syscall.Errno(-code)
	}
	return nil, nil
}

func align(n int) int { return (n + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }
