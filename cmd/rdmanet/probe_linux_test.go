package main

import (
	"encoding/json"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func probeJSON(t *testing.T, want exitCode, args ...string) (result probeResult) {
	t.Helper()
	code, stdout, stderr := invoke(append([]string{"probe", "--json", "--timeout", "1 M"}, args...)...)
	require.Equal(t, want, code, stderr)
	require.NoError(t, json.Unmarshal([]byte(stdout), &result))
	assert.Equal(t, want != exitOK, result.Error != "")
	return result
}

func TestProbeSendsNoByte(t *testing.T) {
	for _, n := range []testnet.Network{testnet.Plain(), testnet.SharedMemory(t)} {
		t.Run(n.Name, func(t *testing.T) {
			leak.Check(t)
			l := n.Listener(t)
			result := probeJSON(t, exitOK, l.Addr().String())
			assert.Equal(t, &n.Transport, result.Transport)
			assert.Positive(t, result.SetupSeconds)
			c, err := l.Accept()
			require.NoError(t, err)
			defer c.Close()
			got, err := io.ReadAll(c)
			require.NoError(t, err)
			assert.Empty(t, got)
		})
	}
}

func TestProbeSaysWhyNoBetter(t *testing.T) {
	leak.Check(t)
	address := testnet.Plain().Listener(t).Addr().String()
	code, stdout, _ := invoke("probe", address)
	assert.Equal(t, exitOK, code)
	assert.Regexp(t, `^transport  tcp\nset-up     [\d.]+ ms\nreason     .+ \[plain-peer\]\nremedy     use rdmanet`, stdout)

	result := probeJSON(t, exitFailed, "--require", " SHM, rdma,", address)
	assert.Equal(t, rdmanet.ReasonPlainPeer, result.Code)
	assert.Equal(t, "shm or rdma is required, and the connection is on tcp", result.Error)

	t.Setenv("RDMANET_TRANSPORTS", "shm")
	result = probeJSON(t, exitFailed, address)
	assert.Nil(t, result.Transport)
	assert.Equal(t, rdmanet.ReasonPlainPeer, result.Code)
}

func chosen(t rdmanet.Transport) *rdmanet.Transport { return &t }

func TestProbeAsAReadinessCheck(t *testing.T) {
	leak.Check(t)
	l := testnet.SharedMemory(t).Listener(t)
	address := l.Addr().String()
	assert.Equal(t, chosen(rdmanet.SharedMemory), probeJSON(t, exitOK, "--REQUIRE=shm", address).Transport)
	assert.Equal(t, chosen(rdmanet.SharedMemory), probeJSON(t, exitOK, "--require=", "--timeout=", address).Transport)
	assert.Equal(t, chosen(rdmanet.TCP), probeJSON(t, exitFailed, "--require=rdma", address).Transport)
	require.NoError(t, l.Close())
	result := probeJSON(t, exitFailed, address)
	assert.Nil(t, result.Transport)
	assert.Contains(t, result.Error, "connection refused")
}

func TestRDMAProbeOfALocalServerCanRequireRDMA(t *testing.T) {
	leak.Check(t)
	t.Setenv("RDMANET_SETUP_TIMEOUT", testnet.Patience.String())
	n := testnet.New(testnet.RDMA(t).Host, rdmanet.Config{Transports: []rdmanet.Transport{rdmanet.SharedMemory, rdmanet.RDMA, rdmanet.TCP}})
	result := probeJSON(t, exitOK, "--require=rdma", n.Listener(t).Addr().String())
	assert.Equal(t, chosen(rdmanet.RDMA), result.Transport)
	assert.NotEmpty(t, result.Device)
}
