// Package reason says why a connection runs on nothing faster than TCP, and
// what an operator can do about it.
package reason

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
)

// Code is the stable name of one kind of reason. Codes reach logs, metrics,
// programs and peers.
type Code string

// The codes. The remedies table says what each one means.
const (
	Disabled     Code = "disabled"
	Unsupported  Code = "unsupported"
	StaticBuild  Code = "static-build"
	NoLibrary    Code = "no-library"
	NoDevice     Code = "no-device"
	DeviceDown   Code = "device-down"
	IWARP        Code = "iwarp"
	Permission   Code = "permission"
	NoRoute      Code = "no-route"
	OtherRoute   Code = "other-route"
	Tunnel       Code = "tunnel"
	IPsec        Code = "ipsec"
	RouteUnknown Code = "route-unknown"
	NotAllowed   Code = "not-allowed"
	Memlock      Code = "memlock"
	Memory       Code = "memory"
	PlainPeer    Code = "plain-peer"
	NoAnswer     Code = "no-answer"
	NotSeen      Code = "not-seen"
	NotBusy      Code = "not-busy"
	SharedPort   Code = "shared-port"
	Wrapped      Code = "wrapped"
	DoorDir      Code = "door-dir"
	Namespace    Code = "namespace"
	OwnerUnknown Code = "owner-unknown"
	NoNetlink    Code = "no-netlink"
	Untrusted    Code = "untrusted"
	Version      Code = "version"
	Busy         Code = "busy"
	SocketOption Code = "socket-option"
	Closed       Code = "closed"
	SetupFailed  Code = "setup-failed"
	PathFailed   Code = "path-failed"
	Drained      Code = "drained"
	Unmanaged    Code = "unmanaged"
	HandedOn     Code = "handed-on"
	Setting      Code = "setting"
)

var remedies = map[Code]string{
	Disabled:     "add the transport to RDMANET_TRANSPORTS and Config.Transports",
	Unsupported:  "shared memory needs Linux, and RDMA needs Linux on amd64 or arm64",
	StaticBuild:  "build with CGO_ENABLED=1 or with -tags rdmanet_dlopen",
	NoLibrary:    "install libibverbs, librdmacm and the providers (Debian: apt install ibverbs-providers librdmacm1)",
	NoDevice:     "check `rdma link`, install the card's provider (Debian: ibverbs-providers), and give a container /dev/infiniband",
	DeviceDown:   "check the port with `rdma link` and `ibv_devinfo`",
	IWARP:        "streams need InfiniBand or RoCE: switch the card to RoCE if it has both",
	Permission:   "let this user open /dev/infiniband/*, and start the process as that user instead of calling setuid",
	NoRoute:      "dial an address on the RDMA network, or map it to one with RDMANET_ADDRESS_MAP",
	OtherRoute:   "leave it on TCP if that is meant; otherwise route it by the RDMA interface on both hosts (`ip rule`, `ip route get`)",
	Tunnel:       "leave it on TCP, or allow RDMA outside the tunnel by mapping the address with RDMANET_ADDRESS_MAP",
	IPsec:        "leave it on TCP, or allow unencrypted RDMA by mapping the address to another with RDMANET_ADDRESS_MAP",
	RouteUnknown: "do without Multipath TCP and a fixed MSS, and look for a learnt path MTU with `ip route get`",
	NotAllowed:   "list the destination in RDMANET_DESTINATIONS and the device in RDMANET_DEVICES",
	Memlock:      "raise `ulimit -l` (Docker: --ulimit memlock=-1, systemd: LimitMEMLOCK=infinity) and RDMANET_PINNED_MEMORY",
	Memory:       "raise RDMANET_MEMORY, or the memory limit of the container; busy connections get the links of idle ones",
	PlainPeer:    "use rdmanet on both sides; if the peer does, ask its end of the connection for the reason",
	NoAnswer:     "check that the server is not stopped or overloaded and, between hosts, that it has an RDMA device and RoCE (UDP port 4791) passes; or raise RDMANET_SETUP_TIMEOUT",
	NotSeen:      "a busy connection gets a faster transport all the same, unless a proxy ends it or both its addresses are translated",
	NotBusy:      "nothing is needed: the connection tries for a faster transport once it is busy",
	SharedPort:   "nothing is needed: a connection on a shared port gets a faster transport once it is busy",
	Wrapped:      "give rdmanet.Wrap the *net.TCPListener, and put TLS, limits and other wrappers around its result",
	DoorDir:      "make RDMANET_DOOR_DIR an existing folder that this user can read and write (mode 1777), and mount /proc",
	Namespace:    "run the process in the socket's network namespace; for shared memory, CAP_SYS_ADMIN and CAP_NET_ADMIN are enough",
	OwnerUnknown: "load the module tcp_diag",
	NoNetlink:    "allow netlink sockets (seccomp; systemd: RestrictAddressFamilies=AF_NETLINK); under gVisor, use another runtime",
	Untrusted:    "unless a predecessor is handing over, find the process that holds the door (`ss -xlp`), or give both sides the same RDMANET_ADDRESS_MAP",
	Version:      "upgrade the side that runs the older rdmanet",
	Busy:         "dial less at once, accept sooner, or raise the limit that is named (for open files, `ulimit -n`)",
	SocketOption: "leave the option out to get a faster transport",
	Closed:       "nothing is needed: the connection ended before it had a use for a faster transport",
	SetupFailed:  "if it persists between hosts, test the path with `rping` and compare the MTU of both hosts and the switches",
	PathFailed:   "check the fabric; connections return to it once it works",
	Drained:      "on the side that is drained, run `rdmanet resume PID` or call rdmanet.Resume",
	Unmanaged:    "make the connection with rdmanet.Dial or rdmanet.Listen",
	HandedOn:     "nothing is needed; for a faster transport the program must use the connection, and not its descriptor",
	Setting:      "correct the variable, which `rdmanet doctor` checks, and start the program again",
}

// Remedy says what an operator can do about reasons with this code.
func (c Code) Remedy() string { return remedies[c] }

// Codes returns every code, in order.
func Codes() []Code { return slices.Sorted(maps.Keys(remedies)) }

// Known returns the code with the given name, which came from a peer. Any other
// text counts as a failed set-up.
func Known(name string) Code {
	if _, ok := remedies[Code(name)]; ok {
		return Code(name)
	}
	return SetupFailed
}

// SwitchedOff is the reason of a connection for which only TCP is allowed.
var SwitchedOff = New(Disabled, "no faster transport is allowed")

// ErrNoNetlink says that the process may not open a netlink socket, or that its kernel has none.
var ErrNoNetlink = errors.New("netlink is not available")

// Error is a reason: a code, and the particulars of this case.
type Error struct {
	Code  Code
	Cause error
}

// New returns a reason with the given code and cause.
func New(code Code, cause string) *Error {
	return &Error{Code: code, Cause: errors.New(cause)}
}

// Wrap returns a reason with the given code whose cause is err, met while doing
// what the first words say.
func Wrap(code Code, doing string, err error) *Error {
	inner := Of(err)
	if outOfDescriptors(err) {
		code = Busy
	} else if errors.Is(err, ErrNoNetlink) {
		code = NoNetlink
	}
	return &Error{Code: code, Cause: fmt.Errorf("%s: %w", doing, inner.Cause)}
}

// Of returns the reason in err's chain. Any other error is a failed set-up.
func Of(err error) *Error {
	var r *Error
	if errors.As(err, &r) {
		return r
	}
	if outOfDescriptors(err) {
		return &Error{Code: Busy, Cause: err}
	}
	return &Error{Code: SetupFailed, Cause: err}
}

func outOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s: %v; %s", e.Code, e.Cause, e.Code.Remedy())
}

func (e *Error) Unwrap() error { return e.Cause }
