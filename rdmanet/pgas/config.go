package pgas

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"strconv"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// Config holds the settings of one rank. A field that is zero takes the value of
// the variable named with it, or else the launcher's, or else its default.
type Config struct {
	// Rank and Size are this process's number and how many there are
	// (PGAS_RANK, PGAS_SIZE). Rank counts only if Size is set. With no launcher
	// and no setting, the process is a group of its own.
	Rank Rank
	Size int
	// Root is the host and port at which rank 0 listens (PGAS_ROOT).
	Root string
	// Secret is what only the members know (PGAS_SECRET). Make it long and random.
	Secret string

	// StarterSize is the length of the starter memory. The default is 64 KiB.
	StarterSize int
	// HeapSize is the length of the heap, for Malloc and containers. The default
	// is 64 MiB. Pages are resident once they are used, or pinned for RDMA.
	HeapSize int

	// MaxConnections is the most connections that the rank keeps to others, and
	// also the most from others. The default is 64.
	MaxConnections int
	// Timeout is how long a rank may stay silent before it counts as lost. Give
	// all ranks the same. The default is 30 seconds.
	Timeout time.Duration
	// JoinTimeout is how long Join waits for all ranks. The default is 5 minutes.
	JoinTimeout time.Duration
	// Connection configures the connections.
	Connection rdmanet.Config
}

// settings are a complete Config.
type settings struct {
	Config
	// meeting is the file in which rank 0 leaves Root and Secret, if they are not set.
	meeting string
}

func configError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrConfig, fmt.Sprintf(format, args...))
}

func settle(config *Config, env environment) (s settings, err error) {
	if config != nil {
		s.Config = *config
	}
	s.Root, s.Secret = cmp.Or(s.Root, env.get("PGAS_ROOT")), cmp.Or(s.Secret, env.get("PGAS_SECRET"))
	switch {
	case s.Size == 0 && s.Rank != 0:
		return s, configError("Config.Rank is set without Config.Size")
	case s.Size == 0:
		if err := env.launch(&s); err != nil {
			return s, err
		}
	}
	s.StarterSize, s.HeapSize = cmp.Or(s.StarterSize, 64<<10), cmp.Or(s.HeapSize, 64<<20)
	s.MaxConnections = cmp.Or(s.MaxConnections, 64)
	s.Timeout, s.JoinTimeout = cmp.Or(s.Timeout, 30*time.Second), cmp.Or(s.JoinTimeout, 5*time.Minute)
	return s, s.check()
}

func (s *settings) check() error {
	const maxStarter, maxHeap = min(1<<31, math.MaxInt), min(1<<37, math.MaxInt)
	switch {
	case s.Size < 1 || s.Size > MaxSize || s.Rank < 0 || int(s.Rank) >= s.Size:
		return configError("rank %d of %d; want a size from 1 to %d, and a rank from 0 to one less", s.Rank, s.Size, MaxSize)
	case s.StarterSize < 0 || s.StarterSize > maxStarter:
		return configError("StarterSize is %d; want 1 to %d", s.StarterSize, maxStarter)
	case s.HeapSize < 0 || s.HeapSize > maxHeap:
		return configError("HeapSize is %d; want 1 to %d", s.HeapSize, maxHeap)
	case s.MaxConnections < 0 || s.Timeout < time.Millisecond || s.JoinTimeout < 0:
		return configError("want MaxConnections and JoinTimeout above zero, and a Timeout of at least 1ms")
	case s.Size == 1 || s.meeting != "":
		return nil
	case s.Root == "":
		return configError("set PGAS_ROOT or Config.Root on every rank to the host of rank 0 and a free port there, such as node1:7400")
	case s.Secret == "":
		return configError("set PGAS_SECRET or Config.Secret on every rank to the same long random text")
	}
	host, port, err := net.SplitHostPort(s.Root)
	if n, _ := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || host == "" {
		return configError("PGAS_ROOT or Config.Root is %q; want the host of rank 0 and a port, such as node1:7400", s.Root)
	}
	return nil
}
