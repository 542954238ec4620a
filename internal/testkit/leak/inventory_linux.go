package leak

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

const (
	uverbsDevice = "/dev/infiniband/uverbs"
	uverbsEvents = "anon_inode:[infinibandevent]" // asynchronous events, or a completion channel
)

func takeInventory() (inventory, error) {
	// The runtime opens its poller's descriptors with the first pollable file.
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	_, _ = r.Close(), w.Close()

	targets, err := descriptorTargets()
	if err != nil {
		return nil, err
	}
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		return nil, err
	}
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return nil, err
	}
	held := inventory{}
	held.addDescriptors(targets)
	held.addMappings(string(smaps))
	held.addPinned(string(status))
	return held, nil
}

func descriptorTargets() ([]string, error) {
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return nil, err
	}
	var targets []string
	for _, e := range entries {
		// The directory's own descriptor is listed, and gone by now.
		if target, err := os.Readlink("/proc/self/fd/" + e.Name()); err == nil {
			targets = append(targets, target)
		}
	}
	return targets, nil
}

// addDescriptors leaves out what librdmacm keeps for the life of the process:
// one descriptor for each device, and one for that device's events.
func (held inventory) addDescriptors(targets []string) {
	devices := map[string]bool{}
	for _, target := range targets {
		if strings.HasPrefix(target, uverbsDevice) && !devices[target] {
			devices[target] = true
			continue
		}
		held["descriptor of "+target]++
	}
	events := "descriptor of " + uverbsEvents
	held[events] = max(0, held[events]-len(devices))
}

// addMappings counts sizes, since the kernel splits and merges mappings.
func (held inventory) addMappings(smaps string) {
	var name string
	var size int
	for line := range strings.Lines(smaps) {
		switch fields := strings.Fields(line); {
		case len(fields) < 2:
		case !strings.HasSuffix(fields[0], ":"): // range, permissions, offset, device, inode, name
			name = strings.Join(fields[min(5, len(fields)):], " ")
		case fields[0] == "Size:":
			size, _ = strconv.Atoi(fields[1])
		case fields[0] != "VmFlags:":
		case strings.HasPrefix(name, "/memfd:"), strings.HasPrefix(name, uverbsDevice), strings.HasPrefix(name, "/dev/zero"):
			held["KiB mapped from "+name] += size
		case name == "" && slices.Contains(fields, "dc"):
			held["KiB of anonymous memory marked MADV_DONTFORK"] += size
		}
	}
}

// addPinned counts the memory that is registered with a device.
func (held inventory) addPinned(status string) {
	for line := range strings.Lines(status) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[0] == "VmPin:" {
			held["KiB pinned"], _ = strconv.Atoi(fields[1])
		}
	}
}
