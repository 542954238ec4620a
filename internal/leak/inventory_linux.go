package leak

import (
	"fmt"
	"os"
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
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return nil, err
	}
	held := inventory{}
	held.addDescriptors(targets)
	return held, held.addMappings(string(maps))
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
		if strings.HasPrefix(target, uverbsDevice) {
			if !devices[target] {
				devices[target] = true
				continue
			}
		}
		held["descriptor of "+target]++
	}
	events := "descriptor of " + uverbsEvents
	held[events] = max(0, held[events]-len(devices))
}

// addMappings counts bytes, since the kernel splits and merges mappings.
func (held inventory) addMappings(maps string) error {
	for line := range strings.Lines(maps) {
		// start-end permissions offset device inode name
		fields := strings.Fields(line)
		if len(fields) < 6 || !isLibraryMapping(fields[5]) {
			continue
		}
		var start, end uint64
		if _, err := fmt.Sscanf(fields[0], "%x-%x", &start, &end); err != nil {
			return fmt.Errorf("mapping %s: %w", strconv.Quote(line), err)
		}
		held["KiB mapped from "+fields[5]] += int((end - start) >> 10)
	}
	return nil
}

func isLibraryMapping(name string) bool {
	return name == "/dev/zero" || // shared anonymous memory
		strings.HasPrefix(name, "/memfd:") ||
		strings.HasPrefix(name, uverbsDevice)
}
