package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"unsafe"

	"github.com/go-rdma/rdma/verbs/internal/abi"
)

// Device describes a device at one moment. To work on one, bind an [ID] or a
// [Listener] to one of its IP addresses, or connect along a route that leaves by it.
type Device struct {
	Name      string
	Transport Transport
	Limits    DeviceLimits
	Ports     []PortInfo // from port 1 on
	GIDs      []GID      // empty before rdma-core 32
}

// GID is an address of a port.
type GID struct {
	Port  uint8
	Index int // in the port's table
	Type  GIDType
	// Addr has the form of an IPv6 address. On RoCE it is one of the
	// interface's, or an IPv4 address mapped into IPv6.
	Addr netip.Addr
	// Interface is the index of the network interface, or zero for none.
	Interface int
}

// GIDType is the protocol that a GID is for.
type GIDType uint32

// The types of GID.
const (
	GIDInfiniBand GIDType = abi.IBV_GID_TYPE_IB
	GIDRoCEv1     GIDType = abi.IBV_GID_TYPE_ROCE_V1
	GIDRoCEv2     GIDType = abi.IBV_GID_TYPE_ROCE_V2
)

// Devices describes the devices that this process can open. It fails as [Probe]
// does without libraries or a device, or if there is none that has a driver.
func Devices() ([]Device, error) {
	if err := probeDevice(); err != nil {
		return nil, err
	}
	var count int32
	list, err := lib.getDevices.create(uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return nil, err
	}
	defer lib.freeDevices.call(list, 0, 0)
	if count == 0 {
		return nil, fmt.Errorf("%w has a driver in libibverbs: install its provider (Debian: ibverbs-providers)", ErrNoDevice)
	}
	var devices []Device
	var failures error
	for _, native := range unsafe.Slice(at[uintptr](list), count) {
		if d, err := describe(native); err != nil {
			failures = errors.Join(failures, fmt.Errorf("verbs: %s: %w", d.Name, err))
		} else {
			devices = append(devices, d)
		}
	}
	if len(devices) == 0 {
		return nil, failures
	}
	return devices, nil
}

// describe sets the name even when it fails.
func describe(native uintptr) (Device, error) {
	device := at[abi.Device](native)
	d := Device{Name: goString(device.Name[:]), Transport: Transport(device.Transport_type)}
	context, err := lib.openDevice.create(native)
	if err != nil {
		return d, err
	}
	defer lib.closeDevice.call(context, 0, 0)
	if d.Limits, err = queryLimits(context); err != nil {
		return d, err
	}
	d.Ports = make([]PortInfo, d.Limits.Ports)
	for i := range d.Limits.Ports {
		if d.Ports[i], err = queryPort(context, i+1); err != nil {
			return d, err
		}
	}
	d.GIDs, err = queryGIDs(context)
	return d, err
}

func queryGIDs(context uintptr) ([]GID, error) {
	if lib.queryGIDs.address == 0 {
		return nil, nil
	}
	const fewest, most = 64, 1 << 16
	for room := fewest; ; room *= 4 {
		entries := make([]abi.GIDEntry, room)
		n := lib.queryGIDs.count(context, uintptr(unsafe.Pointer(&entries[0])), uintptr(room), 0, unsafe.Sizeof(entries[0]))
		switch {
		case n == -int(syscall.EINVAL) && room < most:
			continue // they do not fit
		case n < 0:
			return nil, lib.queryGIDs.failure(syscall.Errno(-n))
		}
		gids := make([]GID, n)
		for i, e := range entries[:n] {
			gids[i] = GID{
				Port: uint8(e.Port_num), Index: int(e.Gid_index), Type: GIDType(e.Gid_type),
				Addr: netip.AddrFrom16(e.Gid), Interface: int(e.Ndev_ifindex),
			}
		}
		return gids, nil
	}
}
