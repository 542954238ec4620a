package site

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"strings"
)

// DeviceAddr returns this machine's IPv4 address on an active RoCE or
// InfiniBand port, or says why it has none. It reads sysfs, so that the answer
// does not depend on the code under test.
func DeviceAddr() (netip.Addr, error) {
	if s := os.Getenv(EnvAddr); s != "" {
		addr, err := netip.ParseAddr(s)
		if err != nil {
			return netip.Addr{}, fmt.Errorf("%s: %w", EnvAddr, err)
		}
		return addr, nil
	}
	for _, name := range activeInterfaces(os.DirFS("/sys/class/infiniband")) {
		addr, ok := interfaceAddr(name)
		if !ok {
			continue
		}
		cm, err := os.OpenFile("/dev/infiniband/rdma_cm", os.O_RDWR, 0)
		if err != nil {
			return netip.Addr{}, fmt.Errorf("%s has an RDMA device, but: %w", name, err)
		}
		return addr, cm.Close()
	}
	return netip.Addr{}, errors.New("no active RoCE or InfiniBand port has an IPv4 address")
}

// activeInterfaces lists the network interfaces of the active ports in class,
// leaving out iWARP devices, which have no write-with-immediate.
func activeInterfaces(class fs.FS) []string {
	read := func(name string) string {
		b, _ := fs.ReadFile(class, name) // an unused GID slot fails to read
		return strings.TrimSpace(string(b))
	}
	glob := func(pattern string) []string {
		names, _ := fs.Glob(class, pattern)
		return names
	}
	var names []string
	for _, port := range glob("*/ports/*") {
		device, _, _ := strings.Cut(port, "/")
		if !strings.HasSuffix(read(port+"/state"), ": ACTIVE") || strings.HasSuffix(read(device+"/node_type"), "RNIC") {
			continue
		}
		for _, slot := range glob(port + "/gid_attrs/ndevs/*") {
			if name := read(slot); name != "" {
				names = append(names, name)
			}
		}
		if read(port+"/link_layer") == "InfiniBand" {
			for _, ipoib := range glob(device + "/device/net/*") {
				names = append(names, path.Base(ipoib))
			}
		}
	}
	return names
}

func interfaceAddr(name string) (netip.Addr, bool) {
	iface, err := net.InterfaceByName(name)
	if err != nil {
		return netip.Addr{}, false
	}
	addrs, err := iface.Addrs()
	if err != nil {
		return netip.Addr{}, false
	}
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr().Is4() {
			return p.Addr(), true
		}
	}
	return netip.Addr{}, false
}
