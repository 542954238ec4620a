// Package swap has the calls of package net by which other projects' tests connect. They use
// rdmanet, unless the run is the reference.
package swap

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// The variables of a run.
const (
	// Reference, if set, leaves the connections to package net.
	Reference = "SWAP_REFERENCE"
	// Report names the file to which [Main] writes [Totals] as JSON.
	Report = "SWAP_REPORT"
)

// Totals are what a run's connections have done.
type Totals struct {
	// Opened counts the ends of connections, and Linked those that have had shared memory.
	Opened, Linked uint64
	// ByLink and ByTCP count the bytes that have been read.
	ByLink, ByTCP uint64
}

// A dial waits for its link, even on a busy machine.
var config = rdmanet.Config{Transports: []rdmanet.Transport{rdmanet.SharedMemory, rdmanet.TCP}, SetupTimeout: 5 * time.Second}

func isReference() bool { return os.Getenv(Reference) != "" }

// Listen stands in for [net.Listen].
func Listen(network, address string) (net.Listener, error) {
	if isReference() {
		return net.Listen(network, address)
	}
	return (&rdmanet.ListenConfig{Config: config}).Listen(context.Background(), network, address)
}

// Dial stands in for [net.Dial].
func Dial(network, address string) (net.Conn, error) { return DialTimeout(network, address, 0) }

// DialTimeout stands in for [net.DialTimeout].
func DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	if isReference() {
		return net.DialTimeout(network, address, timeout)
	}
	return (&rdmanet.Dialer{Net: net.Dialer{Timeout: timeout}, Config: config}).Dial(network, address)
}

// Main runs the tests, and reports the totals.
func Main(m *testing.M) {
	m.Run()
	stats := rdmanet.Stats()
	shm, tcp := stats.Transports[rdmanet.SharedMemory], stats.Transports[rdmanet.TCP]
	text, err := json.Marshal(Totals{
		Opened: shm.Opened + tcp.Opened, Linked: shm.Opened + shm.Upgrades,
		ByLink: shm.BytesRead, ByTCP: tcp.BytesRead + stats.OverflowRead,
	})
	if err == nil {
		err = os.WriteFile(os.Getenv(Report), text, 0o600)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
}
