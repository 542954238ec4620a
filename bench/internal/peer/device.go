package peer

import (
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"strconv"
	"strings"
)

// devicePort is a port of an RDMA device, in the words of sysfs.
type devicePort struct{ device, number string }

// portOf returns the port that has one of this host's addresses.
func portOf(local netip.Addr) (devicePort, error) {
	return findPort(os.DirFS("/sys/class"), local, interfaceOf(local))
}

func findPort(class fs.FS, local netip.Addr, netdev string) (devicePort, error) {
	read := func(elem ...string) string {
		b, _ := fs.ReadFile(class, path.Join(elem...)) // an unused GID slot fails to read
		return strings.TrimSpace(string(b))
	}
	// On RoCE the address is a GID.
	gids, _ := fs.Glob(class, "infiniband/*/ports/*/gids/*")
	for _, file := range gids {
		if gid, _ := netip.ParseAddr(read(file)); gid.Unmap() == local.WithZone("") {
			parts := strings.Split(file, "/")
			return devicePort{device: parts[1], number: parts[3]}, nil
		}
	}
	// On InfiniBand it is on an IPoIB interface, which counts ports from zero.
	if devices, _ := fs.Glob(class, path.Join("net", netdev, "device/infiniband/*")); len(devices) > 0 {
		number, _ := strconv.Atoi(read("net", netdev, "dev_port"))
		return devicePort{device: path.Base(devices[0]), number: strconv.Itoa(number + 1)}, nil
	}
	return devicePort{}, fmt.Errorf("no RDMA device has the address %v", local)
}

// interfaceOf returns the name of the interface with an address, or "".
func interfaceOf(local netip.Addr) string {
	interfaces, _ := net.Interfaces()
	for _, i := range interfaces {
		addresses, _ := i.Addrs()
		for _, a := range addresses {
			if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr() == local.WithZone("") {
				return i.Name
			}
		}
	}
	return ""
}
