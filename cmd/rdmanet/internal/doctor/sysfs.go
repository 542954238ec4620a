package doctor

import (
	"io/fs"
	"net/netip"
	"path"
	"strings"

	"github.com/go-rdma/rdma/internal/link/rdma/provider"
	"github.com/go-rdma/rdma/internal/reason"
)

// device is an RDMA device as sysfs shows it.
type device struct {
	name     string
	driver   string        // the kernel's
	firmware string        // may be empty
	node     string        // "uverbs0", or empty if the kernel offers none
	fault    *reason.Error // nil if streams can use it
	ports    []port
}

func (d device) software() bool { return d.driver == "rxe" || d.driver == "siw" }

// meant reports whether streams could use the device once its port is up.
func (d device) meant() bool { return d.fault == nil || d.fault.Code == reason.DeviceDown }

type port struct {
	number    string
	state     string // "ACTIVE", "DOWN", "INIT" or "ARMED"
	linkLayer string // "Ethernet" or "InfiniBand"
	rate      string
	gids      []gid
}

func (p port) roce() bool { return p.linkLayer == "Ethernet" }

// netdev returns the port's interface in this network namespace, if it is known.
func (p port) netdev() string {
	for _, g := range p.gids {
		if g.netdev != "" {
			return g.netdev
		}
	}
	return ""
}

type gid struct {
	addr   netip.Addr
	kind   string // "RoCE v2" or "IB/RoCE v1"
	netdev string
}

const classDir = "sys/class/infiniband"

// readText returns a file without its final newline, or "" if it cannot be read.
func readText(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return strings.TrimSpace(string(text))
}

func readNames(root fs.FS, dir string) []string {
	entries, _ := fs.ReadDir(root, dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

// linkReader returns the target of a symbolic link, which an fs.FS cannot in Go 1.24.
type linkReader func(name string) (string, error)

func readDevices(root fs.FS, readLink linkReader, allowed []string) []device {
	class, _ := fs.Sub(root, classDir) // the name is valid
	faults := provider.Faults(class, allowed)
	nodes := make(map[string]string)
	for _, node := range readNames(root, "sys/class/infiniband_verbs") {
		nodes[readText(root, "sys/class/infiniband_verbs/"+node+"/ibdev")] = node
	}
	var devices []device
	for _, name := range readNames(class, ".") {
		d := device{
			name: name, driver: readDriver(class, readLink, name), firmware: readText(class, name+"/fw_ver"),
			node: nodes[name], fault: faults[name],
		}
		for _, number := range readNames(class, name+"/ports") {
			d.ports = append(d.ports, readPort(class, name+"/ports/"+number))
		}
		devices = append(devices, d)
	}
	return devices
}

// readDriver does not go by the device's name, which is the operator's choice. A
// software device may link to the driver of the Ethernet card below it.
func readDriver(class fs.FS, readLink linkReader, name string) string {
	_, noParent := fs.Stat(class, name+"/parent") // only Soft-RoCE has this file
	switch description := readText(class, name+"/node_desc"); {
	case noParent == nil || description == "rxe":
		return "rxe"
	case strings.HasPrefix(description, "Software iWARP"):
		return "siw"
	}
	if link, err := readLink(path.Join("/", classDir, name, "device/driver")); err == nil {
		return path.Base(link)
	}
	return ""
}

func readPort(class fs.FS, dir string) port {
	_, state, _ := strings.Cut(readText(class, dir+"/state"), ": ")
	p := port{
		number: path.Base(dir), state: state,
		linkLayer: readText(class, dir+"/link_layer"), rate: readText(class, dir+"/rate"),
	}
	// The table has gaps, above all in a container.
	for _, index := range readNames(class, dir+"/gids") {
		addr, err := netip.ParseAddr(readText(class, dir+"/gids/"+index))
		if raw := addr.As16(); err != nil || [8]byte(raw[8:]) == [8]byte{} {
			continue
		}
		p.gids = append(p.gids, gid{
			addr:   addr.Unmap(),
			kind:   readText(class, dir+"/gid_attrs/types/"+index),
			netdev: readText(class, dir+"/gid_attrs/ndevs/"+index),
		})
	}
	return p
}
