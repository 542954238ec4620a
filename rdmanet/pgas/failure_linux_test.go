package pgas_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet/pgas"
)

func TestStoppedRankIsNamed(t *testing.T) {
	for _, transports := range []string{"shm,tcp", "tcp"} {
		t.Run(transports, func(t *testing.T) {
			members := local(t, transports).start(t, 2*time.Second)
			loseRank(t, members, func() { members[victim].Signal(syscall.SIGSTOP) })
			members[victim].Signal(syscall.SIGCONT)
			require.Equal(t, "ok", members[victim].Line(t))
		})
	}
}

func TestBarrierOutlastsALackOfDescriptors(t *testing.T) {
	groups := groupHere(t, 3, pgas.Config{MaxConnections: 1})
	errs := make(chan error)
	for _, g := range groups[1:] {
		go func() { errs <- g.Barrier(t.Context()) }()
	}
	require.Eventually(t, func() bool { return groups[0].Arrivals() == 2 }, testnet.Patience, time.Millisecond)

	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
	go func() { errs <- groups[0].Barrier(t.Context()) }()
	time.Sleep(200 * time.Millisecond) // in which it cannot reach both children
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
	for range groups {
		assert.NoError(t, <-errs)
	}
}
