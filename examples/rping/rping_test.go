package main

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/verbs"
)

func TestMain(m *testing.M) { lab.Main(m, nil) }

func TestFlagsAreSpelledAsInRDMACore(t *testing.T) {
	want := options{client: true, verbose: true, host: "192.0.2.1", port: 9, count: 10, size: 100}
	for _, line := range []string{
		"-c -v -V -a 192.0.2.1 -p 9 -C 10 -S 100",
		"-cvV -a192.0.2.1 -p9 -C10 -S100",
		"-vca 192.0.2.1 -p=9 -VC10 -S 100",
	} {
		got, err := parseOptions(strings.Fields(line), io.Discard)
		require.NoError(t, err, line)
		assert.Equal(t, want, got, line)
	}
}

func TestBadFlagsSayWhy(t *testing.T) {
	for line, want := range map[string]string{
		"":             "either -s",
		"-sc":          "either -s",
		"-c":           "with -a",
		"-c 192.0.2.1": "unexpected argument",
		"-s -p 65536":  "up to 65535",
		"-s -S 65536":  "from 32 to 65535",
		"-s -C -1":     "invalid value",
	} {
		_, err := parseOptions(strings.Fields(line), io.Discard)
		assert.ErrorContains(t, err, want, line)
	}
}

// awaitListener waits until the host has an rdma_cm listener on the port.
// rdma-core's server does not say when it has.
func awaitListener(t *testing.T, host lab.Host, port int) {
	host.Run(t, fmt.Sprintf("until rdma resource show cm_id | grep -q 'LISTEN.*:%d'; do sleep 0.1; done", port))
}

func TestRDMATalksToRDMACore(t *testing.T) {
	here, peer := lab.RDMAHosts(t)
	theirs, err := exec.LookPath("rping")
	require.NoError(t, err, "install rdma-core's rping (Debian: rdmacm-utils)")
	ours := lab.Program(t, "examples/rping")

	const count = 60 // enough for the first letter to wrap around
	port := 7174
	talk := func(t *testing.T, server, client string, addr netip.Addr, size int) (served, pinged string) {
		port++
		args := strings.Fields(fmt.Sprintf("-v -V -a %v -p %d -C %d -S %d", addr, port, count, size))
		s := peer.Exec(t, lab.Options{Args: args}, server, "-s")
		awaitListener(t, peer, port)
		c := here.Exec(t, lab.Options{Args: args}, client, "-c")
		require.NoError(t, c.Wait(t))
		require.NoError(t, s.Wait(t))
		return s.Output(), c.Output()
	}
	for name, c := range map[string]struct {
		addr netip.Addr
		size int
	}{"Small": {peer.Addr(), 64}, "SeveralPackets": {peer.Addr(), 9001}, "IPv6": {peer.Addr6(), minSize}} {
		if !c.addr.IsValid() {
			continue // only the guests are known to have IPv6
		}
		t.Run(name, func(t *testing.T) {
			// Each side of rdma-core's prints what ours must print in its place.
			theirServer, ourClient := talk(t, theirs, ours, c.addr, c.size)
			ourServer, theirClient := talk(t, ours, theirs, c.addr, c.size)
			assert.Equal(t, count, strings.Count(theirClient, "ping data: rdma-ping-"))
			assert.Equal(t, theirClient, ourClient)
			assert.Equal(t, theirServer, ourServer)
		})
	}
}

func TestRDMAClientWithoutAServerSaysSo(t *testing.T) {
	here, peer := lab.RDMAHosts(t)
	c := here.Exec(t, lab.Options{}, lab.Program(t, "examples/rping"), "-c", "-a", peer.Addr().String(), "-p", "7173")
	require.Error(t, c.Wait(t))
	assert.Contains(t, c.Stderr(), "nothing listens")
}

func TestRDMAServerRefusesAnOversizedOffer(t *testing.T) {
	here, _ := lab.RDMAHosts(t)
	leak.Check(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	group, err := verbs.NewGroup(verbs.GroupConfig{})
	require.NoError(t, err)
	defer group.Close()
	address, served := netip.AddrPortFrom(here.Addr(), 7172), make(chan error, 1)
	go func() { served <- serve(ctx, group, address, io.Discard) }()
	awaitListener(t, here, int(address.Port()))

	var s session
	defer s.close()
	_, err = group.Dial(ctx, address, s.config(minSize, verbs.AccessRemoteRead))
	require.NoError(t, err)
	_ = s.send(ctx, offer{s.data.RemoteAddr(), s.data.RemoteKey(), 1 << 31}) // the disconnect may overtake the completion
	assert.ErrorContains(t, <-served, "the most is 65535")
}
