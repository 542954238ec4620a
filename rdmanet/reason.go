package rdmanet

import (
	"errors"

	"github.com/go-rdma/rdma/internal/reason"
)

// ReasonCode is the stable name of one kind of reason for using TCP. Later
// versions may add codes.
type ReasonCode string

// The reason codes.
const (
	// The transport is switched off by RDMANET_TRANSPORTS or Config.Transports.
	ReasonDisabled = ReasonCode(reason.Disabled)
	// The operating system or the processor has no such transport.
	ReasonUnsupported = ReasonCode(reason.Unsupported)
	// The program was built with CGO_ENABLED=0 and without -tags rdmanet_dlopen.
	ReasonStaticBuild = ReasonCode(reason.StaticBuild)
	// libibverbs or librdmacm cannot be loaded.
	ReasonNoLibrary = ReasonCode(reason.NoLibrary)
	// There is no usable RDMA device.
	ReasonNoDevice = ReasonCode(reason.NoDevice)
	// The device's port is not active.
	ReasonDeviceDown = ReasonCode(reason.DeviceDown)
	// The device speaks iWARP, which shares TCP's ports.
	ReasonIWARP = ReasonCode(reason.IWARP)
	// The process may not use the device.
	ReasonPermission = ReasonCode(reason.Permission)
	// The route to the peer leaves by no RDMA device.
	ReasonNoRoute = ReasonCode(reason.NoRoute)
	// The TCP connection takes another way than RDMA would, as by a mark, a rule or a VRF.
	ReasonOtherRoute = ReasonCode(reason.OtherRoute)
	// The TCP connection goes through a tunnel, such as WireGuard.
	ReasonTunnel = ReasonCode(reason.Tunnel)
	// The TCP connection is under an IPsec policy.
	ReasonIPsec = ReasonCode(reason.IPsec)
	// It cannot be seen whether the TCP connection is routed or encrypted
	// in a way that RDMA would not be.
	ReasonRouteUnknown = ReasonCode(reason.RouteUnknown)
	// The destination or the device is not among the allowed ones.
	ReasonNotAllowed = ReasonCode(reason.NotAllowed)
	// One side has used up its pinned memory.
	ReasonMemlock = ReasonCode(reason.Memlock)
	// One side has used up its budget for rings.
	ReasonMemory = ReasonCode(reason.Memory)
	// The peer offers nothing but TCP.
	ReasonPlainPeer = ReasonCode(reason.PlainPeer)
	// The peer did not answer on the faster transport in time.
	ReasonNoAnswer = ReasonCode(reason.NoAnswer)
	// The server did not answer for the TCP connection: it has yet to accept it,
	// another process has, or NAT has changed its addresses.
	ReasonNotSeen = ReasonCode(reason.NotSeen)
	// The connection has not been busy yet, and tries for a faster transport once it is.
	ReasonNotBusy = ReasonCode(reason.NotBusy)
	// Another listener on the same port has the door. Busy connections do without it.
	ReasonSharedPort = ReasonCode(reason.SharedPort)
	// The listener given to Wrap hides its sockets, or has used them.
	ReasonWrapped = ReasonCode(reason.Wrapped)
	// The folder for doors cannot be used.
	ReasonDoorDir = ReasonCode(reason.DoorDir)
	// The socket is in another network namespace than the process.
	ReasonNamespace = ReasonCode(reason.Namespace)
	// The kernel will not say which user holds the other end of the connection.
	ReasonOwnerUnknown = ReasonCode(reason.OwnerUnknown)
	// A sandbox denies netlink, by which the kernel tells routes and who holds the other end.
	ReasonNoNetlink = ReasonCode(reason.NoNetlink)
	// The two paths could not be shown to lead to the same peer.
	ReasonUntrusted = ReasonCode(reason.Untrusted)
	// The two sides have no protocol version in common.
	ReasonVersion = ReasonCode(reason.Version)
	// A limit on peers, waiting calls or descriptors has been reached.
	ReasonBusy = ReasonCode(reason.Busy)
	// A socket option rules out a faster transport.
	ReasonSocketOption = ReasonCode(reason.SocketOption)
	// One side closed the connection during set-up.
	ReasonClosed = ReasonCode(reason.Closed)
	// Set-up failed in some other way.
	ReasonSetupFailed = ReasonCode(reason.SetupFailed)
	// The connection moved to TCP because its path failed.
	ReasonPathFailed = ReasonCode(reason.PathFailed)
	// One side has called Drain.
	ReasonDrained = ReasonCode(reason.Drained)
	// The connection was not made by this package.
	ReasonUnmanaged = ReasonCode(reason.Unmanaged)
	// In a program that `rdmanet go` has built, the connection's descriptor has been handed on.
	ReasonHandedOn = ReasonCode(reason.HandedOn)
	// In such a program, an RDMANET_* variable has a value that cannot be used.
	ReasonSetting = ReasonCode(reason.Setting)
)

// CodeOf returns the code of the reason in err's chain, or "" if there is none.
// A dial that fails because TCP is not allowed has one.
func CodeOf(err error) ReasonCode {
	var why *reason.Error
	if errors.As(err, &why) {
		return ReasonCode(why.Code)
	}
	return ""
}
