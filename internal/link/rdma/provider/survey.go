package provider

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// surveyLife is how long a look at the host's devices is believed.
const surveyLife = time.Second

// survey answers whether RDMA is worth trying, mostly without a system call.
type survey struct {
	look func() ([]card, error)

	mu      sync.Mutex
	expires time.Time
	cards   []card
	err     error
}

// card is a device, seen without opening it.
type card struct {
	name  string
	fault *reason.Error // nil if streams can use it
}

// check returns why none of the allowed devices can be used, or nil.
func (s *survey) check(allowed []string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !time.Now().Before(s.expires) {
		s.cards, s.err = s.look()
		s.expires = time.Now().Add(surveyLife)
	}
	if s.err != nil {
		return s.err
	}
	var fault *reason.Error
	for _, c := range s.cards {
		switch {
		case !allows(allowed, c.name):
		case c.fault == nil:
			return nil
		case fault == nil || c.fault.Code == reason.DeviceDown: // the likeliest to be mended
			fault = c.fault
		}
	}
	switch {
	case fault != nil:
		return fault
	case len(s.cards) == 0:
		return reason.New(reason.NoDevice, "this host has no RDMA device")
	}
	return reason.New(reason.NotAllowed, fmt.Sprintf("this host has none of the allowed devices %v", allowed))
}

// overrule makes err the answer for a while.
func (s *survey) overrule(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err, s.expires = err, time.Now().Add(surveyLife)
}

// expire makes the next check look again.
func (s *survey) expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expires = time.Time{}
}

func lookAtHost() ([]card, error) {
	if err := verbs.Probe(); err != nil {
		return nil, explain("looking for a device", err, reason.NoDevice)
	}
	if err := checkMemlock(); err != nil {
		return nil, err
	}
	return readCards(os.DirFS("/sys/class/infiniband")), nil
}

// Faults says, by name, why streams cannot use a device of class, which is
// /sys/class/infiniband. A device that they can use has no entry.
func Faults(class fs.FS, allowed []string) map[string]*reason.Error {
	faults := make(map[string]*reason.Error)
	for _, c := range readCards(class) {
		switch {
		case !allows(allowed, c.name):
			faults[c.name] = notAllowed(c.name)
		case c.fault != nil:
			faults[c.name] = c.fault
		}
	}
	return faults
}

// readCards reads sysfs, whose files hold a number and its name.
func readCards(class fs.FS) []card {
	number := func(file string) string {
		text, _ := fs.ReadFile(class, file) // the device may just have gone
		n, _, _ := strings.Cut(string(text), ":")
		return n
	}
	const channelAdapter, iWARPAdapter, activePort = "1", "4", "4"
	entries, _ := fs.ReadDir(class, ".")
	cards := make([]card, 0, len(entries))
	for _, entry := range entries {
		c := card{name: entry.Name()}
		ports, _ := fs.ReadDir(class, c.name+"/ports")
		active := func(port fs.DirEntry) bool { return number(c.name+"/ports/"+port.Name()+"/state") == activePort }
		switch kind := number(c.name + "/node_type"); {
		case kind == iWARPAdapter:
			c.fault = iWARP(c.name)
		case kind != channelAdapter:
			c.fault = unreliable(c.name)
		case !slices.ContainsFunc(ports, active):
			c.fault = reason.New(reason.DeviceDown, c.name+" has no active port")
		}
		cards = append(cards, c)
	}
	return cards
}

// usable returns the port that id is bound to, or why streams cannot use it.
func usable(id *verbs.ID, o rc.Options) (verbs.PortInfo, error) {
	device := id.Context()
	switch {
	case device == nil:
		return verbs.PortInfo{}, reason.New(reason.NoRoute, "the address is on no RDMA device")
	case !allows(o.Devices, device.Name()):
		return verbs.PortInfo{}, notAllowed(device.Name())
	case device.Transport() == verbs.TransportIWARP:
		return verbs.PortInfo{}, iWARP(device.Name())
	case device.Transport() != verbs.TransportInfiniBand:
		return verbs.PortInfo{}, unreliable(device.Name())
	}
	port, err := device.Port(id.DevicePort())
	if err != nil {
		return port, explain("querying "+device.Name(), err, reason.DeviceDown)
	}
	if port.State != verbs.PortActive {
		return port, reason.New(reason.DeviceDown, fmt.Sprintf("port %d of %s is not active", id.DevicePort(), device.Name()))
	}
	return port, nil
}

func allows(allowed []string, device string) bool {
	return len(allowed) == 0 || slices.ContainsFunc(allowed, func(name string) bool { return strings.EqualFold(name, device) })
}

func notAllowed(device string) *reason.Error {
	return reason.New(reason.NotAllowed, device+" is not among the allowed devices")
}

func iWARP(device string) *reason.Error {
	return reason.New(reason.IWARP, device+" is an iWARP device")
}

// unreliable is the reason for devices such as EFA and usNIC.
func unreliable(device string) *reason.Error {
	return reason.New(reason.NoDevice, device+" has no reliable connections")
}
