package verbs

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// NUMANode is the kernel's number for some processors and the memory near them.
type NUMANode uint16

// CPU is the kernel's number for a processor.
type CPU uint16

// nodeOf reads the node of the device with that folder in sysfs. The kernel
// writes -1 for none.
func nodeOf(deviceDir string) (NUMANode, bool) {
	text, _ := os.ReadFile(filepath.Join(deviceDir, "device", "numa_node"))
	node, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 16)
	return NUMANode(node), err == nil
}

// cpus is empty for a node that has only memory.
func (n NUMANode) cpus() ([]CPU, error) {
	text, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/node/node%d/cpulist", n))
	if err != nil {
		return nil, err
	}
	return parseCPUList(string(text))
}

// parseCPUList reads a list such as "0-3,8".
func parseCPUList(text string) ([]CPU, error) {
	var cpus []CPU
	for _, part := range strings.Fields(strings.ReplaceAll(text, ",", " ")) {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, err := strconv.ParseUint(from, 10, 16)
		if err != nil {
			return nil, err
		}
		last, err := strconv.ParseUint(to, 10, 16)
		if err != nil {
			return nil, err
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, CPU(cpu))
		}
	}
	return cpus, nil
}
