package pgas_test

import (
	"syscall"
	"testing"
	"time"
)

func TestStoppedRankIsNamed(t *testing.T) {
	for _, transports := range []string{"shm,tcp", "tcp"} {
		t.Run(transports, func(t *testing.T) {
			members := local(t, transports).start(t, 2*time.Second)
			loseRank(t, members, func() { members[victim].Signal(syscall.SIGSTOP) })
		})
	}
}
