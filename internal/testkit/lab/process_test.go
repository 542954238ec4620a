package lab_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
	"github.com/go-rdma/rdma/internal/testkit/leak"
)

func TestRoles(t *testing.T) { checkRoles(t, lab.Loopback()) }

func TestRDMARolesRunOnBothHosts(t *testing.T) {
	here, peer := lab.RDMAHosts(t)
	checkRoles(t, here)
	checkRoles(t, peer)
}

func checkRoles(t *testing.T, h lab.Host) {
	leak.Check(t)
	p := h.Start(t, "echo", lab.Options{Args: []string{"a b", "-c"}, Env: []string{"WORD=w"}})
	assert.Equal(t, fmt.Sprint("a b,-c w ", p.Pid()), p.Line(t))
	p.Send(t, "one")
	p.Send(t, "two")
	p.CloseInput()
	require.NoError(t, p.Wait(t))
	assert.Equal(t, "one", p.Line(t))
	assert.Equal(t, "two\n", p.Output())

	p = h.Start(t, "fail", lab.Options{Args: []string{"on purpose"}})
	require.EqualError(t, p.Wait(t), "exit status 1")
	assert.Contains(t, p.Stderr(), "role fail: on purpose")

	p = h.Start(t, "echo", lab.Options{})
	p.Kill()
	require.Error(t, p.Wait(t))
}

func TestProgram(t *testing.T) { checkProgram(t, lab.Loopback()) }

func TestRDMAProgramRunsOnThePeer(t *testing.T) {
	_, peer := lab.RDMAHosts(t)
	checkProgram(t, peer)
}

func checkProgram(t *testing.T, h lab.Host) {
	const dir = "./internal/testkit/lab/testdata/hello"
	path := lab.Program(t, dir, "-ldflags", "-X main.word=built")
	assert.Equal(t, "built", h.Exec(t, lab.Options{}, path).Line(t))

	s := observe(t, func(t testing.TB) { lab.Program(t, dir, "GOOS=none") })
	assert.True(t, s.failed)
	assert.Contains(t, s.log.String(), "unsupported GOOS")
}

func TestTroubleFailsTheTest(t *testing.T) {
	h := lab.Loopback()
	brief := lab.Options{Timeout: 50 * time.Millisecond}
	for want, body := range map[string]func(testing.TB){
		"not among the roles": func(t testing.TB) { h.Start(t, "unknown", lab.Options{}).Line(t) },
		"file not found":      func(t testing.TB) { h.Exec(t, lab.Options{}, "rdmalab-no-such-program") },
		"did not end":         func(t testing.TB) { _ = h.Start(t, "echo", brief).Wait(t) },
		"faults are for":      func(t testing.TB) { h.CutRoCE(t) },
		"printed no line": func(t testing.TB) {
			p := h.Start(t, "echo", brief)
			p.Line(t)
			p.Line(t)
		},
		"has a data race": func(t testing.TB) {
			_ = h.Start(t, "fail", lab.Options{Args: []string{"WARNING: DATA RACE"}}).Wait(t)
		},
	} {
		t.Run(want, func(t *testing.T) {
			s := observe(t, body)
			assert.True(t, s.failed)
			assert.Contains(t, s.log.String(), want)
		})
	}
}

func TestMissingDeviceSkipsUnlessRequired(t *testing.T) {
	t.Setenv(site.EnvGuest, "")
	t.Setenv(site.EnvAddr, "no address")
	body := func(t testing.TB) { lab.RequireRDMA(t) }

	t.Setenv(site.EnvRequired, "")
	assert.True(t, observe(t, body).skipped)
	t.Setenv(site.EnvRequired, "1")
	assert.True(t, observe(t, body).failed)
}
