package trial

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
)

// Machine describes a host, and the build of the benchmark on it.
type Machine struct {
	Processor string `json:"processor"`
	Cores     int    `json:"cores"`
	System    string `json:"system"`
	Go        string `json:"go"`
	// Revision is the commit, if the build recorded it.
	Revision string `json:"revision,omitempty"`
	// Environment has the variables that tune rdmanet or Go's runtime.
	Environment []string `json:"environment,omitempty"`
}

// ThisMachine describes the host that it runs on.
func ThisMachine() Machine {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	m := Machine{
		Processor: runtime.GOARCH,
		Cores:     runtime.NumCPU(),
		System:    fmt.Sprintf("%s/%s %s", runtime.GOOS, runtime.GOARCH, strings.TrimSpace(string(kernel))),
		Go:        runtime.Version(),
	}
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(cpus)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			m.Processor = strings.TrimSpace(value)
			break
		}
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, s := range build.Settings {
			switch {
			case s.Key == "vcs.revision":
				m.Revision = s.Value + m.Revision
			case s.Key == "vcs.modified" && s.Value == "true":
				m.Revision += "+modified"
			}
		}
	}
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if strings.HasPrefix(name, "RDMANET_") || slices.Contains([]string{"GOMAXPROCS", "GOGC", "GOMEMLIMIT", "GODEBUG"}, name) {
			m.Environment = append(m.Environment, variable)
		}
	}
	return m
}

// String describes the machine in a line.
func (m Machine) String() string {
	parts := []string{m.Processor, fmt.Sprintf("%d cores", m.Cores), m.System, m.Go}
	return strings.Join(append(parts, m.Environment...), ", ")
}
