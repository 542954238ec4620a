// Package settings holds what programs and operators can configure, and reads
// it from RDMANET_* variables.
package settings

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/transport"
)

// Settings configure one dial or one listener. The fields are described on
// rdmanet.Config.
type Settings struct {
	Transports    transport.Set
	Upgrade       Upgrade
	DoorDir       string // absolute, or empty
	RingSize      Size   // zero leaves it to the transport
	SetupTimeout  time.Duration
	AwaitSetup    bool          // SetupTimeout has been set, so a dial waits for its link
	Spin          time.Duration // zero is off
	StallTimeout  time.Duration
	AckTimeout    time.Duration // zero derives it from StallTimeout
	TypeOfService uint8
	Devices       []string
	Destinations  []netip.Prefix
	MapAddress    func(netip.Addr) netip.Addr // may be nil
	Memory        Size                        // zero derives it from the control group or the host
	PinnedMemory  Size                        // zero derives it from RLIMIT_MEMLOCK
	Log           slog.Level
	// Unusable keeps every connection on TCP. It says what is wrong with the variables of a
	// program that must run all the same.
	Unusable *reason.Error
}

// Upgrade says when a connection first tries for a link.
type Upgrade uint8

// The modes. Zero is none, as in a field that has not been set.
const (
	InDial Upgrade = iota + 1
	InBackground
)

// LogOff is a level above all that are logged.
const LogOff = slog.LevelError + 1

// The bounds of RingSize.
const (
	MinRingSize Size = 64
	MaxRingSize Size = 64 * MiB
)

// Default returns the settings that hold when nothing is configured.
func Default() Settings {
	return Settings{
		Transports:   transport.All,
		Upgrade:      InDial,
		SetupTimeout: time.Second,
		Spin:         100 * time.Microsecond,
		StallTimeout: 750 * time.Millisecond,
		Log:          LogOff,
	}
}

// RDMAAddr returns the address on the RDMA network of the host that has addr.
func (s *Settings) RDMAAddr(addr netip.Addr) netip.Addr {
	if s.MapAddress != nil {
		if mapped := s.MapAddress(addr); mapped.IsValid() {
			return mapped.Unmap()
		}
	}
	return addr
}
