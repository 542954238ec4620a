package provider

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// explain gives an error of package verbs its code. Causes that mean the same
// everywhere decide; any other gets the code that the caller names.
func explain(doing string, err error, otherwise reason.Code) *reason.Error {
	code := otherwise
	switch {
	case errors.Is(err, verbs.ErrUnsupported):
		code = reason.Unsupported
	case errors.Is(err, verbs.ErrStaticBuild):
		code = reason.StaticBuild
	case errors.Is(err, verbs.ErrNoLibrary):
		code = reason.NoLibrary
	case errors.Is(err, verbs.ErrNoDevice):
		code = reason.NoDevice
	case errors.Is(err, fs.ErrPermission), errors.Is(err, verbs.ErrCredentials):
		code = reason.Permission
	case errors.Is(err, syscall.ENETDOWN):
		code = reason.DeviceDown
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE), errors.Is(err, syscall.EADDRINUSE):
		code = reason.Busy
	}
	return reason.Wrap(code, doing, err)
}

// explainPinning is explain for calls that lock memory. The kernel says EPERM
// when the limit is zero.
func explainPinning(doing string, err error) *reason.Error {
	if errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM) {
		return reason.Wrap(reason.Memlock, doing, err)
	}
	return explain(doing, err, reason.SetupFailed)
}

// explainEvent returns the failure that an event reports, or nil if it is none.
func explainEvent(e verbs.Event) *reason.Error {
	code := reason.SetupFailed
	switch e.Type {
	case verbs.EventAddrError, verbs.EventRouteError:
		code = reason.NoRoute
		if e.Errno == syscall.ETIMEDOUT {
			code = reason.NoAnswer
		}
	case verbs.EventUnreachable:
		code = reason.NoAnswer
	case verbs.EventRejected:
		return explainRejection(e)
	case verbs.EventDisconnected:
		return reason.New(reason.PathFailed, "the peer disconnected")
	case verbs.EventDeviceRemoval:
		return reason.New(reason.NoDevice, "the device was removed")
	case verbs.EventConnectError:
	default:
		return nil
	}
	if e.Errno == 0 {
		return reason.New(code, e.Type.String())
	}
	return explain(e.Type.String(), e.Errno, code)
}

func explainRejection(e verbs.Event) *reason.Error {
	g, ours := parseGreeting(e.PrivateData)
	switch {
	case e.Reason == verbs.RejectNoListener:
		return reason.New(reason.PlainPeer, "the peer has no RDMA listener on that port")
	case e.Reason != verbs.RejectByPeer:
		return reason.New(reason.SetupFailed, fmt.Sprintf("the connection was rejected with InfiniBand reason %d", e.Reason))
	case !ours:
		return reason.New(reason.PlainPeer, "the peer has no rdmanet listener on that address and port")
	case g.version != version:
		return otherVersion(g)
	case g.code.Remedy() == "":
		return reason.New(reason.SetupFailed, fmt.Sprintf("the peer declined with the unknown code %q", g.code))
	}
	return reason.New(g.code, "the peer declined")
}

func otherVersion(g greeting) *reason.Error {
	return reason.New(reason.Version, fmt.Sprintf("the peer speaks version %d, and this side %d", g.version, version))
}
