package worker

import (
	"os"
	"runtime"
	"runtime/pprof"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/process"
)

// meter finds what the process spends between start and stop.
type meter struct {
	before  trial.Usage
	profile *os.File
}

func (m *meter) start(profile string) (err error) {
	if profile != "" {
		if m.profile, err = os.Create(profile); err != nil {
			return err
		}
		if err := pprof.StartCPUProfile(m.profile); err != nil {
			return err
		}
	}
	m.before, err = usage()
	return err
}

func (m *meter) stop() (trial.Usage, error) {
	after, err := usage()
	if err == nil && m.profile != nil {
		pprof.StopCPUProfile()
		err = m.profile.Close()
	}
	return after.Since(m.before), err
}

func usage() (trial.Usage, error) {
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	var cpu unix.Timespec
	err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &cpu)
	verbs := process.Provider.Counts()
	return trial.Usage{
		CPU:          time.Duration(cpu.Nano()),
		Allocations:  memory.Mallocs,
		VerbsCalls:   verbs.NativeCalls,
		WorkRequests: verbs.WorkRequests,
		Completions:  verbs.Completions,
		WakeUps:      verbs.WakeUps,
	}, err
}
