package host

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/worker"
	"github.com/go-rdma/rdma/rdmanet"
)

var local = netip.MustParseAddr("127.0.0.1")

func goodJob() worker.Job {
	return worker.Job{
		Role: worker.Server, Workload: "echo-64B", Contender: "rstream", Condition: trial.Default,
		Setup: trial.Setup{Route: trial.Route{Transport: rdmanet.RDMA, Remote: true}, Host: local, Count: 1000},
	}
}

func TestAPeerChoosesNoAddressAndNoFile(t *testing.T) {
	asked := goodJob()
	asked.Setup.Host, asked.Setup.Remote, asked.Profile = netip.IPv4Unspecified(), false, "some.prof"
	job, err := admit(asked, local)
	require.NoError(t, err)
	assert.Equal(t, goodJob(), job)
}

func TestBadJobsAreRefused(t *testing.T) {
	for cause, spoil := range map[string]func(*worker.Job){
		`role "client"`:     func(j *worker.Job) { j.Role = worker.Client },
		`condition "quiet"`: func(j *worker.Job) { j.Condition = "quiet" },
		`workload "other"`:  func(j *worker.Job) { j.Workload = "other" },
		`contender "true"`:  func(j *worker.Job) { j.Contender = "true" },
		"ucx does not run":  func(j *worker.Job) { j.Contender = "ucx" },
		"count 0":           func(j *worker.Job) { j.Setup.Count = 0 },
		"count 100000001":   func(j *worker.Job) { j.Setup.Count = trial.MaxCount + 1 },
	} {
		job := goodJob()
		spoil(&job)
		_, err := admit(job, local)
		assert.ErrorContains(t, err, cause)
	}
}
