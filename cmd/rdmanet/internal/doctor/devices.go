package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/internal/reason"
)

func (f *facts) checkDevices(r *Report) {
	if len(f.devices) == 0 {
		r.add(Finding{
			Check: Device, Status: Warn, Code: reason.NoDevice, Detail: "no RDMA device is in /" + classDir,
			Fix: "sudo modprobe mlx5_ib  # or your card's driver; for a container, docker run --device /dev/infiniband",
		})
		return
	}
	for _, name := range f.settings.Devices {
		if !slices.ContainsFunc(f.devices, func(d device) bool { return strings.EqualFold(d.name, name) }) {
			r.add(Finding{
				Check: Device, Status: Warn, Subject: name, Code: reason.NotAllowed,
				Detail: "RDMANET_DEVICES names it, but the host has no such device", Fix: "unset RDMANET_DEVICES",
			})
		}
	}
	for _, d := range f.devices {
		r.add(f.judgeDevice(d))
		if d.meant() {
			for _, p := range d.ports {
				f.checkPort(r, d, p)
			}
		}
	}
}

func (f *facts) judgeDevice(d device) Finding {
	finding := Finding{Check: Device, Status: Warn, Subject: d.name}
	if !d.meant() {
		finding.Code, finding.Detail = d.fault.Code, d.fault.Cause.Error()
	}
	switch {
	case finding.Code == reason.NotAllowed && f.wantsRDMA():
		return Finding{Check: Device, Status: OK, Subject: d.name, Detail: "left out by RDMANET_DEVICES"}
	case finding.Code == reason.NotAllowed:
		finding.Fix = "unset RDMANET_DEVICES"
	case finding.Code == reason.IWARP && d.driver == "ice":
		address := "pci/$(basename $(readlink /" + classDir + "/" + shellWord(d.name) + "/device))"
		finding.Fix = fmt.Sprintf("sudo devlink dev param set %s name enable_iwarp value false cmode runtime && "+
			"sudo devlink dev param set %[1]s name enable_roce value true cmode runtime", address)
	case finding.Code != "":
		finding.Fix = f.leaveOut() + "  # streams need InfiniBand or RoCE"
	case d.software():
		finding.Detail = "a software device (Soft-RoCE), which is slower than TCP"
		finding.Fix = f.leaveOut() + "  # except for tests"
	default:
		finding.Status = OK
		finding.Detail = fmt.Sprintf("driver %s, firmware %s", cmp.Or(d.driver, "unknown"), cmp.Or(d.firmware, "unknown"))
	}
	return finding
}

// leaveOut returns the command that keeps connections to the cards that can serve.
func (f *facts) leaveOut() string {
	var cards []string
	for _, d := range f.devices {
		if d.meant() && !d.software() {
			cards = append(cards, shellWord(d.name))
		}
	}
	if len(cards) == 0 {
		return "export RDMANET_TRANSPORTS=shm,tcp"
	}
	return "export RDMANET_DEVICES=" + strings.Join(cards, ",")
}

func (f *facts) checkPort(r *Report, d device, p port) {
	subject, layer := d.name+"/"+p.number, p.linkLayer
	if p.roce() {
		layer = "RoCE"
	}
	if p.state != "ACTIVE" {
		fix := fmt.Sprintf("sudo ip link set dev %s up  # and check the cable", netdevWord(p))
		switch {
		case p.roce():
		case p.state == "DOWN":
			fix = fmt.Sprintf("ibstat %s %s  # check the cable and the switch's port", shellWord(d.name), p.number)
		default:
			fix = "sudo systemctl start opensm  # on one host: the fabric has no subnet manager"
		}
		r.add(Finding{
			Check: Port, Status: f.gravity(), Subject: subject, Code: reason.DeviceDown,
			Detail: layer + ", " + strings.ToLower(p.state), Fix: fix,
		})
		return
	}
	if d.software() { // its rate is made up
		r.ok(Port, subject, layer+", active")
	} else {
		r.ok(Port, subject, layer+", active, "+p.rate)
	}
	r.add(f.judgeGIDs(subject, p))
	for _, b := range f.bindings {
		if b.device == d.name && b.port == p.number {
			r.add(judgeMTU(subject, p, b))
		}
	}
}

func netdevWord(p port) string { return shellWord(cmp.Or(p.netdev(), "INTERFACE")) }

func (f *facts) judgeGIDs(subject string, p port) Finding {
	var addrs []string
	routable := false
	for _, g := range p.gids {
		if p.roce() && g.addr.Is6() && g.addr.IsLinkLocalUnicast() {
			continue // a dial to an address with a zone stays on TCP
		}
		routable = routable || g.kind == "RoCE v2"
		if !slices.Contains(addrs, g.addr.String()) {
			addrs = append(addrs, g.addr.String())
		}
	}
	finding := Finding{Check: GIDs, Status: OK, Subject: subject, Detail: strings.Join(addrs, ", ")}
	switch {
	case !p.roce():
	case len(p.gids) == 0:
		finding.Status, finding.Code = f.gravity(), reason.NoRoute
		finding.Detail = "none: the port's interface has no address, or is in another network namespace"
		finding.Fix = "docker run --network host IMAGE  # or give the pod a macvlan or SR-IOV interface; on a host, ip address add"
	case len(addrs) == 0:
		finding.Status, finding.Code = f.gravity(), reason.NoRoute
		finding.Detail = "only link-local ones: the port's interface has no IP address"
		finding.Fix = "sudo ip address add ADDRESS/PREFIX dev " + netdevWord(p)
	case routable:
		finding.Detail += " (RoCE v2)"
	default:
		finding.Status = Warn
		finding.Detail += " (RoCE v1 only, which crosses no router)"
		finding.Fix = "export RDMANET_DESTINATIONS=SUBNET/PREFIX  # keep RDMA to the local link"
	}
	return finding
}

func judgeMTU(subject string, p port, b binding) Finding {
	const largest = 4096
	finding := Finding{
		Check: MTU, Status: OK, Subject: subject,
		Detail: fmt.Sprintf("%d, on %s with %d", b.mtu, b.netdev, b.netdevMTU),
	}
	if p.roce() && b.mtu < largest {
		finding.Status = Warn
		finding.Detail += fmt.Sprintf("; %d takes fewer packets", largest)
		finding.Fix = fmt.Sprintf("sudo ip link set dev %s mtu 4200  # only together with every peer and switch", shellWord(b.netdev))
	}
	return finding
}
