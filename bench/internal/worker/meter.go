package worker

import (
	"os"
	"runtime"
	"runtime/pprof"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/workload"
	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/rdmanet"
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
	linked := linkBytes()
	m.before, err = usage()
	m.before.LinkBytes = linked
	return err
}

func (m *meter) stop() (trial.Usage, error) {
	after, err := usage()
	after.LinkBytes = linkBytes()
	if err == nil && m.profile != nil {
		pprof.StopCPUProfile()
		err = m.profile.Close()
	}
	return after.Since(m.before), err
}

// linkBytes allocates and visits every connection, so it is called outside the readings of usage.
func linkBytes() uint64 {
	totals := rdmanet.Stats().Transports
	return totals[rdmanet.SharedMemory].BytesWritten + totals[rdmanet.RDMA].BytesWritten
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
		Dials:        workload.Dials.Load(),
		VerbsCalls:   verbs.NativeCalls,
		WorkRequests: verbs.WorkRequests,
		Completions:  verbs.Completions,
		WakeUps:      verbs.WakeUps,
	}, err
}
